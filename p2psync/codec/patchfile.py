"""Patch files, the unsigned patches that `diff` writes and `apply` reads. Both stream, a batch at a time."""

import io
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import BinaryIO

import numpy as np
from blake3 import blake3

from p2psync.codec.batch_decoding import SegmentMismatchError, decode_batch
from p2psync.codec.batch_encoding import EncodedBatch, EncodeOptions, encode_batch
from p2psync.codec.change_batch import SEGMENT, ChangeBatch
from p2psync.codec.choice import CodecName
from p2psync.codec.dtypes import ByteArray
from p2psync.codec.frame_index import CODEC, NO_FRAME, FrameRows, ends_of, index_frames
from p2psync.codec.frames import HEADER, Frame, encode_table, read_frames, read_table
from p2psync.codec.loading import SegmentLoader
from p2psync.codec.manifest import DIGEST_BYTES, Manifest, split_digests
from p2psync.codec.packing import check_format
from p2psync.codec.pool import pipeline
from p2psync.codec.rows import SIZE, at_addresses, bytes_in, cut_into_batches
from p2psync.codec.table import Entry, Source, Table, describe_misfit
from p2psync.errors import FormatError, MismatchError

MAGIC = b"P2PSYNC-PATCH\n"
FORMAT = 1

_WRITE_BYTES = 1 << 20  # at a time; BLAKE3 is several times slower on short inputs

Progress = Callable[[int], object]  # told the bytes of weights that each step covered

_parse_table = lru_cache(maxsize=2)(Table.from_compressed)  # a run's patches all have one table


def encode_differences(
    old: Source, new: Source, take: Callable[[slice, EncodedBatch], object], threads: int, codec: CodecName = "small"
) -> None:
    """Compares and codes all of `new`, and gives each batch to `take` in order, with its segments' indices."""
    table = new.table
    old_loader = SegmentLoader(old, table)
    new_loader = SegmentLoader(new, table)
    indices = np.arange(len(table.segments))
    options = EncodeOptions(is_fast=codec == "fast")

    def encode(batch: slice) -> tuple[slice, EncodedBatch]:
        after = new_loader.load_as_changes(batch)
        before = old_loader.load(batch)
        return batch, encode_batch(indices[batch], before.rows, after.rows, options)

    pipeline(encode, cut_into_batches(table.rows[:, SIZE]), lambda result: take(*result), threads)


def write_patch(
    old: Source, new: Source, out: BinaryIO, threads: int, codec: CodecName = "small", progress: Progress | None = None
) -> None:
    writer = PatchWriter(old.table, new.table, out)

    def write_batch(batch: slice, encoded: EncodedBatch) -> None:
        writer.add(encoded.frames, encoded.digests)
        if progress:
            progress(int(new.table.rows[batch, SIZE].sum()))

    encode_differences(old, new, write_batch, threads, codec)
    writer.finish()


class PatchWriter:
    """Writes a patch file from frames that are coded already. The caller owns the open file."""

    def __init__(self, old_table: Table, table: Table, out: BinaryIO) -> None:
        self._table = table
        self._out = out
        self._hashes: list[bytes] = []
        self._frames: list[bytes] = []  # not yet written
        self._frame_bytes = 0
        self._checksum = blake3()
        has_same_table = old_table.digest == table.digest
        self._write(MAGIC + bytes([FORMAT]) + encode_table(table) + encode_table(None if has_same_table else old_table))

    def add(self, frames: list[bytes], digests: list[bytes]) -> None:
        """Takes the table's next segments, as in an `EncodedBatch`."""
        self._hashes.extend(digests)
        self._frames += frames
        self._frame_bytes += sum(map(len, frames))
        if self._frame_bytes >= _WRITE_BYTES:
            self._write_frames()

    def finish(self) -> None:
        self._write_frames()
        file_hashes = self._hashes[self._table.tensor_segments :]
        self._write(b"".join(file_hashes) + Manifest(self._table, self._hashes).root)
        self._out.write(self._checksum.digest())

    def _write_frames(self) -> None:
        self._write(b"".join(self._frames))
        self._frames = []
        self._frame_bytes = 0

    def _write(self, data: bytes) -> None:
        self._checksum.update(data)
        self._out.write(data)


