"""What one reading of a whole checkpoint tells. The record keeps it, to compare later saves with."""

import os
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from p2psync.checkpoint.dcp_metadata import dcp_weights
from p2psync.checkpoint.file_access import reading
from p2psync.checkpoint.trainer_layouts import is_dcp, model_folder
from p2psync.checkpoint.weight_files import weight_files
from p2psync.cli.watch.missing_weights import what_the_config_misses
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.packing import Packed
from p2psync.codec.table import Table, read_side_files
from p2psync.errors import CheckpointError
from p2psync.system.files import RawFile
from p2psync.system.holes import are_zeros_unwritten

_PAGE_BYTES = 4096
_BLOCK_BYTES = 4 << 20  # a multiple of the largest unit in which Linux caches a file
_SAMPLES = 16


class ContentId(Packed, frozen=True):
    """What tells weights that were saved from old ones that were touched, renamed or copied."""

    digest: bytes
    inodes: list[int]


class FileSketch(Packed, frozen=True):
    """Enough of one file of weights to tell, once it has changed, which part of it did."""

    name: bytes
    size: int
    inode: int
    zero_pages: int
    unwritten_pages: int  # of those, the ones that may be holes
    samples: list[int]  # checksums of evenly spaced pages, up to the last. 0 for one of zeros

    @property
    def file_name(self) -> str:
        return os.fsdecode(self.name)

    def fills(self, before: "FileSketch") -> bool:
        """Whether this is that file with some of its zeros written, and not another save."""
        changed = [old for old, new in zip(before.samples, self.samples, strict=True) if old != new]
        had_more_zeros = self.zero_pages < before.zero_pages or changed.count(0) > 1  # a small file has no whole page
        # The writer may have stopped inside one sample.
        return self.size == before.size and had_more_zeros and len(changed) - changed.count(0) <= 1

    def ends_like(self, other: "FileSketch") -> bool:
        """Compares two samples, since the last alone is often a norm's weight, which seldom changes."""
        return self.size == other.size and self.samples[-2:] == other.samples[-2:]


class TensorCounts(Packed, frozen=True):
    """How many tensors a version has. Either number alone can fall by chance, with how ties are saved or found."""

    names: int
    stored: int

    @classmethod
    def of(cls, table: Table) -> "TensorCounts":
        return cls(len(table.names()), len(table.tensors))

    def is_fewer_than(self, other: "TensorCounts") -> bool:
        return self.names < other.names and self.stored < other.stored


class CheckpointSurvey(Packed, frozen=True):
    """What the record keeps of a checkpoint's files and tensors."""

    files: list[FileSketch]
    counts: TensorCounts
    side_files: dict[str, int]  # checksums, by name

    def file(self, name: bytes) -> FileSketch | None:
        return next((sketch for sketch in self.files if sketch.name == name), None)


class OpenedCheckpoint(NamedTuple):
    """What was learnt from a checkpoint that opens."""

    content: ContentId
    survey: CheckpointSurvey
    missing: str | None  # what its config needs, and it lacks


def open_and_survey(path: Path) -> OpenedCheckpoint:
    with warnings.catch_warnings(action="ignore"):  # publishing gives them
        checkpoint = open_checkpoint(path)
        if not checkpoint.table.tensors:
            raise CheckpointError("it has no tensors")
        side_files = read_side_files(checkpoint)
        missing = what_the_config_misses(checkpoint.table, side_files)
    content, sketches = read_weights(path)
    checksums = {name: zlib.crc32(text) for name, text in side_files.items()}
    return OpenedCheckpoint(content, CheckpointSurvey(sketches, TensorCounts.of(checkpoint.table), checksums), missing)


def read_weights(path: Path) -> tuple[ContentId, list[FileSketch]]:
    digest = blake3()
    sketches = []
    blocks = _blocks_with_weights(model_folder(path))
    for file in weight_files(path):
        with reading(file):
            sketches.append(_sketch(file, digest, blocks.get(file.name)))
    return ContentId(digest.digest(), [sketch.inode for sketch in sketches]), sketches


def _blocks_with_weights(folder: Path) -> dict[str, set[int]]:
    """For files that also hold an optimizer's state, which is several times larger, returns the blocks to read."""
    blocks: dict[str, set[int]] = {}
    if is_dcp(folder):
        for chunk in (chunk for tensor in dcp_weights(folder).values() for chunk in tensor.chunks):
            starts = range(chunk.offset - chunk.offset % _BLOCK_BYTES, chunk.offset + chunk.length, _BLOCK_BYTES)
            blocks.setdefault(chunk.file, set()).update(starts)
    return blocks


def _sketch(path: Path, digest: blake3, blocks: set[int] | None) -> FileSketch:
    """Reads the blocks that start at these offsets, or else the whole file, and adds their bytes to `digest`."""
    file = RawFile.open(path, os.O_RDONLY | os.O_NONBLOCK)
    found = os.fstat(file.descriptor)
    samples = _samples(file, found.st_size)
    zero_pages = 0
    unwritten_pages = 0
    for start in range(0, found.st_size, _BLOCK_BYTES) if blocks is None else sorted(blocks):
        block = file.read(start, _BLOCK_BYTES)
        digest.update(block)
        zeros = _count_zero_pages(block)
        zero_pages += zeros
        if zeros and are_zeros_unwritten(file, start, _BLOCK_BYTES):
            unwritten_pages += zeros
    return FileSketch(os.fsencode(path.name), found.st_size, found.st_ino % 2**63, zero_pages, unwritten_pages, samples)


def _count_zero_pages(block: bytes) -> int:
    words = _PAGE_BYTES // 8
    pages = np.frombuffer(block, np.uint64, len(block) // _PAGE_BYTES * words).reshape(-1, words)
    return len(pages) - int(np.count_nonzero(pages.max(axis=1)))


def _samples(file: RawFile, size: int) -> list[int]:
    length = min(_PAGE_BYTES, size // _SAMPLES)
    pages = [file.read(size * number // _SAMPLES - length, length) for number in range(1, _SAMPLES + 1)]
    return [zlib.crc32(page) if any(page) else 0 for page in pages]
