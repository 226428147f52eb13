"""Turning connections into neighbours: dialling, accepting, and the proof of the swarm secret."""

import logging
import secrets
import socket
from collections.abc import Awaitable, Callable

import trio
from libp2p.abc import IMuxedConn, INetStream
from libp2p.custom_types import TProtocol

from p2psync.errors import Error, FormatError, InviteError, NetworkError
from p2psync.node.host import MAX_CONNECTIONS, Host, close_connection, open_tcp
from p2psync.node.link import FrameReader, Link, Traffic, framed
from p2psync.protocol import handshake
from p2psync.protocol.actions import Upload
from p2psync.protocol.addresses import Address
from p2psync.protocol.events import ChunkArrived, Connected, DialFailed, DialFault, Disconnected, Event, Received
from p2psync.protocol.invite import Invite
from p2psync.protocol.messages import Chunk, Message
from p2psync.protocol.records import hash_chunk

logger = logging.getLogger(__name__)

CONTROL_PROTOCOL = "/p2psync/control/1"
BULK_PROTOCOL = "/p2psync/bulk/1"

_CONNECT_SECONDS = 8.0
_HANDSHAKE_SECONDS = 20.0
_STRANGER_SECONDS = 30.0  # enough to ping and identify
_MAX_LINKS_PER_PEER = 4


class _OwnAddress(Exception):
    pass


class Network:
    def __init__(
        self,
        host: Host,
        invite: Invite,
        report: Callable[[Event], None],
        serve: Callable[[Upload], Awaitable[list[Message]]],
    ) -> None:
        self.traffic = Traffic()
        self._host, self._invite, self._report, self._serve = host, invite, report, serve
        self._boot = secrets.token_bytes(16)
        self._links: dict[str, list[Link]] = {}
        self._proven: dict[IMuxedConn, trio.MemorySendChannel[INetStream]] = {}  # inbound; takes the bulk stream
        self._inbound: dict[IMuxedConn, trio.Event] = {}
        self._inbound_slots = trio.CapacityLimiter(MAX_CONNECTIONS)
        host.libp2p.set_stream_handler(TProtocol(CONTROL_PROTOCOL), self._accept_control)
        host.libp2p.set_stream_handler(TProtocol(BULK_PROTOCOL), self._accept_bulk)

    def link_to(self, peer: str) -> Link | None:
        return self._links[peer][0] if peer in self._links else None

    def disconnect(self, peer: str) -> None:
        for link in self._links.pop(peer, []):
            link.close()

    async def listen(self, listener: socket.socket) -> None:
        await trio.serve_listeners(self._accept, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])

    async def dial(self, address: Address) -> None:
        """Runs for as long as the connection lasts."""
        fault, tcp, connection = DialFault.UNREACHABLE, None, None
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                tcp = await open_tcp(address)
            remote_host = tcp.socket.getpeername()[0]
            with trio.fail_after(_HANDSHAKE_SECONDS):
                connection = await self._host.connect(tcp)
                peer = self._check_peer_id(address, str(connection.muxed_conn.peer_id))
                control = FrameReader(await self._host.open_stream(connection, CONTROL_PROTOCOL))
                await control.stream.write(framed(self._hello_to(peer)))
                boot = await self._read_hello(control, peer)
                bulk = FrameReader(await self._host.open_stream(connection, BULK_PROTOCOL))
        except _OwnAddress:
            fault, reason = DialFault.OWN_ADDRESS, "it is this node's own address"
        except Error as error:
            fault, reason = DialFault.REFUSED if isinstance(error, InviteError) else fault, str(error)
        except trio.TooSlowError:
            reason = "no answer" if tcp is None else "it accepts connections, but does not answer as a p2psync node"
        except Exception:  # libp2p has no common base for what a broken or foreign connection raises
            reason = "it hung up, or is not a p2psync node"
        else:
            await self._run(Link(peer, boot, control, bulk, self.traffic), Connected(peer, remote_host, address))
            return
        finally:
            if connection is not None:
                await close_connection(connection.muxed_conn)
            if tcp is not None:
                await trio.aclose_forcefully(tcp)
        self._report(DialFailed(address, fault, reason))

    def _check_peer_id(self, address: Address, peer: str) -> str:
        if peer == self._host.peer_id:
            raise _OwnAddress
        if address.peer not in (None, peer):
            raise NetworkError(f"the node there is {peer}, not {address.peer}")
        return peer

    async def _accept(self, tcp: trio.SocketStream) -> None:
        """trio closes the socket when this returns."""
        if not self._inbound_slots.available_tokens:
            return
        async with self._inbound_slots:
            try:
                connection = await self._host.accept(tcp)
            except Exception:  # a port scan, or anything else that is not libp2p
                return
            ended = self._inbound[connection] = trio.Event()
            try:
                with trio.move_on_after(_STRANGER_SECONDS):
                    await ended.wait()
                if connection in self._proven:
                    await ended.wait()
            finally:
                del self._inbound[connection]
                await close_connection(connection)

    async def _accept_control(self, stream: INetStream) -> None:
        connection, control = stream.muxed_conn, FrameReader(stream)
        peer, (offer_bulk, offered_bulk) = str(connection.peer_id), trio.open_memory_channel[INetStream](1)
        if connection in self._proven:
            await stream.reset()
            return
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                try:
                    boot = await self._read_hello(control, peer)
                except Error as error:
                    logger.info("refused %s: %s", peer, error)
                    await stream.write(framed(handshake.REFUSAL))
                    await trio.sleep(1)  # closing at once could discard the refusal
                    return
                self._proven[connection] = offer_bulk
                await stream.write(framed(self._hello_to(peer)))
                bulk = FrameReader(await offered_bulk.receive())
            remote_host, _ = stream.get_remote_address() or ("", 0)
            await self._run(Link(peer, boot, control, bulk, self.traffic), Connected(peer, remote_host, None))
        finally:
            self._proven.pop(connection, None)
            if connection in self._inbound:
                self._inbound[connection].set()

    async def _accept_bulk(self, stream: INetStream) -> None:
        connection = stream.muxed_conn
        if connection not in self._proven or connection not in self._inbound:
            await stream.reset()
            return
        self._proven[connection].send_nowait(stream)
        await self._inbound[connection].wait()  # libp2p forgets a stream whose handler returns

    def _hello_to(self, peer: str) -> bytes:
        return handshake.make_hello(self._invite, self._host.peer_id, peer, self._boot)

    async def _read_hello(self, control: FrameReader, peer: str) -> bytes:
        data = await control.read(handshake.MAX_HELLO_BYTES)
        return handshake.check_hello(data, self._invite, peer, self._host.peer_id).boot

    async def _run(self, link: Link, connected: Connected) -> None:
        peer = link.peer
        for older in list(self._links.get(peer, [])):
            if older.boot != link.boot or len(self._links[peer]) >= _MAX_LINKS_PER_PEER:
                older.abort()
                self._forget(older)
        self._links.setdefault(peer, []).append(link)

        def deliver(message: Message) -> None:
            if link not in self._links.get(peer, []):
                return  # it is closing
            if isinstance(message, Chunk):
                self._report(ChunkArrived(peer, message, hash_chunk(message.data)))
            else:
                self._report(Received(peer, message))

        try:
            self._report(connected)
            await link.run(deliver, self._serve)
        except* FormatError as group:
            logger.warning("dropped %s: %s", peer, group.exceptions[0])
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
                self._report(Disconnected(link.peer))
