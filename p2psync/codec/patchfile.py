"""Patch files, the unsigned patches that `diff` writes and `apply` reads. Both stream, a window at a time."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from blake3 import blake3

from p2psync.codec import sparse
from p2psync.codec.changes import Change
from p2psync.codec.choice import CodecName
from p2psync.codec.dtypes import ByteArray
from p2psync.codec.frames import HEADER, Frame, encode_table, make_frame, open_frame, read_frames, read_table
from p2psync.codec.manifest import DIGEST_BYTES, Manifest, hash_segment, split_digests
from p2psync.codec.packing import check_format
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Entry, Segment, Source, Table, describe_misfit, read_counterpart
from p2psync.errors import FormatError, MismatchError

MAGIC = b"P2PSYNC-PATCH\n"
FORMAT = 1

Progress = Callable[[int], object]  # told the bytes of weights that each step covered


def compare_segment(old: Source, new: Source, index: int, is_fast: bool) -> tuple[bytes, bytes, int]:
    """Returns the new segment's hash, its encoded frame, and how many lanes differ. With none, the frame is empty."""
    segment = new.table.segments[index]
    after = new.read(index)
    before = read_counterpart(old, segment)
    payload = None
    changed = segment.size // segment.layout.width
    if before is not None:
        payload, changed = sparse.encode_difference(before, after, segment.layout, is_fast)
        if not changed:
            return hash_segment(after), b"", 0
    frame = make_frame(index, segment, after, payload)
    return frame.digest, frame.encode(), changed


def write_patch(
    old: Source, new: Source, out: BinaryIO, threads: int, codec: CodecName = "small", progress: Progress | None = None
) -> None:
    table = new.table
    hashes = []
    checksum = blake3()

    def write(data: bytes) -> None:
        checksum.update(data)
        out.write(data)

    compare = partial(compare_segment, old, new, is_fast=codec == "fast")
    has_same_table = old.table.digest == table.digest
    write(MAGIC + bytes([FORMAT]) + encode_table(table) + encode_table(None if has_same_table else old.table))
    for index, (digest, frame, _) in enumerate(ordered_map(compare, range(len(table.segments)), threads)):
        hashes.append(digest)
        write(frame)
        if progress:
            progress(table.segments[index].size)
    write(b"".join(hashes[table.tensor_segments :]) + Manifest(table, hashes).root)
    out.write(checksum.digest())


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
        table = read_table(file, self._frames_end)
        if table is None:
            raise FormatError("the patch is damaged: it has no tensor table")
        self.table = table
        self.old_table = read_table(file, self._frames_end) or table
        self._frames_start = file.tell()
        file_hash_bytes = DIGEST_BYTES * (len(table.segments) - table.tensor_segments)
        self._frames_end -= file_hash_bytes
        unbased = sum(len(span) for entry, span in table.spans.items() if self.old_table.counterpart(entry) is None)
        if self._frames_end - self._frames_start < unbased * HEADER.size:  # each of those needs a frame
            raise FormatError("the patch is cut short")
        file.seek(self._frames_end)
        self._file_hashes = split_digests(file.read(file_hash_bytes))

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
        self, old: Source, threads: int, sink: Callable[[int, ByteArray], object] | None = None
    ) -> Iterator[tuple[int, Change | None]]:
        """Yields each segment's index and its change, or None if it has none, and leaves `old` as it is.

        The root is checked last, so only a replay that ends has been verified. `sink` gets each new segment, from any
        thread.
        """
        if misfit := describe_misfit(self.old_table, old.table):
            raise MismatchError(f"the patch is for other weights: {misfit}")

        def step(item: tuple[int, Frame | None]) -> tuple[Change | None, bytes]:
            index, frame = item
            segment = self.table.segments[index]
            change = None
            content = self._old_segment(old, segment)
            try:
                if frame is not None:
                    change, content = open_frame(frame, segment, content)
                if content is None:
                    raise MismatchError("there is no such segment")
            except MismatchError as error:
                raise MismatchError(
                    f"the patch is for other weights: {segment.entry.name!r} is not as it was when the patch was made."
                    " Was the patch applied already, or an earlier one skipped?"
                ) from error
            if sink:
                sink(index, content)
            digest = hash_segment(content) if frame is None else frame.digest
            return change, digest

        hashes = []
        count = len(self.table_made_from(old).segments)
        for index, (change, digest) in enumerate(ordered_map(step, self._frame_of_each_segment(count), threads)):
            hashes.append(digest)
            yield index, change
        skipped_file_hashes = self._file_hashes[count - self.table.tensor_segments :]
        if Manifest(self.table, hashes + skipped_file_hashes).root != self.root:
            raise MismatchError("the patch is for other weights: they differ in something that it leaves unchanged")

    def _old_segment(self, old: Source, segment: Segment) -> ByteArray | None:
        """Reads a segment's old bytes. `old` may know a tied tensor by another of its names."""
        entry = segment.entry
        if not entry.is_file and old.table.tensor(entry.name) is None:
            name = next(filter(old.table.tensor, self.old_table.names_of(entry.name)), entry.name)
            segment = segment._replace(entry=Entry(name, entry.dtype, entry.shape))
        return read_counterpart(old, segment)

    def _frame_of_each_segment(self, count: int) -> Iterator[tuple[int, Frame | None]]:
        frames = self.frames()
        upcoming = next(frames, None)
        for index in range(count):
            if upcoming is not None and upcoming.segment == index:
                yield index, upcoming
                upcoming = next(frames, None)
            else:
                yield index, None
