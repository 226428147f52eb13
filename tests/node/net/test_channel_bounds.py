"""A peer that breaks the format or a bound loses its own connection, and nothing more."""

import tracemalloc

import pytest
import trio
from libp2p.stream_muxer.exceptions import MuxedConnUnavailable
from libp2p.utils.varint import encode_uvarint

from p2psync.node.net.channel.connection import MAX_NARROW_UNREAD_BYTES, MAX_STREAMS
from p2psync.node.net.channel.frames import ACK, DATA, FIN, INITIAL_WINDOW_BYTES, PING, RST, SYN, WINDOW_UPDATE
from p2psync.node.net.channel.stream import MAX_URGENT_BYTES
from p2psync.node.net.host import NEGOTIATE_SECONDS, lean_stream
from tests.support.channel import (
    ECHO,
    HELD,
    KIB,
    MIB,
    data_frame,
    echoed,
    frame,
    in_trio,
    raw_peer,
    running_node,
    until,
)

BAD_FRAMES = {
    "version": (frame(PING, SYN, 0, 0, version=1), "malformed"),
    "type": (frame(4, 0, 1, 0), "malformed"),
    "data for the session": (data_frame(0, b"x"), "malformed"),
    "the node's own id": (frame(WINDOW_UPDATE, SYN, 2, 0), "stream id"),
    "an id in use": (frame(WINDOW_UPDATE, SYN, 1, 0), "stream id"),
    "one long frame": (frame(DATA, 0, 1, INITIAL_WINDOW_BYTES + 1), "overrun"),
    "many frames": (data_frame(1, bytes(KIB)) * 257, "overrun"),
    "a long frame for no stream": (frame(DATA, 0, 9, 0xFFFFFFFF), "overrun"),
    "data after the end": (data_frame(1, b"x", FIN) + data_frame(1, b"x"), "after the end"),
}


@pytest.mark.parametrize("case", BAD_FRAMES)
@in_trio
async def test_a_bad_frame_ends_the_connection(case):
    data, reason = BAD_FRAMES[case]
    async with raw_peer() as peer:
        await peer.open_held(1)
        await peer.send(data)
        assert reason in await peer.end_reason()


@pytest.mark.parametrize("size", [0, 40])
@in_trio
async def test_a_message_that_does_not_decrypt_ends_the_connection(size):
    async with raw_peer() as peer:
        await peer.tcp.send_all(size.to_bytes(2, "big") + bytes(size))
        assert "does not decrypt" in await peer.end_reason()


@in_trio
async def test_streams_past_the_bound_are_refused():
    async with raw_peer() as peer:
        stream_ids = range(1, 2 * (MAX_STREAMS + 3), 2)
        await peer.send(b"".join(frame(WINDOW_UPDATE, SYN, stream_id, 0) for stream_id in stream_ids))
        assert [(await peer.receive()).flags for _ in stream_ids] == [ACK] * MAX_STREAMS + [RST] * 3
        for _ in range(MAX_STREAMS):
            await peer.far_end.open_stream()
        with pytest.raises(MuxedConnUnavailable, match="too many"):
            await peer.far_end.open_stream()


@in_trio
async def test_finished_and_refused_streams_free_their_places():
    async with running_node() as dialler, running_node() as listener:
        connection = await dialler.dial(listener.port)
        for _ in range(MAX_STREAMS + 2):
            assert await echoed(await dialler.host.open_stream(connection, ECHO), b"x") == b"x"
            with pytest.raises(Exception, match="protocols not supported"):
                await dialler.host.open_stream(connection, "/unknown")


@in_trio
async def test_handlers_that_outlast_their_streams_are_bounded():
    async with running_node() as dialler, running_node() as listener:
        connection = await dialler.dial(listener.port)
        far_end = await listener.connections.receive()
        with pytest.raises(Exception, match="handshake"):  # noqa: PT012
            for _ in range(5 * MAX_STREAMS):
                await (await dialler.host.open_stream(connection, HELD)).reset()
        assert "too fast" in far_end.end_reason


@in_trio
async def test_unread_bytes_are_bounded_over_all_streams():
    async with raw_peer() as peer:
        stream_ids = range(1, 2 * (MAX_NARROW_UNREAD_BYTES // (200 * KIB) + 1), 2)
        for stream_id in stream_ids:
            await peer.open_held(stream_id)
        for stream_id in stream_ids:
            await peer.send(data_frame(stream_id, bytes(200 * KIB)))
        assert "nothing reads" in await peer.end_reason()


@in_trio
async def test_one_unread_byte_does_not_keep_a_whole_message():
    async with raw_peer() as peer:
        stream = lean_stream(await peer.open_held(1))
        tracemalloc.start()
        try:
            for _ in range(100):
                await peer.send(data_frame(1, b"x") + data_frame(99, bytes(60 * KIB)))
            await until(lambda: stream.unread_bytes == 100)
            assert tracemalloc.get_traced_memory()[0] < MIB
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("flood", ["ping", "syn"])
@in_trio
async def test_a_flood_from_a_peer_that_never_reads_ends_the_connection(flood):
    async with raw_peer() as peer:
        for start in range(1, 200_000, 2000):
            numbers = range(start, start + 2000, 2)
            await peer.send(
                b"".join(
                    frame(PING, SYN, 0, n) if flood == "ping" else frame(WINDOW_UPDATE, SYN, n, 0) for n in numbers
                )
            )
            if peer.far_end.is_closed:
                break
        assert "does not read" in await peer.end_reason()


@in_trio
async def test_queued_urgent_bytes_are_bounded():
    async with raw_peer() as peer:
        stream = lean_stream(await peer.open_held(1))
        stream.send_urgent(bytes(MAX_URGENT_BYTES))
        assert not peer.far_end.is_closed
        stream.send_urgent(b"x")
        assert "does not read" in peer.far_end.end_reason
        stream.send_urgent(b"ignored")


@in_trio
async def test_a_long_protocol_name_is_refused_at_once():
    async with raw_peer() as peer:
        await peer.send(data_frame(1, encode_uvarint(100 * MIB), SYN))
        with trio.fail_after(5):  # negotiation itself gives up after 10 s
            while not (received := await peer.receive()).flags & RST:
                pass
        assert received.stream_id == 1


@in_trio
async def test_a_long_handshake_is_refused_at_once():
    async with running_node() as node, await trio.open_tcp_stream("127.0.0.1", node.port) as tcp:
        await tcp.send_all(encode_uvarint(100 * MIB))
        with trio.fail_after(NEGOTIATE_SECONDS / 2):
            assert b"".join([piece async for piece in tcp]) == b"\x13/multistream/1.0.0\n"
