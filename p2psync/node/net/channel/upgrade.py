"""Stock py-libp2p runs the Noise handshake and agrees on yamux. Then the channel takes the socket and the keys."""

from typing import Any, cast

import trio
from libp2p.abc import ISecureConn
from libp2p.io.trio import TrioTCPStream
from libp2p.network.connection.exceptions import RawConnError
from libp2p.network.connection.raw_connection import RawConnection

from p2psync.node.net.channel.cipher import Cipher
from p2psync.node.net.channel.wire import Wire

MAX_HANDSHAKE_BYTES = 128 << 10  # the last message may be a full one, with the first frames in it


class HandshakeConnection(RawConnection):
    """Stock negotiation reads whatever length a peer announces."""

    def __init__(self, tcp: trio.SocketStream, is_initiator: bool) -> None:
        super().__init__(TrioTCPStream(tcp), is_initiator)
        self.tcp = tcp
        self._allowance = MAX_HANDSHAKE_BYTES

    async def read(self, n: int | None = None) -> bytes:
        if n is None or n > self._allowance:
            raise RawConnError("the handshake is too long")
        data = await super().read(n)
        self._allowance -= len(data)
        return data


def take_over(secured: ISecureConn) -> tuple[Wire, bytes]:
    """The wire, and any plaintext that the stock session has decrypted beyond the negotiation."""
    session = cast(Any, secured)
    raw: HandshakeConnection = session.conn.read_writer.read_write_closer
    noise = session.conn.noise_state.noise_protocol
    outgoing, incoming = (
        Cipher(state.k, state.n) for state in (noise.cipher_state_encrypt, noise.cipher_state_decrypt)
    )
    session.conn.noise_state = None  # one more message from the stock session would use a nonce twice
    return Wire(raw.tcp, outgoing, incoming), session._drain(None)
