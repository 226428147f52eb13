"""Cutting an indexed patch into parts: its table, its frames, and the list of its segments' new hashes."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.frames import HEADER
from p2psync.codec.manifest import split_digests
from p2psync.codec.table import Entry, Table
from p2psync.errors import FormatError
from p2psync.protocol.parts import CHUNKS_PER_PART, PartPlan, UnsignedPart, chunk_size_for
from p2psync.protocol.records import CHUNK_ROW, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, PartKind, hash_chunk

HASH_ROW = np.dtype([("segment", "<u4"), ("digest", "V32")])

_MAX_FRAMES_PER_PART = 8192  # so that their hashes fit in one message
_UP_TO_LAST_NUMBER = re.compile(r".*\.[0-9]+\.")


class ChangedHashes(NamedTuple):
    """The segments that a patch changes, as int64, and the new hash of each."""

    segments: Array
    digests: list[bytes]


class FrameChunker:
    """Collects frames, in ascending order, into chunks and parts. An encoder calls `add` for each, and then `flush`.

    A partial node fetches every chunk that has a frame of its share. Shares follow layers, experts and modules, so a
    chunk ends where one of those does, unless it is too small to be worth a message.
    """

    def __init__(self, table: Table, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes  # it may change as the patch's size becomes clearer
        self._table = table
        self._chunks: list[bytearray] = []
        self._spans: list[tuple[int, int]] = []
        self._hashes = bytearray()
        self._entry: Entry | None = None  # of the last frame
        self._block_bytes = 0  # of the frames so far of its layer or expert
        self._module_bytes = 0

    def add(self, frame: bytes) -> UnsignedPart | None:
        """Take a frame. Returns the frames before it as a part, if there are enough."""
        segment, _, _, digest = HEADER.unpack_from(frame)
        is_boundary = self._enter(self._table.entries[self._table.entry_numbers[segment]])
        is_new_chunk = is_boundary or not self._chunks or len(self._chunks[-1]) + len(frame) > self.chunk_bytes
        is_full = len(self._hashes) >= _MAX_FRAMES_PER_PART * HASH_ROW.itemsize
        part = self.flush() if is_full or (is_new_chunk and len(self._chunks) >= CHUNKS_PER_PART) else None
        if is_new_chunk or part is not None:
            self._chunks.append(bytearray())
            self._spans.append((segment, segment))
        self._chunks[-1] += frame
        self._spans[-1] = self._spans[-1][0], segment
        self._hashes += segment.to_bytes(4, "little") + digest
        self._block_bytes += len(frame)
        self._module_bytes += len(frame)
        return part

    def flush(self) -> UnsignedPart | None:
        """Return the frames that are left as a part, if there are any."""
        if not self._chunks:
            return None
        part = _part_of(PartKind.FRAMES, self._chunks, self._spans)._replace(hashes=bytes(self._hashes))
        self._chunks = []
        self._spans = []
        self._hashes = bytearray()
        return part

    def _enter(self, entry: Entry) -> bool:
        """Move on to the next frame's entry, and return whether a chunk should end before it."""
        last = self._entry
        self._entry = entry
        if last is None or last is entry or _module_of(last) == _module_of(entry):
            return False
        is_boundary = 2 * self._module_bytes >= self.chunk_bytes or entry.is_file
        self._module_bytes = 0
        if _block_of(last) != _block_of(entry):
            is_boundary |= self._block_bytes >= MIN_CHUNK_BYTES
            self._block_bytes = 0
        return is_boundary


def table_part(block: bytes) -> UnsignedPart:
    return _part_of(PartKind.TABLE, _cut(block, MAX_CHUNK_BYTES))


def hash_parts(rows: bytes) -> Iterator[UnsignedPart]:
    """Yields the parts of a hash list."""
    chunks = _cut(rows, chunk_size_for(len(rows)) // HASH_ROW.itemsize * HASH_ROW.itemsize)
    for at in range(0, len(chunks), CHUNKS_PER_PART):
        yield _part_of(PartKind.HASHES, chunks[at : at + CHUNKS_PER_PART])


def read_hashes(rows: bytes, segments: int) -> ChangedHashes:
    """Reads a hash list for a table of so many segments. Raises `FormatError`."""
    if len(rows) % HASH_ROW.itemsize:
        raise FormatError("a patch's list of hashes is cut short")
    listed = np.frombuffer(rows, HASH_ROW)
    indices = listed["segment"].astype(np.int64)
    if np.any(indices >= segments) or np.any(np.bincount(indices) > 1):
        raise FormatError("a patch's list of hashes names a segment twice, or one that is not in the table")
    return ChangedHashes(indices, split_digests(listed["digest"].tobytes()))


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]


def _part_of(
    kind: PartKind, chunks: Sequence[bytes | bytearray], spans: Sequence[tuple[int, int]] = ()
) -> UnsignedPart:
    lengths = list(map(len, chunks))
    ends = accumulate(lengths)
    rows = b"".join(CHUNK_ROW.pack(end, *span) for end, span in zip(ends, spans or [(0, 0)] * len(chunks), strict=True))
    digests = b"".join(hash_chunk(memoryview(chunk)) for chunk in chunks)
    return UnsignedPart(PartPlan(kind, sum(lengths), max(lengths), digests, rows), b"".join(chunks))


def _module_of(entry: Entry) -> str:
    return "/" if entry.is_file else entry.name.rpartition(".")[0] or entry.name


def _block_of(entry: Entry) -> str:
    """The layer or the expert that a tensor is in, or else its module."""
    numbered = _UP_TO_LAST_NUMBER.match(entry.name)
    return numbered[0] if numbered else _module_of(entry)
