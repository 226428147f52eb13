"""Dials and accepts connections, has each peer prove the swarm's secret, and keeps the links to each neighbour."""

import logging
import math
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p.abc import IMuxedConn, INetStream
from libp2p.custom_types import TProtocol
from libp2p.network.connection.swarm_connection import SwarmConn

from p2psync.bounded import BoundedDict
from p2psync.errors import Error, FormatError, InviteError, NetworkError
from p2psync.ipc.logs import event as log_event
from p2psync.node.net.channel.connection import Connection
from p2psync.node.net.channel.stream import Stream
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.host import Host, close_connection, lean_stream
from p2psync.node.net.link import Link, TrafficCounter, framed, read_frame
from p2psync.node.net.punching import punch_tcp, share_port
from p2psync.node.net.tcp import endpoints_of, open_tcp
from p2psync.node.net.uploads import UploadAnswer
from p2psync.protocol import handshake
from p2psync.protocol.addresses import Address, parse_if_valid
from p2psync.protocol.handshake import Hello
from p2psync.protocol.invite import Invite
from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER, PUNCH_SECONDS
from p2psync.protocol.messages import Chunk, Message, SegmentData
from p2psync.protocol.records import hash_chunk
from p2psync.protocol.untrusted import as_line
from p2psync.swarm import events
from p2psync.swarm.actions import Punch, ServePiece, Upload
from p2psync.swarm.events import Connected, DialFailed, DialFault, Event, Origin, PunchFailed

logger = logging.getLogger(__name__)

CONTROL_PROTOCOL = "/p2psync/control/1"
BULK_PROTOCOL = "/p2psync/bulk/1"

_CONNECT_SECONDS = 8.0
_HANDSHAKE_SECONDS = 20.0
_STRANGER_SECONDS = 30.0  # enough to ping and identify
_STALE_SECONDS = 3.0
_MAX_STRANGERS = 256  # each can make the node buffer about 1 MiB
_MAX_LINKS_PER_PEER = MAX_CONNECTIONS_PER_PEER + 2  # both ends may dial at once


class _OwnAddress(Exception):
    """A dial reached a node with this node's peer id: the node itself, or a twin."""


@dataclass
class _Inbound:
    """A socket on which the other end leads the handshakes."""

    tcp: trio.SocketStream
    origin: Origin
    peer: str | None = None  # once it is a link