class PatchReader:
    """Reads a patch file, and replays it against the old weights. The caller owns the open file.

    It checks the file's own checksum when it is made, so a later mismatch is the fault of the weights.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        start = file.read(len(MAGIC) + 1)
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise FormatError("this is not a p2psync patch")
        self._frames_end = self.size - 2 * DIGEST_BYTES
        if self._frames_end < len(start):
            raise FormatError("the patch is cut short")
        self.format = start[-1]
        check_format(self.format, FORMAT, "the patch")
        self.root = self._check_and_read_root()
        file.seek(len(start))
        table = read_table(file, self._frames_end, _parse_table)
        if table is None:
            raise FormatError("the patch is damaged: it has no tensor table")
        self.table = table
        self.old_table = read_table(file, self._frames_end, _parse_table) or table
        self._frames_start = file.tell()
        file_hash_bytes = DIGEST_BYTES * (len(table.segments) - table.tensor_segments)
        self._frames_end -= file_hash_bytes
        if self._frames_end - self._frames_start < self._count_new_segments() * HEADER.size:  # each needs a frame
            raise FormatError("the patch is cut short")
        file.seek(self._frames_end)
        self._file_hashes = split_digests(file.read(file_hash_bytes))

    def _count_new_segments(self) -> int:
        if self.old_table is self.table:
            return 0
        return sum(len(span) for entry, span in self.table.spans.items() if self.old_table.counterpart(entry) is None)

    def _check_and_read_root(self) -> bytes:
        self._file.seek(0)
        checksum = blake3()
        for at in range(0, self._frames_end, 1 << 20):
            checksum.update(self._file.read(min(1 << 20, self._frames_end - at)))
        root = self._file.read(DIGEST_BYTES)
        if checksum.update(root).digest() != self._file.read():
            raise FormatError("the patch is damaged or cut short: its checksum does not match")
        return root

    def frames(self) -> Iterator[Frame]:
        self._file.seek(self._frames_start)
        return read_frames(self._file, self._frames_end, len(self.table.segments))

    def table_made_from(self, old: Source) -> Table:
        """The table that the patch makes of `old`. Weights with no side files, like a live model, get none."""
        if self.old_table.files and not old.table.files:
            return Table(self.table.tensors.values(), self.table.ties)
        return self.table

    def replay(
        self,
        old: Source,
        threads: int,
        take: Callable[[ChangeBatch], object] | None = None,
        sink: Callable[[int, ByteArray], object] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Decodes and verifies the whole patch, and leaves `old` as it is.

        `take` gets the changes in order, a batch at a time. `sink` gets each new segment and its index, from any
        thread. The root is checked last, so nothing that they got has been verified until this returns.
        """
        if misfit := describe_misfit(self.old_table, old.table):
            raise MismatchError(f"the patch is for other weights: {misfit}")
        count = len(self.table_made_from(old).segments)
        frames, bounds = self._frame_of_each_segment()
        loader = SegmentLoader(old, self.table, self.table.indices_in(old.table, partial(self._old_entry, old.table)))
        hashes: list[bytes] = []

        def read(batch: slice) -> tuple[slice, bytes]:
            self._file.seek(bounds[batch.start])
            data = self._file.read(bounds[batch.stop] - bounds[batch.start])
            if len(data) != bounds[batch.stop] - bounds[batch.start]:
                raise FormatError("the patch is cut short")
            return batch, data

        def decode(item: tuple[slice, bytes]) -> tuple[slice, list[bytes], ChangeBatch | None]:
            batch, data = item
            before = loader.load(batch)
            decoded = decode_batch(data, bounds[batch.start], frames[batch], before.rows)
            if sink:
                for index, row in enumerate(at_addresses(before.rows, decoded.addresses), batch.start):
                    sink(index, bytes_in(row))
            return batch, decoded.digests, decoded.changes.copy() if take else None

        def collect(result: tuple[slice, list[bytes], ChangeBatch | None]) -> None:
            batch, digests, changes = result
            hashes.extend(digests)
            if take and changes is not None:
                take(changes)
            if progress:
                progress(int(self.table.rows[batch, SIZE].sum()))

        # A batch's frames are read at once, and a damaged one can be far longer than its segment.
        sizes = np.maximum(self.table.rows[:count, SIZE], np.diff(bounds)[:count])
        try:
            pipeline(decode, map(read, cut_into_batches(sizes)), collect, threads)
        except SegmentMismatchError as error:
            name = self.table.segments[error.segment].entry.name
            raise MismatchError(
                f"the patch is for other weights: {name!r} is not as it was when the patch was made."
                " Was the patch applied already, or an earlier one skipped?"
            ) from error
        skipped_file_hashes = self._file_hashes[count - self.table.tensor_segments :]
        if Manifest(self.table, hashes + skipped_file_hashes).root != self.root:
            raise MismatchError("the patch is for other weights: they differ in something that it leaves unchanged")

    def _old_entry(self, found: Table, entry: Entry) -> Entry | None:
        """Returns what the old weights store for an entry. They may know a tied tensor by another of its names."""
        if not entry.is_file and found.tensor(entry.name) is None:
            name = next(filter(found.tensor, self.old_table.names_of(entry.name)), entry.name)
            entry = Entry(name, entry.dtype, entry.shape)
        return found.counterpart(entry)

    def _frame_of_each_segment(self) -> tuple[FrameRows, list[int]]:
        """Returns a row for every segment, and the offsets in the file between which each one's frame lies."""
        count = len(self.table.segments)
        self._file.seek(self._frames_start)
        present = index_frames(self._file, self._frames_end, count)
        frames = np.zeros((count, 4), np.int64)
        frames[:, SEGMENT] = np.arange(count)
        frames[:, CODEC] = NO_FRAME
        frames[present[:, SEGMENT]] = present
        bounds = np.full(count + 1, self._frames_start)
        bounds[present[:, SEGMENT] + 1] = ends_of(present)
        return frames, np.maximum.accumulate(bounds).tolist()
