"""Coding many segments in one call gives what coding each alone does, and trusts none of its inputs."""

import io
import threading
from queue import Empty

import numpy as np
import pytest

from p2psync.codec import dense, sparse
from p2psync.codec.batch_decoding import SegmentMismatchError, decode_batch
from p2psync.codec.batch_encoding import EncodeOptions, encode_batch
from p2psync.codec.change_batch import OFFSET, SEGMENT, ChangeBatch
from p2psync.codec.changes import Change, find_change
from p2psync.codec.checksum import checksum
from p2psync.codec.frame_index import index_frames
from p2psync.codec.frames import HEADER, Codec, Frame, open_dense_frame, read_frames
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.manifest import hash_segment
from p2psync.codec.patchfile import PatchReader, PatchWriter
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import BATCH_BYTES, address_of, at_addresses, copies_of, cut_into_batches
from p2psync.codec.table import NO_SEGMENT, Entry, Table
from p2psync.errors import FormatError
from tests.fuzz.targets import Arrays

# Lanes of each width take turns, in segments that are tiny, odd, full and partial.
TABLE = Table(
    Entry(f"{number:02}", dtype, (length,))
    for number, (length, dtype) in enumerate(
        (length, dtype) for length in (0, 1, 4099, 700_001) for dtype in ("BF16", "U8", "F32", "F8_E4M3")
    )
)
INDICES = np.arange(len(TABLE.segments))


def rows_of(contents):
    return at_addresses(TABLE.rows, np.array([address_of(content) for content in contents]))


def step(share):
    random = np.random.default_rng(0)
    old = [random.integers(0, 256, segment.size, np.uint8) for segment in TABLE.segments]
    new = [content + (random.random(len(content)) < share).astype(np.uint8) for content in old]
    return old, new


def frames_in(body):
    return index_frames(io.BytesIO(body), len(body), len(INDICES))


@pytest.mark.parametrize("share", [0.01, 0.3, 1.0])
@pytest.mark.parametrize("is_fast", [False, True])
def test_a_batch_makes_and_opens_the_frames_of_its_segments(share, is_fast):
    old, new = step(share)
    options = EncodeOptions(is_fast, takes_checksums=True)
    encoded = encode_batch(INDICES, rows_of(old), copies_of(rows_of(new)), options)
    changes = {}
    for index, segment in enumerate(TABLE.segments):
        changes[index] = find_change(old[index], new[index], segment.layout)
        assert encoded.lanes_changed[index] == len(changes[index].values)
        assert encoded.old_checksums[index] == checksum(old[index], segment.start)
        assert encoded.new_checksums[index] == checksum(new[index], segment.start)
        if not len(changes[index].values):
            assert encoded.frames[index] == b""
            continue
        (frame,) = read_frames(io.BytesIO(encoded.frames[index]), len(encoded.frames[index]), index + 1, index - 1)
        rivals = (
            sparse.encode(old[index], *changes[index], segment.layout, is_fast),
            dense.encode(new[index], segment.layout),
        )
        assert frame.payload == min(reversed(rivals), key=len)
        if frame.codec is Codec.DENSE:
            assert np.array_equal(open_dense_frame(frame, segment), new[index])
        else:
            assert np.array_equal(sparse.decode(old[index], frame.payload, segment.layout)[1], new[index])
        assert frame.digest == hash_segment(new[index])
    given = ChangeBatch.of(changes)
    assert encode_batch(INDICES, rows_of(old), given.rows(), options).frames == encoded.frames

    body = b"".join(encoded.frames)
    frames = frames_in(body)
    changed = frames[:, SEGMENT]
    decoded = decode_batch(body, 0, frames, rows_of(old)[changed], takes_checksums=True)
    assert decoded.digests == [encoded.digests[index] for index in changed]
    assert np.array_equal(decoded.checksums, encoded.new_checksums[changed])
    for index, change in decoded.changes.items():
        assert change.nbytes <= len(old[index])
        change.write_to(old[index])
    assert all(map(np.array_equal, old, new))


@pytest.mark.parametrize(
    "change",
    [
        Change(np.array([4099], np.uint32), np.ones(1, np.uint16)),
        Change(np.array([7, 3], np.uint32), np.ones(2, np.uint16)),
        Change(np.array([3, 3], np.uint32), np.ones(2, np.uint16)),
        Change(np.array([3], np.uint32), np.ones(1, np.uint32)),
        Change(None, np.ones(10, np.uint8)),
    ],
    ids=["outside", "descending", "repeated", "of another width", "too short"],
)
def test_a_change_that_does_not_fit_is_refused(change):
    old, _ = step(0)
    span = np.array(TABLE.spans[Entry("08", "BF16", (4099,))])
    changes = ChangeBatch.of({0: change})
    with pytest.raises(FormatError, match="outside its segment"):
        encode_batch(span, rows_of(old)[span], changes.rows(), EncodeOptions())


