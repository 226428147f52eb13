"""Reading where a patch leads from its frames' headers alone, which takes no weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2psync.codec.frames import HEADER, Codec, read_table
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import Manifest
from p2psync.codec.table import Table
from p2psync.errors import FormatError, MismatchError
from p2psync.protocol.records import Seal
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import NO_PARENT, FrameIndex
from p2psync.system.files import RawFile


class Outline(NamedTuple):
    manifest: Manifest
    frames: FrameIndex
    missing: set[int]  # the segments that the base lacks, and that the patch does not bring whole


def read_outline(file: RawFile, seal: Seal, base: Contents | None) -> Outline:
    """Checked against the signed root. Whether a frame leads to its hash only shows when it is decoded."""
    with open(file.descriptor, "rb", buffering=0, closefd=False) as body:  # all others read by offset
        body.seek(0)
        table = read_table(body, seal.patch_bytes)
        first_frame = body.tell()
    if base is not None and (table is None or table.digest == base.table.digest):
        table = base.table
        parents = None
        hashes = list(base.hashes)
        missing = set(base.missing)
    elif table is None:
        raise MismatchError("a patch names no tensors, and there is no version before it")
    else:
        in_base, hashes, missing = _carry_over(base, table)
        parents = np.array(in_base, np.int32)
    offsets = {}
    for offset, index, is_dense, digest in _headers(file, first_frame, seal.patch_bytes, len(hashes)):
        offsets[index] = offset
        hashes[index] = digest
        if is_dense:
            missing.discard(index)
    manifest = Manifest(table, hashes)
    if not all(hashes) or manifest.root != seal.root:
        raise MismatchError(f"the patch of version {seal.position.version} does not lead to its signed root")
    return Outline(manifest, FrameIndex.of(seal.position, len(hashes), offsets, parents), missing)


def _carry_over(base: Contents | None, table: Table) -> tuple[list[int], list[bytes], set[int]]:
    """By the indices of a new table: each segment's index in the base, its hash there, and which ones it lacks."""
    count = len(table.segments)
    parents = [NO_PARENT] * count
    hashes = [b""] * count
    missing = set(range(count))
    for index, segment in enumerate(table.segments):
        if base is not None and (at := base.table.index_of(segment)) is not None:
            parents[index], hashes[index] = at, base.hashes[at]
            if base.has(at):
                missing.discard(index)
    return parents, hashes, missing


def _headers(file: RawFile, offset: int, end: int, segments: int) -> Iterator[tuple[int, int, bool, bytes]]:
    last = -1
    dense = int(Codec.DENSE)
    codecs = len(Codec)
    while offset < end:
        header = file.read(offset, HEADER.size)
        if len(header) < HEADER.size:
            raise FormatError("the patch is cut short")
        index, codec, length, digest = HEADER.unpack(header)
        stop = offset + HEADER.size + length
        if not last < index < segments or codec >= codecs or length > MAX_PAYLOAD_BYTES or stop > end:
            raise FormatError("a frame's header is damaged, or needs a newer p2psync")
        yield offset, index, codec == dense, digest
        last = index
        offset = stop
