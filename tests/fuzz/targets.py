"""What the fuzzer calls. Each target may raise p2psync.Error, and nothing else."""

import io
from contextlib import suppress
from functools import cache

import numpy as np
import zstandard
from blake3 import blake3

from p2psync.codec import dense, sparse
from p2psync.codec.changes import find_change
from p2psync.codec.dtypes import layout_of
from p2psync.codec.frames import count_changes
from p2psync.codec.patchfile import MAGIC, PatchReader, write_patch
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
    """A byte that picks the old segment, one that picks the codec, and a payload. No hash stands in the way."""
    if len(data) < 2:
        return
    old, layout = old_segment(data[0])
    with suppress(Error):
        if data[1] % 2:
            change, new = sparse.decode(old, data[2:], layout)
            assert len(np.unique(change.positions)) == len(change.positions)
            assert change.positions.max(initial=0) < len(old) // layout.width
            assert np.array_equal(new.copy(), change.applied_to(old))
        else:
            assert len(dense.decode(data[2:], len(old))) == len(old)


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
