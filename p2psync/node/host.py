"""The libp2p host: TCP, Noise and yamux, on sockets that this node opens itself."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p import create_yamux_muxer_option
from libp2p.abc import IMuxedConn, INetStream
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.host.basic_host import BasicHost
from libp2p.io.trio import TrioTCPStream
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.connection.swarm_connection import SwarmConn
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.security.noise import transport as noise
from libp2p.transport.upgrader import TransportUpgrader
from multiaddr import Multiaddr

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address

MAX_CONNECTIONS = 512
NEGOTIATE_SECONDS = 20


class Host:
    """Has no transport of libp2p's, so libp2p can never dial by itself: the protocol alone picks neighbours."""

    def __init__(self, identity: Ed25519PrivateKey, addresses: list[Address]) -> None:
        keys = ed25519.create_new_key_pair(identity.private_bytes_raw())
        own_id, peerstore = ID.from_pubkey(keys.public_key), PeerStore()
        peerstore.add_key_pair(own_id, keys)
        # Noise alone: libp2p's default list includes plaintext, which proves no key.
        security = {noise.PROTOCOL_ID: noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)}
        limits = ConnectionConfig(
            max_connections=MAX_CONNECTIONS,
            high_watermark=MAX_CONNECTIONS,
            low_watermark=0,
            min_connections=0,
            max_connections_per_peer=8,
        )
        upgrader = TransportUpgrader(security, create_yamux_muxer_option())
        self._network = Swarm(own_id, peerstore, upgrader, transports=[], connection_config=limits)
        self.libp2p = BasicHost(self._network, announce_addrs=[Multiaddr(str(address)) for address in addresses])
        self.peer_id = str(own_id)
        self._contain_stream_errors()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.libp2p.run([]):
            yield

    async def accept(self, stream: trio.SocketStream) -> IMuxedConn:
        raw = RawConnection(TrioTCPStream(stream), False)
        return await self._network.upgrade_inbound_raw_conn(raw, Multiaddr(""))

    async def connect(self, stream: trio.SocketStream) -> SwarmConn:
        """libp2p's own dial needs the peer id in advance. Here the proof of the secret vouches for the peer."""
        upgrader, raw = self._network.upgrader, RawConnection(TrioTCPStream(stream), True)
        secured = await upgrader.security_multistream.secure_outbound(raw, cast(ID, None))
        muxed = await upgrader.upgrade_connection(secured, secured.get_remote_peer())
        return await self._network.add_conn(muxed, direction="outbound")

    async def open_stream(self, connection: SwarmConn, protocol: str) -> INetStream:
        stream = await connection.new_stream()
        choices = [TProtocol(protocol)]
        await self.libp2p.multiselect_client.select_one_of(choices, MultiselectCommunicator(stream), NEGOTIATE_SECONDS)
        stream.set_protocol(choices[0])
        return stream

    def _contain_stream_errors(self) -> None:
        """An exception in any stream handler, libp2p's own included, would end the whole host."""
        handle = self._network.common_stream_handler

        async def contained(stream: Any) -> None:
            try:
                await handle(stream)
            except Exception:
                await close_connection(stream.muxed_conn)

        self._network.set_stream_handler(contained)


async def open_tcp(address: Address) -> trio.SocketStream:
    try:
        return await trio.open_tcp_stream(address.host, address.port)
    except socket.gaierror as error:
        raise NetworkError(f"the name {address.host} does not resolve") from error
    except OSError as error:
        cause = error.__cause__.exceptions[0] if isinstance(error.__cause__, BaseExceptionGroup) else error.__cause__
        number = getattr(cause or error, "errno", None)
        raise NetworkError(os.strerror(number).lower() if number else str(error)) from error


async def close_connection(connection: IMuxedConn) -> None:
    """yamux says goodbye before it closes, which would wait for ever on a peer that has stopped reading."""
    for close in (connection.close, cast(Any, connection).secured_conn.close):
        with trio.CancelScope(deadline=trio.current_time() + 1, shield=True):
            try:
                await close()
            except Exception:
                continue