class ConnectionManager:
    """Turns sockets into links to neighbours, and picks the link for each outgoing message.

    It owns every connection. `Driver` calls it to carry out the core's actions, and hears of connections, failed dials
    and messages through `report`. `serve` reads the data for an upload, and each chunk first waits for
    `wait_for_space`.

    `dial`, `punch` and `listen` only obtain sockets; `run_outbound` and `run_inbound` take them from there.
    The outbound end opens a control stream, both ends send a hello that proves the secret, and the outbound end opens
    a bulk stream. An inbound connection is a *stranger* until its hello is checked, then *proven*, and a `Link` once
    its bulk stream has come. Strangers are limited in number and in time.
    """

    def __init__(
        self,
        host: Host,
        invite: Invite,
        report: Callable[[Event], None],
        serve: Callable[[Upload], Awaitable[UploadAnswer]],
        faults: FaultInjector,
        wait_for_space: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
        needs_format_2: Callable[[], bool] = lambda: False,
    ) -> None:
        self._needs_format_2 = needs_format_2
        self.traffic = TrafficCounter()
        self._faults = faults
        self._host = host
        self._invite = invite
        self._report = report
        self._serve = serve
        self._wait_for_space = wait_for_space
        self._boot = secrets.token_bytes(16)  # tells this run from an earlier one, or a twin, with the same peer id
        self.has_met_twin = False  # a dial has led to another node with this one's identity
        self._dials: set[trio.CancelScope] = set()  # those that are still in their handshake
        self._links: dict[str, list[Link]] = {}  # by peer id; the first carries the control messages
        self._proven: dict[IMuxedConn, trio.MemorySendChannel[INetStream]] = {}  # inbound; takes the bulk stream
        self._inbound: dict[IMuxedConn, _Inbound] = {}
        # When there are too many, the oldest connection is ended, or idle ones could keep members out.
        self._strangers = BoundedDict[trio.SocketStream, trio.CancelScope](
            _MAX_STRANGERS, on_evict=lambda _, scope: scope.cancel()
        )
        host.libp2p.set_stream_handler(TProtocol(CONTROL_PROTOCOL), self._accept_control)
        host.libp2p.set_stream_handler(TProtocol(BULK_PROTOCOL), self._accept_bulk)

    def send(self, peer: str, message: Message) -> None:
        """Sends a control message on the peer's first link, or drops it if the peer is not connected."""
        links = self._links.get(peer)
        if not links:
            return
        if len(links) > 1:
            # A peer that speaks only on another link may have lost the first one, unseen by this node.
            latest = max(links, key=lambda link: link.heard_at)
            if latest.heard_at > links[0].heard_at + _STALE_SECONDS:
                links.remove(latest)
                links.insert(0, latest)
        links[0].send(message)

    def upload(self, request: Upload) -> None:
        """Queues an upload on the peer's link with the shortest queue, which among equals is the last."""
        if links := self._links.get(request.peer):
            min(reversed(links), key=lambda link: len(link.uploads)).upload(request)

    def disconnect(self, peer: str) -> None:
        for link in self._links.pop(peer, []):
            link.close()

    def change_identity(self, identity: Ed25519PrivateKey) -> None:
        """Ends every connection, finished or not, since each is bound to the old peer id."""
        self._host.take_identity(identity)
        self.has_met_twin = False
        for scope in (*self._dials, *self._strangers.values()):
            scope.cancel()
        for connection in self._inbound:
            cast(Connection, connection).abort("this node has a new identity")
        for peer in list(self._links):
            self.disconnect(peer)

    async def listen(self, listener: socket.socket) -> None:
        """Accepts connections on a listening socket until it is cancelled."""
        await trio.serve_listeners(self.run_inbound, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])

    async def dial(self, address: Address) -> None:
        """Opens a socket to the address and runs the connection to its end, or reports `DialFailed`."""
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                tcp = await open_tcp(address)
        except trio.TooSlowError:
            self._report(DialFailed(address, DialFault.UNREACHABLE, "no answer"))
        except Exception as error:
            self._report(_dial_failure(address, error))
        else:
            if failure := await self.run_outbound(tcp, address):
                self._report(failure)

    async def punch(self, punch: Punch) -> None:
        """Opens a socket to a peer that dials back and runs the connection to its end, or reports `PunchFailed`."""
        has_linked = False
        tcp = None
        with trio.move_on_after(PUNCH_SECONDS), suppress(NetworkError):
            tcp = await punch_tcp(punch.local, punch.remote)
        if tcp is not None:
            async with tcp:
                if self._host.peer_id < punch.peer:
                    has_linked = not await self.run_outbound(
                        tcp, punch.remote._replace(peer=punch.peer), Origin.PUNCHED
                    )
                else:
                    has_linked = await self.run_inbound(tcp, Origin.PUNCHED) == punch.peer
        if not has_linked:
            self._report(PunchFailed(punch.peer, punch.local, punch.remote))

    async def run_outbound(
        self, tcp: trio.SocketStream, address: Address, origin: Origin = Origin.DIALLED
    ) -> DialFailed | None:
        """Leads the handshakes on a connected socket, runs the link to its end, and closes the socket.

        Returns the failure if a handshake fails.
        """
        connection = None
        try:
            share_port(tcp)
            with self._dialling_handshake():
                connection = await self._host.upgrade_outbound(tcp)
                link, hello = await self._open_link(connection, tcp, address)
            connected = _connected(link.peer, tcp, origin, hello, address if origin is Origin.DIALLED else None)
        except Exception as error:  # libp2p has no common base for what a broken or foreign connection raises
            return _dial_failure(address, error)
        else:
            await self._run_link(link, connected)
            return None
        finally:
            if connection is not None:
                await close_connection(connection.muxed_conn)
            await trio.aclose_forcefully(tcp)

    async def run_inbound(self, tcp: trio.SocketStream, origin: Origin = Origin.ACCEPTED) -> str | None:
        """Answers the handshakes on a connected socket. When the connection ends, returns the peer that it linked.

        libp2p calls `_accept_control` and `_accept_bulk` for the peer's streams. The caller closes the socket.
        """
        connection = None
        inbound = _Inbound(tcp, origin)
        try:
            # What fails here is a port scan, or anything else that is not libp2p.
            with suppress(Exception), trio.move_on_after(_STRANGER_SECONDS) as scope:
                self._strangers[tcp] = scope
                connection = cast(Connection, await self._host.upgrade_inbound(tcp))
                self._inbound[connection] = inbound
                await connection.wait_closed()
        finally:
            self._strangers.pop(tcp, None)
            if connection is not None:
                del self._inbound[connection]
                await close_connection(connection)
        return inbound.peer

    @contextmanager
    def _dialling_handshake(self) -> Iterator[None]:
        """Limits an outbound handshake: raises `TooSlowError` when time is up, or when this node's identity changes."""
        with trio.move_on_after(_HANDSHAKE_SECONDS) as scope:
            self._dials.add(scope)
            try:
                yield
            finally:
                self._dials.remove(scope)
        if scope.cancel_called:
            raise trio.TooSlowError

    async def _open_link(self, connection: SwarmConn, tcp: trio.SocketStream, address: Address) -> tuple[Link, Hello]:
        """Exchanges hellos on a new control stream, and then opens the bulk stream."""
        peer = str(connection.muxed_conn.peer_id)
        if address.peer not in (None, peer) and peer != self._host.peer_id:
            raise NetworkError(f"the node there is {peer}, not {address.peer}")
        control = lean_stream(await self._host.open_stream(connection, CONTROL_PROTOCOL))
        await control.write(framed(self._hello_to(peer, tcp)))
        hello = await self._read_hello(control, peer)
        if peer == self._host.peer_id:
            self.has_met_twin |= hello.boot != self._boot
            raise _OwnAddress
        bulk = lean_stream(await self._host.open_stream(connection, BULK_PROTOCOL))
        return Link(peer, hello.boot, control, bulk, self.traffic, self._faults), hello

    async def _accept_control(self, stream: INetStream) -> None:
        """Checks an inbound peer's hello, answers it, waits for the bulk stream, and runs the link to its end."""
        connection = stream.muxed_conn
        control = lean_stream(stream)
        peer = str(connection.peer_id)
        offer_bulk, offered_bulk = trio.open_memory_channel[INetStream](1)
        if connection in self._proven or connection not in self._inbound:
            await stream.reset()
            return
        inbound = self._inbound[connection]
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                try:
                    hello = await self._read_hello(control, peer)
                except Error as error:
                    logger.info("refused %s: %s", peer, as_line(error), extra=log_event("refused", peer=peer))
                    await stream.write(framed(handshake.make_refusal(self._formats)))
                    await trio.sleep(1)  # closing at once could discard the refusal
                    return
                self._proven[connection] = offer_bulk
                stranger_scope = self._strangers.pop(inbound.tcp)
                stranger_scope.deadline = math.inf
                await stream.write(framed(self._hello_to(peer, inbound.tcp)))
                bulk = lean_stream(await offered_bulk.receive())
            connected = _connected(peer, inbound.tcp, inbound.origin, hello, None)
            inbound.peer = peer
            await self._run_link(Link(peer, hello.boot, control, bulk, self.traffic, self._faults), connected)
        finally:
            self._proven.pop(connection, None)
            await close_connection(connection)

    async def _accept_bulk(self, stream: INetStream) -> None:
        """Passes a proven peer's bulk stream to `_accept_control`, which is waiting for it."""
        connection = stream.muxed_conn
        if connection not in self._proven or connection not in self._inbound:
            await stream.reset()
            return
        self._proven[connection].send_nowait(stream)
        await cast(Connection, connection).wait_closed()  # libp2p forgets a stream whose handler returns

    @property
    def _formats(self) -> tuple[int, ...]:
        return handshake.FORMATS[1:] if self._needs_format_2() else handshake.FORMATS

    def _hello_to(self, peer: str, tcp: trio.SocketStream) -> bytes:
        _, remote = endpoints_of(tcp)
        return handshake.make_hello(self._invite, self._host.peer_id, peer, self._boot, str(remote), self._formats)

    async def _read_hello(self, control: Stream, peer: str) -> Hello:
        """Checks the peer's proof of the secret."""
        data = await read_frame(control, handshake.MAX_HELLO_BYTES)
        return handshake.check_hello(data, self._invite, peer, self._host.peer_id, self._formats)

    async def _run_link(self, link: Link, connected: Connected) -> None:
        """Registers a link and runs it. It replaces links from the peer's earlier runs, and any over the limit."""
        peer = link.peer
        link.endpoints = connected.endpoints
        for older in self._links.get(peer, [])[::-1]:
            if older.boot != link.boot or len(self._links.get(peer, [])) >= _MAX_LINKS_PER_PEER:
                older.abort()
                self._forget(older)
        if others := self._links.get(peer):
            link.manifests = others[0].manifests
        self._links.setdefault(peer, []).append(link)

        def report(event: Event) -> None:
            if link in self._links.get(peer, []):  # or it is closing
                self._report(event)

        async def deliver(message: Message) -> None:
            if isinstance(message, Chunk):
                await self._wait_for_space()
            report(_arrival_of(message, peer))

        try:
            self._report(connected)
            await link.run(deliver, self._serve, report)
        except* FormatError as group:
            logger.warning("dropped %s: %s", peer, as_line(group.exceptions[0]), extra=log_event("dropped", peer=peer))
        except* Exception as group:
            logger.debug("lost %s: %r", peer, group.exceptions[0])
        finally:
            self._forget(link)

    def _forget(self, link: Link) -> None:
        """Removes a link, and tells the core of that and of each piece that the link will now never send."""
        links = self._links.get(link.peer, [])
        if link in links:
            links.remove(link)
            if not links:
                del self._links[link.peer]
            self._report(events.Disconnected(link.peer, len(links), link.endpoints))
            for request in link.uploads:
                if isinstance(request, ServePiece):
                    self._report(events.Sent(link.peer, request.key, request.index, 0))


