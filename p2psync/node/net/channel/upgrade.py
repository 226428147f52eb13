"""Lends a socket to stock py-libp2p for the Noise handshake, and then takes it back with the session's keys."""

from typing import Any, cast

import trio
from libp2p.abc import ISecureConn
from libp2p.io.trio import TrioTCPStream
from libp2p.network.connection.exceptions import RawConnError
from libp2p.network.connection.raw_connection import RawConnection

from p2psync.node.net.channel.cipher import NoiseCipher
from p2psync.node.net.channel.encrypted_socket import EncryptedSocket

MAX_HANDSHAKE_BYTES = 128 << 10  # the last message may be a full one, with the first frames in it


class HandshakeConnection(RawConnection):
    """The socket as libp2p sees it, with a limit on the bytes read. Stock code reads any length that a peer names."""

    def __init__(self, tcp: trio.SocketStream, is_initiator: bool) -> None:
        super().__init__(TrioTCPStream(tcp), is_initiator)
        self.tcp = tcp
        self._bytes_left = MAX_HANDSHAKE_BYTES

    async def read(self, n: int | None = None) -> bytes:
        if n is None or n > self._bytes_left:
            raise RawConnError("the handshake is too long")
        data = await super().read(n)
        self._bytes_left -= len(data)
        return data


def take_socket(secured: ISecureConn) -> tuple[EncryptedSocket, bytes]:
    """Returns the encrypted socket, and any plaintext that the stock session has decrypted beyond the negotiation."""
    session = cast(Any, secured)
    raw: HandshakeConnection = session.conn.read_writer.read_write_closer
    noise = session.conn.noise_state.noise_protocol
    outgoing = NoiseCipher(noise.cipher_state_encrypt.k, noise.cipher_state_encrypt.n)
    incoming = NoiseCipher(noise.cipher_state_decrypt.k, noise.cipher_state_decrypt.n)
    session.conn.noise_state = None  # one more message from the stock session would use a nonce twice
    return EncryptedSocket(raw.tcp, outgoing, incoming), session._drain(None)
