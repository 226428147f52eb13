"""Turning connections into neighbours: dialling, accepting, and the proof of the swarm secret."""

import logging
import math
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import cast

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p.abc import IMuxedConn, INetStream
from libp2p.custom_types import TProtocol

from p2psync.errors import Error, FormatError, InviteError, NetworkError
from p2psync.ipc.logs import event as log_event
from p2psync.node.net.channel.connection import Connection
from p2psync.node.net.channel.stream import Stream
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.host import Host, close_connection, lean_stream, open_tcp
from p2psync.node.net.link import Link, Traffic, framed, read_frame
from p2psync.node.net.uploads import Answer
from p2psync.protocol import handshake
from p2psync.protocol.addresses import Address
from p2psync.protocol.invite import Invite
from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER
from p2psync.protocol.messages import Chunk, Message, SegmentData
from p2psync.protocol.records import hash_chunk
from p2psync.protocol.untrusted import as_line
from p2psync.swarm import events
from p2psync.swarm.actions import ServePiece, Upload
from p2psync.swarm.events import Connected, DialFailed, DialFault, Event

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
    pass


class ConnectionManager:
    def __init__(
        self,
        host: Host,
        invite: Invite,
        report: Callable[[Event], None],
        serve: Callable[[Upload], Awaitable[Answer]],
        faults: FaultInjector,
    ) -> None:
        self.traffic = Traffic()
        self._faults = faults
        self._host = host
        self._invite = invite
        self._report = report
        self._serve = serve
        self._boot = secrets.token_bytes(16)
        self.has_met_twin = False  # a dial has led to another node with this one's identity
        self._dials: set[trio.CancelScope] = set()  # those that are still in their handshake
        self._links: dict[str, list[Link]] = {}
        self._proven: dict[IMuxedConn, trio.MemorySendChannel[INetStream]] = {}  # inbound; takes the bulk stream
        self._inbound: dict[IMuxedConn, trio.SocketStream] = {}
        self._strangers: dict[trio.SocketStream, trio.CancelScope] = {}  # oldest first; the scope ends the connection
        host.libp2p.set_stream_handler(TProtocol(CONTROL_PROTOCOL), self._accept_control)
        host.libp2p.set_stream_handler(TProtocol(BULK_PROTOCOL), self._accept_bulk)

    def send(self, peer: str, message: Message) -> None:
        """On the oldest connection, unless the peer only speaks on another: it may have lost that one unseen."""
        if links := self._links.get(peer):
            if (
                len(links) > 1
                and (latest := max(links, key=lambda it: it.heard_at)).heard_at > links[0].heard_at + _STALE_SECONDS
            ):
                links.remove(latest)
                links.insert(0, latest)
            links[0].send(message)

    def upload(self, request: Upload) -> None:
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
        await trio.serve_listeners(self._accept, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])

    async def dial(self, address: Address) -> None:
        """Runs for as long as the connection lasts."""
        fault = DialFault.UNREACHABLE
        tcp = None
        connection = None
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                tcp = await open_tcp(address)
            remote_host = tcp.socket.getpeername()[0]
            with self._dialling_handshake():
                connection = await self._host.connect(tcp)
                peer = self._check_peer_id(address, str(connection.muxed_conn.peer_id))
                control = lean_stream(await self._host.open_stream(connection, CONTROL_PROTOCOL))
                await control.write(framed(self._hello_to(peer)))
                boot = await self._read_hello(control, peer)
                if peer == self._host.peer_id:
                    self.has_met_twin |= boot != self._boot
                    raise _OwnAddress
                bulk = lean_stream(await self._host.open_stream(connection, BULK_PROTOCOL))
        except _OwnAddress:
            fault = DialFault.OWN_ADDRESS
            reason = "it is this node's own address"
        except Error as error:
            fault, reason = DialFault.REFUSED if isinstance(error, InviteError) else fault, as_line(error)
        except trio.TooSlowError:
            reason = "no answer" if tcp is None else "it accepts connections, but does not answer as a p2psync node"
        except Exception:  # libp2p has no common base for what a broken or foreign connection raises
            reason = "it hung up, or is not a p2psync node"
        else:
            await self._run(Link(peer, boot, control, bulk, self.traffic, self._faults), remote_host, address)
            return
        finally:
            if connection is not None:
                await close_connection(connection.muxed_conn)
            if tcp is not None:
                await trio.aclose_forcefully(tcp)
        self._report(DialFailed(address, fault, reason))

    @contextmanager
    def _dialling_handshake(self) -> Iterator[None]:
        """Raises TooSlowError when the time is up, or when this node's identity changes."""
        with trio.move_on_after(_HANDSHAKE_SECONDS) as scope:
            self._dials.add(scope)
            try:
                yield
            finally:
                self._dials.remove(scope)
        if scope.cancel_called:
            raise trio.TooSlowError

    def _check_peer_id(self, address: Address, peer: str) -> str:
        if address.peer not in (None, peer) and peer != self._host.peer_id:
            raise NetworkError(f"the node there is {peer}, not {address.peer}")
        return peer

    async def _accept(self, tcp: trio.SocketStream) -> None:
        """trio closes the socket when this returns."""
        if len(self._strangers) >= _MAX_STRANGERS:
            self._strangers.pop(next(iter(self._strangers))).cancel()  # or idle connections could keep members out
        connection = None
        try:
            with trio.move_on_after(_STRANGER_SECONDS) as self._strangers[tcp]:
                connection = cast(Connection, await self._host.accept(tcp))
                self._inbound[connection] = tcp
                await connection.wait_closed()
        except Exception:  # a port scan, or anything else that is not libp2p
            return
        finally:
            self._strangers.pop(tcp, None)
            if connection is not None:
                del self._inbound[connection]
                await close_connection(connection)

    async def _accept_control(self, stream: INetStream) -> None:
        connection = stream.muxed_conn
        control = lean_stream(stream)
        peer, (offer_bulk, offered_bulk) = str(connection.peer_id), trio.open_memory_channel[INetStream](1)
        if connection in self._proven or connection not in self._inbound:
            await stream.reset()
            return
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                try:
                    boot = await self._read_hello(control, peer)
                except Error as error:
                    logger.info("refused %s: %s", peer, as_line(error), extra=log_event("refused", peer=peer))
                    await stream.write(framed(handshake.REFUSAL))
                    await trio.sleep(1)  # closing at once could discard the refusal
                    return
                self._proven[connection] = offer_bulk
                self._strangers.pop(self._inbound[connection]).deadline = math.inf
                await stream.write(framed(self._hello_to(peer)))
                bulk = lean_stream(await offered_bulk.receive())
            remote_host = self._inbound[connection].socket.getpeername()[0]
            await self._run(Link(peer, boot, control, bulk, self.traffic, self._faults), remote_host, None)
        finally:
            self._proven.pop(connection, None)
            await close_connection(connection)

    async def _accept_bulk(self, stream: INetStream) -> None:
        connection = stream.muxed_conn
        if connection not in self._proven or connection not in self._inbound:
            await stream.reset()
            return
        self._proven[connection].send_nowait(stream)
        await cast(Connection, connection).wait_closed()  # libp2p forgets a stream whose handler returns

    def _hello_to(self, peer: str) -> bytes:
        return handshake.make_hello(self._invite, self._host.peer_id, peer, self._boot)

    async def _read_hello(self, control: Stream, peer: str) -> bytes:
        data = await read_frame(control, handshake.MAX_HELLO_BYTES)
        return handshake.check_hello(data, self._invite, peer, self._host.peer_id).boot

    async def _run(self, link: Link, remote_host: str, dialled: Address | None) -> None:
        peer = link.peer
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

        try:
            self._report(Connected(peer, remote_host, dialled))
            await link.run(lambda message: report(_arrival_of(message, peer)), self._serve, report)
        except* FormatError as group:
            logger.warning("dropped %s: %s", peer, as_line(group.exceptions[0]), extra=log_event("dropped", peer=peer))
        except* Exception as group:
            logger.debug("lost %s: %r", peer, group.exceptions[0])
        finally:
            self._forget(link)

    def _forget(self, link: Link) -> None:
        links = self._links.get(link.peer, [])
        if link in links:
            links.remove(link)
            if not links:
                del self._links[link.peer]
            self._report(events.Disconnected(link.peer, len(links)))
            for request in link.uploads:
                if isinstance(request, ServePiece):
                    self._report(events.Sent(link.peer, request.key, request.index, 0))


def _arrival_of(message: Message, peer: str) -> Event:
    if isinstance(message, Chunk):
        return events.ChunkArrived(peer, message, hash_chunk(message.data))
    if isinstance(message, SegmentData):
        return events.SegmentArrived(peer, message, len(message.payload))
    return events.Received(peer, message)
