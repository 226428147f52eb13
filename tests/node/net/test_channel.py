"""The lean stream: what it delivers, in which order, and what cancelling does."""

import socket
import tracemalloc

import pytest
import trio
from libp2p.network.stream.exceptions import StreamClosed, StreamReset
from trio.testing import wait_all_tasks_blocked

from p2psync.node.net.channel import keepalive, send_buffer
from p2psync.node.net.channel.frames import ACK, DATA, FIN, GO_AWAY, PING, SYN, WINDOW_UPDATE
from p2psync.node.net.channel.stream import WIDE_WINDOW_BYTES
from p2psync.node.net.host import close_connection, lean_stream
from tests.support.channel import KIB, MIB, data_frame, frame, in_trio, random_bytes, raw_peer, stream_pair, until


@pytest.fixture
def short_keepalive(monkeypatch):
    monkeypatch.setattr(keepalive, "PING_SECONDS", 0.05)
    monkeypatch.setattr(keepalive, "SILENCE_SECONDS", 0.4)


@in_trio
async def test_messages_of_any_size_arrive_whole_and_in_order():
    messages = [random_bytes(size) for size in (1, 0, 100, 16 * KIB, 65507, 65508, 3, 3 * MIB, 40 * KIB, 12)] * 2
    async with stream_pair() as (near, far), trio.open_nursery() as nursery:

        async def send():
            for number, message in enumerate(messages):
                if number % 3:
                    await near.send_bulk(message[:5], memoryview(message)[5:])
                else:
                    near.send_urgent(message)
            await near.close()

        nursery.start_soon(send)
        assert [await far.receive_exactly(len(message)) for message in messages] == messages
        with pytest.raises(EOFError):
            await far.receive_exactly(1)
        with pytest.raises(StreamClosed):
            await near.send_bulk(b"late")


@in_trio
async def test_a_count_can_exceed_the_window():
    piece = random_bytes(MIB)
    pieces = [piece] * (WIDE_WINDOW_BYTES // MIB + 4)
    async with stream_pair() as (near, far), trio.open_nursery() as nursery:
        nursery.start_soon(near.send_bulk, *pieces)
        assert await far.receive_exactly(len(pieces) * MIB) == b"".join(pieces)


@in_trio
async def test_a_large_count_allocates_only_what_has_come():
    async with stream_pair() as (near, far), trio.open_nursery() as nursery:
        tracemalloc.start()
        try:
            nursery.start_soon(far.receive_exactly, 160 * MIB)
            await near.send_bulk(bytes(MIB))
            await until(lambda: far.unread_bytes == MIB)
            assert tracemalloc.get_traced_memory()[1] < 8 * MIB
        finally:
            tracemalloc.stop()
        nursery.cancel_scope.cancel()


@in_trio
async def test_a_cancelled_receive_takes_nothing():
    data = random_bytes(MIB)
    async with stream_pair() as (near, far):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(far.receive_exactly, MIB)
            await near.send_bulk(data[:-1])
            await until(lambda: far.unread_bytes == MIB - 1)
            nursery.cancel_scope.cancel()
        near.send_urgent(data[-1:])
        assert await far.receive_exactly(MIB) == data


@in_trio
async def test_a_cancelled_send_goes_whole_or_not_at_all():
    data = bytearray(random_bytes(MIB))
    async with stream_pair() as (near, far):
        with trio.CancelScope() as before:
            before.cancel()
            await near.send_bulk(b"never")
        with trio.move_on_after(0.05) as midway:  # the window is full, since nothing reads yet
            await near.send_bulk(memoryview(data))
        assert before.cancelled_caught and midway.cancelled_caught
        data[:] = bytes(MIB)
        near.send_urgent(b"next")
        assert await far.receive_exactly(MIB + 4) == random_bytes(MIB) + b"next"


@in_trio
async def test_a_reader_with_a_backlog_lets_other_tasks_run():
    async with stream_pair() as (near, far), trio.open_nursery() as nursery:
        near.send_urgent(bytes(1000))
        await until(lambda: far.unread_bytes == 1000)
        unread_when_run = []

        async def note():
            unread_when_run.append(far.unread_bytes)

        nursery.start_soon(note)
        for _ in range(1000):
            await far.receive_exactly(1)
    assert unread_when_run[0] > 500


@in_trio
async def test_what_was_urgent_at_closing_can_still_be_read():
    async with stream_pair() as (near, far):
        near.send_urgent(b"goodbye")
        await close_connection(near.muxed_conn)
        await far.muxed_conn.wait_closed()
        assert await far.receive_exactly(7) == b"goodbye"
        with pytest.raises(StreamReset):
            await far.receive_exactly(1)


@in_trio
async def test_a_reset_wakes_a_blocked_sender():
    async with stream_pair() as (near, far), trio.open_nursery() as nursery:
        nursery.start_soon(far.reset)
        with pytest.raises(StreamReset):
            await near.send_bulk(bytes(MIB))
        assert not near.muxed_conn.is_closed


@in_trio
async def test_frames_can_be_split_anywhere():
    async with raw_peer() as peer:
        stream = lean_stream(await peer.open_held(1))
        for byte in data_frame(1, b"ab") + data_frame(1, b"") + data_frame(1, b"cd", FIN):
            await peer.send(bytes([byte]))
        assert await stream.receive_exactly(4) == b"abcd"
        with pytest.raises(EOFError):
            await stream.receive_exactly(1)


@in_trio
async def test_urgent_messages_of_one_turn_share_a_noise_message():
    async with raw_peer() as peer:
        stream = lean_stream(await peer.open_held(1))
        for number in range(100):
            stream.send_urgent(bytes([number]) * 100)
        assert await peer.session.read() == data_frame(1, b"".join(bytes([number]) * 100 for number in range(100)))


@in_trio
async def test_urgent_overtakes_bulk_on_a_slow_connection():
    async with raw_peer() as peer, trio.open_nursery() as nursery:
        control = lean_stream(await peer.open_held(1))
        bulk = lean_stream(await peer.open_held(3, 16 * MIB))
        nursery.start_soon(bulk.send_bulk, bytes(8 * MIB))
        for _ in range(4):
            await wait_all_tasks_blocked(0.05)
            already_here = len(await peer.tcp.socket.recv(MIB, socket.MSG_PEEK))
            control.send_urgent(b"now")
            ahead = 0
            while (received := await peer.receive()).stream_id != 1:
                ahead += len(received.payload)
            assert received.payload == b"now"
            assert ahead - already_here <= 32 * KIB
        assert len(nursery.child_tasks) == 1  # send_bulk is still waiting for the kernel
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("megabits", "backlog"), [(1, 16 * KIB), (20, 16 * KIB), (100, 256 * KIB), (1000, send_buffer.MAX_BACKLOG_BYTES)]
)
def test_the_backlog_follows_the_speed_and_shrinks_when_idle(megabits, backlog):
    pace = send_buffer.SendBufferSizer()
    assert pace.backlog_bytes(0) == 16 * KIB
    for millisecond in range(1, 2000):
        pace.record(megabits * 125)
        latest = pace.backlog_bytes(millisecond / 1000)
    assert latest == backlog
    assert pace.backlog_bytes(4) == 16 * KIB