def _connected(peer: str, tcp: trio.SocketStream, origin: Origin, hello: Hello, dialled: Address | None) -> Connected:
    local, remote = endpoints_of(tcp)
    endpoints = events.Endpoints(origin, local, remote, parse_if_valid(hello.observed))
    features = frozenset(hello.features) & frozenset(handshake.FEATURES)
    return Connected(peer, remote.host, dialled, endpoints, features, max({*hello.formats} & {*handshake.FORMATS}))


def _dial_failure(address: Address, error: Exception) -> DialFailed:
    match error:
        case _OwnAddress():
            return DialFailed(address, DialFault.OWN_ADDRESS, "it is this node's own address")
        case InviteError():
            return DialFailed(address, DialFault.REFUSED, as_line(error))
        case Error():
            reason = as_line(error)
        case trio.TooSlowError():
            reason = "it accepts connections, but does not answer as a p2psync node"
        case _:
            reason = "it hung up, or is not a p2psync node"
    return DialFailed(address, DialFault.UNREACHABLE, reason)


def _arrival_of(message: Message, peer: str) -> Event:
    """The core's event for a message that has arrived."""
    if isinstance(message, Chunk):
        return events.ChunkArrived(peer, message, hash_chunk(message.data))
    if isinstance(message, SegmentData):
        return events.SegmentArrived(peer, message, len(message.payload))
    return events.Received(peer, message)
