"""One patch's file: reading its chunks, its frames and its trailer. A partial node's file has holes."""

import io
import struct
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.frames import HEADER, Codec, Frame, read_frame, read_table
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.codec.table import Table
from p2psync.errors import FormatError
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import IndexedPart, Part, PartKind, Seal, hash_chunk, open_record, open_seal
from p2psync.store.indexed_parts import HASH_ROW, ChangedHashes, read_hashes
from p2psync.system.files import RawFile

ALL_CHUNKS = -1  # as a set of chunks, in which bit `i` stands for chunk `i`

_TAIL = struct.Struct("<Q8s")  # the length of the trailer before it, and a mark
_MARK = b"P2PSYNC1"


class _Trailer(Packed, frozen=True):
    """What follows the body of a logged patch: its signed records."""

    seal: bytes
    parts: list[bytes]


class _IndexedTrailer(_Trailer, frozen=True):
    """The trailer of an indexed patch."""

    chunks: bytes  # a bitmap of those that the file has


class PatchFile:
    """A patch's file, with the signed parts of it that are known, and the chunks that it has."""

    def __init__(self, file: RawFile, parts: list[Part], have: int = ALL_CHUNKS) -> None:
        self.file = file
        self.parts = parts
        self.have = have

    @property
    def has_holes(self) -> bool:
        return bool(self.parts) and bool(~self.have & (1 << self.parts[-1].chunks.stop) - 1)

    @property
    def size(self) -> int:
        """The bytes of the chunks that it has."""
        return sum(length for part in self.parts for _, length in self.runs_in(part))

    def runs_in(self, part: Part) -> Iterator[tuple[int, int]]:
        """Yield the offset and the length of each run of a part's chunks that the file has."""
        if not isinstance(part, IndexedPart):
            yield part.offset, part.length
            return
        own = self.have >> part.first_chunk & (1 << len(part.chunks)) - 1
        for is_here, run in groupby(part.chunks, lambda chunk: own >> chunk - part.first_chunk & 1):
            if is_here:
                extents = list(map(part.extent_of, run))
                yield extents[0][0], sum(length for _, length in extents)

    def read_chunk(self, index: int) -> bytes | None:
        """Return a chunk, or None if it does not match its signed hash: serving that would earn a ban."""
        part = part_holding(self.parts, index)
        if part is None:
            return None
        data = self.file.read(*part.extent_of(index))
        return data if hash_chunk(data) == part.digest_of(index) else None

    def read_table(self) -> Table | None:
        """Return the table of an indexed patch, or None if it is that of the version before."""
        if not self.parts or self.parts[0].index:
            raise FormatError("a patch lacks its first part")
        length = self.parts[0].length
        return read_table(io.BytesIO(self.file.read(0, length)), length)

    def read_hash_list(self, segments: int) -> tuple[ChangedHashes, Array]:
        """Return the hash list, which is empty in format 1, and for each row an offset that `frame_in` takes."""
        parts = [part for part in self.parts if isinstance(part, IndexedPart) and part.kind is PartKind.HASHES]
        listed = read_hashes(b"".join(self.file.read(part.offset, part.length) for part in parts), segments)
        starts = [np.arange(part.offset, part.offset + part.length, HASH_ROW.itemsize) for part in parts]
        offsets = np.concatenate([np.empty(0, np.int64), *starts])
        if len(offsets) != len(listed.segments):
            raise FormatError("a patch's list of hashes is cut short")
        return listed, -offsets

    def is_as_signed(self) -> bool:
        """Whether every chunk that it should have matches its signed hash."""
        chunks = (index for part in self.parts for index in part.chunks if self.have >> index & 1)
        return all(self.read_chunk(index) is not None for index in chunks)

    def trailer(self, seal: Seal) -> bytes:
        """Return what follows the body in the log."""
        parts = [part.raw for part in self.parts]
        trailer = _Trailer(seal.raw, parts)
        if seal.is_indexed:
            trailer = _IndexedTrailer(seal.raw, parts, self.have.to_bytes((self.have.bit_length() + 7) // 8, "little"))
        packed = pack(trailer)
        return packed + _TAIL.pack(len(packed), _MARK)


def read_logged(file: RawFile, root_key: bytes, needs_parts: bool = True) -> tuple[Seal, PatchFile]:
    """Read and check a logged patch's trailer. An indexed patch always comes with its parts."""
    end = file.size - _TAIL.size
    length = 0
    mark = b""
    if end >= 0:
        length, mark = _TAIL.unpack(file.read(end, _TAIL.size))
    if mark != _MARK or length > end:
        raise FormatError("it does not end as a logged patch does")
    data = file.read(end - length, length)
    trailer = unpack(data, _Trailer, "its trailer")
    seal = open_seal(trailer.seal, root_key)
    records = [open_record(raw, root_key) for raw in trailer.parts] if needs_parts or seal.is_indexed else []
    parts = [record for record in records if isinstance(record, Part)]
    if not seal.is_indexed:
        return seal, PatchFile(file, parts)
    return seal, PatchFile(file, parts, int.from_bytes(unpack(data, _IndexedTrailer, "its trailer").chunks, "little"))


def frame_in(file: RawFile, offset: int) -> Frame:
    """Read the frame that starts at `offset`, taking its length from its header.

    An offset below 0 is that of a row in the hash list. It gives a stand-in for a frame that was never fetched, which
    has the right hash and leads nowhere.
    """
    if offset < 0:
        row = file.read(-offset, HASH_ROW.itemsize)
        return Frame(int.from_bytes(row[:4], "little"), Codec.SPARSE, row[4:], b"")
    header = file.read(offset, HEADER.size)
    length = HEADER.unpack(header)[2] if len(header) == HEADER.size else 0
    data = header + file.read(offset + HEADER.size, min(length, MAX_PAYLOAD_BYTES))
    return read_frame(io.BytesIO(data), len(data))
