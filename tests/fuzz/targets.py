"""What the fuzzer calls. Each target may raise p2psync.Error, and nothing else."""

import io
import re
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import zstandard
from blake3 import blake3

from p2psync.codec import dense, sparse
from p2psync.codec.batch_decoding import decode_batch
from p2psync.codec.bulk import write_rows
from p2psync.codec.changes import find_change
from p2psync.codec.dtypes import layout_of
from p2psync.codec.frame_index import index_frames
from p2psync.codec.frames import Codec, Frame, count_changes
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import hash_segment
from p2psync.codec.patchfile import MAGIC, PatchReader, write_patch
from p2psync.codec.rows import address_of
from p2psync.codec.table import Entry, Table
from p2psync.errors import Error

# Lengths on either side of a word and of a tile.
SEGMENTS = [
    (dtype, lanes) for dtype in ("BF16", "F32", "F8_E4M3", "U8", "F16") for lanes in (1, 63, 64, 1000, 16384, 16500)
]


@cache
def old_segment(number):
    dtype, lanes = SEGMENTS[number % len(SEGMENTS)]
    layout = layout_of(dtype)
    floats = np.random.default_rng(number % len(SEGMENTS)).normal(0, 0.1, lanes).astype(np.float32)
    return floats.view(np.uint8).reshape(-1, 4)[:, 4 - layout.width :].flatten(), layout


def changed(old, share, seed=0):
    random = np.random.default_rng(seed)
    return old + (random.random(len(old)) < share) * random.choice(np.array([1, 1, 1, 2, 128], np.uint8), len(old))


def frame(data):
    """A byte that picks the old segment, one that picks the codec, and a payload. No hash stands in the way.

    A frame that is read from the disk is decoded alone, and one that arrives in a batch. Both must agree.
    """
    if len(data) < 2:
        return
    old, layout = old_segment(data[0])
    codec = Codec(data[1] % 2)
    payload = data[2:][:MAX_PAYLOAD_BYTES]
    try:
        new = _decoded_alone(old, layout, codec, payload)
    except Error as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            _decoded_in_a_batch(old, layout, Frame(0, codec, bytes(32), payload))
    else:
        assert np.array_equal(new, _decoded_in_a_batch(old, layout, Frame(0, codec, hash_segment(new), payload)))


def _decoded_alone(old, layout, codec, payload):
    if codec is Codec.DENSE:
        new = dense.decode(payload, len(old))
        assert len(new) == len(old)
        return new
    change, scratch = sparse.decode(old, payload, layout)
    new = scratch.copy()
    assert len(np.unique(change.positions)) == len(change.positions)
    assert change.positions.max(initial=0) < len(old) // layout.width
    assert np.array_equal(new, change.applied_to(old))
    return new


def _decoded_in_a_batch(old, layout, frame):
    """Decodes and commits the frame as a node does."""
    body = frame.encode()
    content = old.copy()
    rows = np.array([(address_of(content), len(content), 0, *layout)], np.int64)
    decoded = decode_batch(body, 0, index_frames(io.BytesIO(body), len(body), 1), rows, takes_checksums=True)
    assert np.array_equal(content, old)
    assert np.array_equal(write_rows(rows, [decoded.changes.rows()], 1, with_checksums=True), decoded.checksums)
    return content


def frame_seeds():
    for number in range(len(SEGMENTS)):
        old, layout = old_segment(number)
        yield bytes([number, 0]) + dense.encode(old & 0x81, layout)
        for share, is_fast in [(0.002, False), (0.05, False), (0.05, True), (0.9, False)]:
            change = find_change(old, changed(old, min(share, 900 / len(old))), layout)
            yield bytes([number, 1]) + sparse.encode(old, *change, layout, is_fast)


class Arrays:
    def __init__(self, contents, ties=None):
        self.table = Table(contents, ties)
        self._contents = contents

    def read(self, index):
        return self._contents[self.table.segments[index].entry]


OLD = {
    Entry("w", "BF16", (10, 100)): old_segment(3)[0],
    Entry("v", "F32", (63,)): old_segment(7)[0],
    Entry("config.json", "FILE", (64,)): old_segment(20)[0],
}


def patch(data):
    """A patch file without its magic and checksum, which are added so that the parsers behind them are reached."""
    body = MAGIC + data
    with suppress(Error):
        reader = PatchReader(io.BytesIO(body + blake3(body).digest()))
        for each in reader.frames():
            count_changes(each, reader.table.segments[each.segment])
        reader.replay(Arrays(OLD, {"tied": "w"}), threads=1)


def patch_seeds():
    for share in (0, 0.01, 0.5):
        for added in ({}, {Entry("new", "U8", (64,)): old_segment(20)[0]}):
            new = {entry: changed(content, share) for entry, content in OLD.items()} | added
            write_patch(Arrays(OLD, {"tied": "w"}), Arrays(new, {"tied": "w"}), file := io.BytesIO(), 1)
            yield file.getvalue()[len(MAGIC) : -32]


def table(data):
    """The table's msgpack, which in a patch hides behind zstandard."""
    with suppress(Error):
        parsed = Table.from_compressed(zstandard.compress(data))
        assert parsed.digest == Table.from_compressed(parsed.compressed).digest
        last_segments = [parsed.segments[span[-1]] for span in parsed.spans.values() if span]
        assert sum(segment.start + segment.size for segment in last_segments) == parsed.size


def table_seeds():
    yield Arrays(OLD, {"tied": "w"}).table.encoded


TARGETS = {"frame": (frame, frame_seeds), "patch": (patch, patch_seeds), "table": (table, table_seeds)}
