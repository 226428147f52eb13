"""The libp2p host, which upgrades a connected TCP socket to a connection with Noise and yamux."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p.abc import IMuxedConn, INetConn, INetStream
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.host.basic_host import BasicHost
from libp2p.identity.identify_push.identify_push import ID_PUSH
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.swarm_connection import SwarmConn
from libp2p.network.stream.net_stream import NetStream
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore
from libp2p.security.noise import transport as noise
from libp2p.tools.anyio_service import AnyIOManager, Service
from libp2p.transport.upgrader import TransportUpgrader
from multiaddr import Multiaddr

from p2psync.node.net.channel.connection import MAX_STREAMS
from p2psync.node.net.channel.negotiation import BoundedCommunicator, BoundedMultiselect, LeanMuxer
from p2psync.node.net.channel.stream import Stream
from p2psync.node.net.channel.upgrade import HandshakeConnection
from p2psync.protocol.addresses import Address
from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER

MAX_CONNECTIONS = 2048
NEGOTIATE_SECONDS = 20

_MAX_STREAM_HANDLERS = 4 * MAX_STREAMS  # for each connection; a handler can outlast a stream that the peer resets


class _Libp2pSwarm(Swarm):
    """libp2p's table of connections, which it calls a swarm, without the parts that choose peers."""

    async def run(self) -> None:
        """Waits for the end, without the stock loops that dial and prune. Each connection closes with its own task."""
        await self.manager.wait_finished()

    async def notify_disconnected(self, conn: INetConn) -> None:
        """Tells the listeners. The stock method also keeps a record of each peer, for a dialler that is not run."""
        await self._notify("disconnected", conn)

    def _select_connection(self, connections: list[INetConn], peer_id: ID) -> INetConn:
        """Picks the oldest, so that gossip does not ride on an extra connection that soon closes."""
        return connections[0]


class _QuietServiceManager(AnyIOManager):
    """Runs a libp2p service with no polling."""

    async def _task_spawner(self) -> None:
        """Does nothing. The stock task wakes ten times a second, and finds no work."""


@asynccontextmanager
async def running_service(service: Service) -> AsyncIterator[None]:
    """Like libp2p's background_trio_service, but costs nothing while the service is idle."""
    manager = _QuietServiceManager(service)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(manager.run)
        await manager.wait_started()
        try:
            yield
        finally:
            await manager.stop()


class Host:
    """This node's libp2p identity and its libp2p connections.

    `ConnectionManager` gives it sockets to upgrade, and `Gossip` runs on `libp2p`. It has none of libp2p's
    transports, so libp2p can never dial by itself: the swarm's core alone picks neighbours.
    """

    def __init__(self, identity: Ed25519PrivateKey, addresses: list[Address]) -> None:
        keys = ed25519.create_new_key_pair(identity.private_bytes_raw())
        own_id = ID.from_pubkey(keys.public_key)
        peerstore = PeerStore()
        peerstore.add_key_pair(own_id, keys)
        limits = ConnectionConfig(
            max_connections=MAX_CONNECTIONS,
            high_watermark=MAX_CONNECTIONS,
            low_watermark=0,
            min_connections=0,
            max_connections_per_peer=MAX_CONNECTIONS_PER_PEER + 4,  # a few more may be closing
            inbound_upgrade_timeout=NEGOTIATE_SECONDS,
        )
        upgrader = TransportUpgrader({}, {})
        upgrader.muxer_multistream = LeanMuxer(NEGOTIATE_SECONDS)
        self._network = _Libp2pSwarm(own_id, peerstore, upgrader, transports=[], connection_config=limits)
        self.libp2p = BasicHost(
            self._network,
            announce_addrs=[Multiaddr(str(address)) for address in addresses],
            disable_identify_address_discovery=True,
        )
        self.libp2p.multiselect = BoundedMultiselect(self.libp2p.multiselect.handlers)
        self.libp2p.remove_stream_handler(ID_PUSH)  # it lets any stranger fill the peer store
        self._network.notifees.clear()  # they identify and tag each new peer, and nothing reads the results
        self.take_identity(identity)
        self._contain_stream_errors()

    def take_identity(self, identity: Ed25519PrivateKey) -> None:
        """Uses this key for later connections. Gossip keeps signing with the first key; only a trainer signs any."""
        keys = ed25519.create_new_key_pair(identity.private_bytes_raw())
        self._network.self_id = ID.from_pubkey(keys.public_key)
        self._network.peerstore.add_key_pair(self._network.self_id, keys)
        # Noise alone: libp2p's default list includes plaintext, which proves no key.
        security = noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
        self._network.upgrader.security_multistream.add_transport(noise.PROTOCOL_ID, security)
        self.peer_id = str(self._network.self_id)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with running_service(self._network):
            yield

    async def upgrade_inbound(self, tcp: trio.SocketStream) -> IMuxedConn:
        """Runs the Noise handshake as the responder, and agrees on yamux."""
        raw = HandshakeConnection(tcp, is_initiator=False)
        return await self._network.upgrade_inbound_raw_conn(raw, Multiaddr(""))

    async def upgrade_outbound(self, tcp: trio.SocketStream) -> SwarmConn:
        """Runs the Noise handshake as the initiator, and agrees on yamux.

        libp2p's own dial needs the peer id in advance. This takes any id, since the proof of the secret follows.
        """
        upgrader = self._network.upgrader
        raw = HandshakeConnection(tcp, is_initiator=True)
        secured = await upgrader.security_multistream.secure_outbound(raw, cast(ID, None))
        muxed = await upgrader.upgrade_connection(secured, secured.get_remote_peer())
        return await self._network.add_conn(muxed, direction="outbound")

    async def open_stream(self, connection: SwarmConn, protocol: str) -> INetStream:
        """Opens a stream and agrees on its protocol with the peer."""
        stream = await connection.new_stream()
        choices = [TProtocol(protocol)]
        try:
            await self.libp2p.multiselect_client.select_one_of(choices, BoundedCommunicator(stream), NEGOTIATE_SECONDS)
        except BaseException:
            connection.remove_stream(stream)
            await stream.muxed_stream.reset()
            raise
        stream.set_protocol(choices[0])
        return stream

    def _contain_stream_errors(self) -> None:
        """Makes an exception in a stream handler, libp2p's own included, end one connection and not the whole host."""
        handle = self._network.common_stream_handler

        async def contained(stream: Any) -> None:
            if len(stream.swarm_conn.streams) > _MAX_STREAM_HANDLERS:
                stream.muxed_conn.abort("the peer opens streams too fast")
                return
            try:
                await handle(stream)
            except Exception:
                await close_connection(stream.muxed_conn)

        self._network.set_stream_handler(contained)


def lean_stream(stream: INetStream) -> Stream:
    """Returns the channel's stream beneath libp2p's, and lets its window widen once the peer is past the hello."""
    lean = cast(Stream, cast(NetStream, stream).muxed_stream)
    lean.allow_wide_window()
    return lean


async def close_connection(connection: IMuxedConn) -> None:
    """Closes the connection without waiting, so it also works in a cancelled scope."""
    await connection.close()
