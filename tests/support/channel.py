"""Hosts on loopback in the test's own event loop, and a peer that writes yamux frames by hand."""

import functools
import random
import socket
import struct
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p import create_yamux_muxer_option
from libp2p.crypto import ed25519, x25519
from libp2p.io.exceptions import IOException
from libp2p.io.trio import TrioTCPStream
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.security.noise import transport as noise
from libp2p.transport.upgrader import TransportUpgrader
from libp2p.utils.varint import encode_delim

from p2psync.node.net.channel.frames import DATA, SYN, WINDOW_UPDATE
from p2psync.node.net.host import Host, lean_stream

ECHO = "/test/echo/1"
HELD = "/test/held/1"
KIB = 1 << 10
MIB = 1 << 20
PATIENCE = 60


def in_trio(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        async def limited():
            with trio.fail_after(PATIENCE):
                await test(*arguments, **fixtures)

        trio.run(limited)

    return run


def random_bytes(count):
    return random.Random(count).randbytes(count)


async def until(check):
    while not check():
        await trio.sleep(0.005)


async def read_to_end(stream):
    received = bytearray()
    with suppress(EOFError):
        while True:
            received += await stream.read(MIB)
    return bytes(received)


async def echo(stream):
    with suppress(EOFError):
        while True:
            await stream.write(await stream.read(MIB))
    await stream.close()


async def echoed(stream, data):
    async def send():
        await stream.write(data)
        await stream.close_write()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        return await read_to_end(stream)


class Node:
    """Echoes ECHO streams, and hands HELD streams to the test."""

    def __init__(self, host, port):
        self.host = host
        self.port = port
        self.address = f"/ip4/127.0.0.1/tcp/{port}/p2p/{host.peer_id}"
        self._offer_stream, self.streams = trio.open_memory_channel(1000)
        self._offer_connection, self.connections = trio.open_memory_channel(1000)
        host.libp2p.set_stream_handler(ECHO, self._echo)
        host.libp2p.set_stream_handler(HELD, self._hold)

    async def dial(self, port):
        return await self.host.upgrade_outbound(await trio.open_tcp_stream("127.0.0.1", port))

    async def accept(self, tcp):
        with suppress(Exception):
            connection = await self.host.upgrade_inbound(tcp)
            self._offer_connection.send_nowait(connection)
            await connection.wait_closed()

    async def _echo(self, stream):
        await echo(lean_stream(stream))

    async def _hold(self, stream):
        self._offer_stream.send_nowait(stream)
        await stream.muxed_conn.wait_closed()


@asynccontextmanager
async def running_node():
    host = Host(Ed25519PrivateKey.generate(), [])
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    node = Node(host, listeners[0].socket.getsockname()[1])
    async with host.running(), trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, node.accept, listeners)
        yield node
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def stream_pair():
    """The two ends of one lean stream."""
    async with running_node() as dialler, running_node() as listener:
        opened = await dialler.host.open_stream(await dialler.dial(listener.port), HELD)
        yield lean_stream(opened), lean_stream(await listener.streams.receive())


class Frame(NamedTuple):
    kind: int
    flags: int
    stream_id: int
    length: int
    payload: bytes


def frame(kind, flags, stream_id, length, version=0):
    return struct.pack("!BBHII", version, kind, flags, stream_id, length)


def data_frame(stream_id, payload, flags=0):
    return frame(DATA, flags, stream_id, len(payload)) + payload


def proposal(protocol):
    return encode_delim(b"/multistream/1.0.0") + encode_delim(protocol.encode())


class RawPeer:
    """Stock Noise, and no yamux at all: it reads and answers only when the test does."""

    def __init__(self, node, tcp, session, far_end):
        self.node = node
        self.tcp = tcp
        self.session = session
        self.far_end = far_end

    async def send(self, data):
        with suppress(IOException):  # the node may hang up first
            await self.session.write(data)

    async def receive(self):
        _, kind, flags, stream_id, length = struct.unpack("!BBHII", await self.session.read(12))
        return Frame(kind, flags, stream_id, length, await self.session.read(length) if kind == DATA else b"")

    async def open_held(self, stream_id, extra_window=0):
        """The node's end of a new stream."""
        await self.send(frame(WINDOW_UPDATE, SYN, stream_id, extra_window) + data_frame(stream_id, proposal(HELD)))
        answer = b""
        while answer != proposal(HELD):
            answer += (await self.receive()).payload
        return await self.node.streams.receive()

    async def end_reason(self):
        await self.far_end.wait_closed()
        return self.far_end.end_reason


@asynccontextmanager
async def raw_peer():
    """Whatever the peer does, its node must still serve others afterwards."""
    transport = noise.Transport(ed25519.create_new_key_pair(), x25519.create_new_key_pair().private_key)
    upgrader = TransportUpgrader({noise.PROTOCOL_ID: transport}, create_yamux_muxer_option())
    async with running_node() as node, running_node() as bystander:
        with trio.socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * KIB)
            await client.connect(("127.0.0.1", node.port))
            tcp = trio.SocketStream(client)
            session = await upgrader.security_multistream.secure_outbound(RawConnection(TrioTCPStream(tcp), True), None)
            await upgrader.muxer_multistream.select_transport(session)
            peer = RawPeer(node, tcp, session, await node.connections.receive())
            other = await bystander.dial(node.port)
            yield peer
        assert await echoed(await bystander.host.open_stream(other, ECHO), b"still here") == b"still here"
