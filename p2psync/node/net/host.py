"""The libp2p host: TCP and the lean Noise and yamux channel, on sockets that this node opens itself."""

import os
import socket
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

from p2psync.errors import NetworkError
from p2psync.node.net.channel.connection import MAX_STREAMS
from p2psync.node.net.channel.negotiation import BoundedCommunicator, BoundedMultiselect, LeanMuxer
from p2psync.node.net.channel.stream import Stream as Stream
from p2psync.node.net.channel.upgrade import HandshakeConnection
from p2psync.protocol.addresses import Address
from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER

MAX_CONNECTIONS = 2048
NEGOTIATE_SECONDS = 20

_MAX_STREAM_HANDLERS = 4 * MAX_STREAMS  # for each connection; a handler can outlast a stream that the peer resets
_NEXT_ADDRESS_SECONDS = 0.25
_FAMILIES = {"dns4": socket.AF_INET, "dns6": socket.AF_INET6}


class _Swarm(Swarm):
    async def run(self) -> None:
        """Without the stock loops that dial and prune. Each connection closes when its own task is cancelled."""
        await self.manager.wait_finished()

    async def notify_disconnected(self, conn: INetConn) -> None:
        """The stock method also keeps a record of each peer, for a dialler that never runs here."""
        await self._notify("disconnected", conn)

    def _select_connection(self, connections: list[INetConn], peer_id: ID) -> INetConn:
        """The oldest, so that gossip does not ride on an extra connection that soon closes."""
        return connections[0]


class _QuietManager(AnyIOManager):
    async def _task_spawner(self) -> None:
        """The stock task wakes ten times a second to do nothing."""


@asynccontextmanager
async def running_service(service: Service) -> AsyncIterator[None]:
    """Like libp2p's background_trio_service, but costs nothing while the service is idle."""
    manager = _QuietManager(service)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(manager.run)
        await manager.wait_started()
        try:
            yield
        finally:
            await manager.stop()


class Host:
    """Has no transport of libp2p's, so libp2p can never dial by itself: the protocol alone picks neighbours."""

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
            max_connections_per_peer=MAX_CONNECTIONS_PER_PEER + 4,  # with room for those that are closing
            inbound_upgrade_timeout=NEGOTIATE_SECONDS,
        )
        upgrader = TransportUpgrader({}, {})
        upgrader.muxer_multistream = LeanMuxer(NEGOTIATE_SECONDS)
        self._network = _Swarm(own_id, peerstore, upgrader, transports=[], connection_config=limits)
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
        """For the connections to come. Gossip goes on signing with the first one, and only a trainer signs any."""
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

    async def accept(self, stream: trio.SocketStream) -> IMuxedConn:
        return await self._network.upgrade_inbound_raw_conn(HandshakeConnection(stream, False), Multiaddr(""))

    async def connect(self, stream: trio.SocketStream) -> SwarmConn:
        """libp2p's own dial needs the peer id in advance. Here the proof of the secret vouches for the peer."""
        upgrader = self._network.upgrader
        raw = HandshakeConnection(stream, True)
        secured = await upgrader.security_multistream.secure_outbound(raw, cast(ID, None))
        muxed = await upgrader.upgrade_connection(secured, secured.get_remote_peer())
        return await self._network.add_conn(muxed, direction="outbound")

    async def open_stream(self, connection: SwarmConn, protocol: str) -> INetStream:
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
        """An exception in any stream handler, libp2p's own included, would end the whole host."""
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
    """The channel's own stream. Its window widens once more has been read from it than a stranger's greeting."""
    lean = cast(Stream, cast(NetStream, stream).muxed_stream)
    lean.allow_wide_window()
    return lean


async def open_tcp(address: Address) -> trio.SocketStream:
    try:
        if address.kind not in _FAMILIES:
            return await trio.open_tcp_stream(address.host, address.port)
        found = await trio.socket.getaddrinfo(address.host, address.port, _FAMILIES[address.kind], socket.SOCK_STREAM)
        return await _open_first([str(entry[4][0]) for entry in found], address.port)
    except socket.gaierror as error:
        raise NetworkError(f"the name {address.host} does not resolve") from error
    except OSError as error:
        cause = error.__cause__.exceptions[0] if isinstance(error.__cause__, BaseExceptionGroup) else error.__cause__
        number = getattr(cause or error, "errno", None)
        raise NetworkError(os.strerror(number).lower() if number else str(error)) from error


async def _open_first(hosts: list[str], port: int) -> trio.SocketStream:
    """Races the addresses with staggered starts, as trio does for a name, so that a dead one costs little."""
    opened: list[trio.SocketStream] = []
    errors: list[OSError] = []

    async def attempt(host: str, failed: trio.Event) -> None:
        try:
            opened.append(await trio.open_tcp_stream(host, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for host in hosts:
                nursery.start_soon(attempt, host, failed := trio.Event())
                with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                    await failed.wait()
        if not opened:
            raise errors[0]
        return opened.pop(0)
    finally:
        for spare in opened:
            spare.socket.close()


async def close_connection(connection: IMuxedConn) -> None:
    """Never waits, and works in a cancelled scope."""
    await connection.close()