def test_a_wrong_old_segment_is_named():
    old, new = step(0.01)
    body = b"".join(encode_batch(INDICES, rows_of(old), copies_of(rows_of(new)), EncodeOptions()).frames)
    frames = frames_in(body)
    wrong = int(frames[-2, SEGMENT])
    old[wrong][-1] ^= 1
    with pytest.raises(SegmentMismatchError) as caught:
        decode_batch(body, 0, frames, rows_of(old)[frames[:, SEGMENT]])
    assert caught.value.segment == wrong


def test_the_index_finds_frames_across_its_blocks_and_refuses_what_the_reader_does():
    lengths = np.random.default_rng(0).choice([0, 5, 40, 300_000], 20_000, p=[0.3, 0.3, 0.399, 0.001])
    encoded = [Frame(index, Codec.SPARSE, bytes(32), bytes(length)).encode() for index, length in enumerate(lengths)]
    body = b"".join(encoded)
    found = index_frames(io.BytesIO(body), len(body), len(lengths))
    assert np.array_equal(np.diff(found[:, OFFSET], append=len(body)), lengths + HEADER.size)
    for bad, cause in [(body[:-1], "cut short"), (body + encoded[0], "out of order"), (body + b"\0", "cut short")]:
        with pytest.raises(FormatError, match=cause):
            index_frames(io.BytesIO(bad), len(bad), len(lengths))


def test_batches_cover_every_segment_and_are_bounded():
    sizes = np.array([1] * 10_000 + [SEGMENT_BYTES] * 20 + [70_000] * 300)
    batches = cut_into_batches(sizes)
    assert [index for batch in batches for index in range(len(sizes))[batch]] == list(range(len(sizes)))
    assert max(sizes[batch].sum() for batch in batches) < BATCH_BYTES + SEGMENT_BYTES
    assert max(len(sizes[batch]) for batch in batches) <= 2048
    assert len(batches) < 20


def test_long_frames_for_tiny_segments_are_not_all_read_at_once(tmp_path):
    old = Arrays({Entry(f"{number:02}", "U8", (1,)): np.zeros(1, np.uint8) for number in range(64)})
    with open(tmp_path / "patch", "w+b") as file:
        writer = PatchWriter(old.table, old.table, file)
        for index in range(64):
            writer.add([Frame(index, Codec.DENSE, bytes(32), bytes(SEGMENT_BYTES)).encode()], [bytes(32)])
        writer.finish()
        reader = PatchReader(file)
        lengths = []
        file.read = lambda length, read=file.read: lengths.append(length) or read(length)
        with pytest.raises(FormatError, match="damaged"):
            reader.replay(old, threads=1)
    assert max(lengths) < BATCH_BYTES + 2 * SEGMENT_BYTES


def test_a_tables_arrays_say_what_its_segments_do():
    assert TABLE.rows.tolist() == [[each.offset, each.size, each.start, *each.layout] for each in TABLE.segments]
    assert [TABLE.entries[number] for number in TABLE.entry_numbers] == [each.entry for each in TABLE.segments]
    other = Table([Entry("a", "U8", (9,)), Entry("12", "BF16", (5,)), *TABLE.entries[13:15]])
    expected = [NO_SEGMENT if index is None else index for index in map(other.index_of, TABLE.segments)]
    assert TABLE.indices_in(other).tolist() == expected and max(expected) > 0


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_pipeline_keeps_the_order_and_stays_only_a_little_ahead(threads):
    drawn = []
    taken = []

    def take(result):
        assert threading.current_thread() is caller
        assert len(drawn) - len(taken) <= 2 * threads + 1
        taken.append(result)

    caller = threading.current_thread()
    pipeline(lambda number: -number, (drawn.append(number) or number for number in range(500)), take, threads)
    assert taken == [-number for number in range(500)]
    with pytest.raises(ZeroDivisionError):
        pipeline(lambda number: 1 / (number - 77), range(500), taken.append, threads)


@pytest.mark.timeout(30)
def test_a_pipeline_does_not_take_an_error_of_the_work_for_its_own_empty_queue():
    def work(_):
        raise Empty

    with pytest.raises(Empty):
        pipeline(work, [0], print, threads=2)