@in_trio
async def test_closing_does_not_wait_for_a_peer_that_stopped_reading():
    async with raw_peer() as peer, trio.open_nursery() as nursery:
        stream = lean_stream(await peer.open_held(1, 16 * MIB))

        async def close_when_stuck():
            await wait_all_tasks_blocked(0.05)
            await stream.close()
            await close_connection(peer.far_end)

        nursery.start_soon(close_when_stuck)
        with pytest.raises(StreamReset, match="this node closed"):
            await stream.send_bulk(bytes(8 * MIB))


@in_trio
async def test_a_ping_is_answered_and_a_close_is_announced():
    async with raw_peer() as peer:
        await peer.send(frame(PING, SYN, 0, 77))
        assert await peer.receive() == (PING, ACK, 0, 77, b"")
        await close_connection(peer.far_end)
        assert (await peer.receive()).kind == GO_AWAY


@in_trio
async def test_a_silent_peer_is_pinged_and_then_dropped(short_keepalive):
    async with raw_peer() as peer:
        assert (await peer.receive())[:2] == (PING, SYN)
        assert await peer.end_reason() == "the peer went silent"


@in_trio
async def test_an_idle_connection_stays(short_keepalive):
    async with stream_pair() as (near, far):
        await trio.sleep(2 * keepalive.SILENCE_SECONDS)
        near.send_urgent(b"x")
        assert await far.receive_exactly(1) == b"x"


@in_trio
async def test_a_link_too_slow_to_finish_a_message_stays_and_hears_from_the_node(short_keepalive):
    async with raw_peer() as peer:
        stream = lean_stream(await peer.open_held(1))
        body = peer.session.conn.encrypt(data_frame(1, b"slow"))
        for byte in len(body).to_bytes(2, "big") + body:
            await peer.tcp.send_all(bytes([byte]))
            await trio.sleep(keepalive.SILENCE_SECONDS / 16)
        assert await stream.receive_exactly(4) == b"slow"
        assert (await peer.receive()).kind == PING


@in_trio
async def test_the_window_widens_only_on_a_lean_stream_that_is_being_read():
    async def granted_after_reading(stream, stream_id, count):
        await peer.send(data_frame(stream_id, bytes(count)))
        while count:
            count -= len(await stream.read(count))
        await peer.send(frame(PING, SYN, 0, 0))
        granted = 0
        while (received := await peer.receive()).kind != PING:
            assert received.kind != DATA
            granted += received.length if received.kind == WINDOW_UPDATE else 0
        return granted

    async with raw_peer() as peer:
        plain = await peer.open_held(1)
        lean = lean_stream(await peer.open_held(3))
        assert 0 < await granted_after_reading(plain, 1, 200 * KIB) < 201 * KIB
        assert await granted_after_reading(lean, 3, 8 * KIB) == 0
        assert await granted_after_reading(lean, 3, 64 * KIB) > 1e9 / 8 * 0.1
