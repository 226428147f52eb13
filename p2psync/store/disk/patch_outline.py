"""Working out a patch's version from the headers of its frames alone, without decoding any weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2psync.codec.frames import HEADER, Codec, read_table
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import Manifest
from p2psync.codec.table import Table
from p2psync.errors import FormatError, MismatchError
from p2psync.protocol.records import IndexedPart, PartKind, Seal
from p2psync.store.disk.contents import Contents
from p2psync.store.disk.delta_chain import NO_PARENT, FrameIndex
from p2psync.store.disk.patch_file import PatchFile
from p2psync.system.files import RawFile


class PatchOutline(NamedTuple):
    """The version that a patch leads to, and where the patch's frames are."""

    manifest: Manifest
    frames: FrameIndex
    missing: set[int]  # the segments to which the base and the frames in the file do not lead


def read_outline(patch: PatchFile, seal: Seal, base: Contents | None) -> PatchOutline:
    """Read a patch's headers, and check the hashes that they give against the signed root.

    Whether a frame really leads to its hash only shows when it is decoded.
    """
    with open(patch.file.descriptor, "rb", buffering=0, closefd=False) as body:  # all others read by offset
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
    listed, stand_ins = patch.read_hash_list(len(hashes))
    offsets = dict(zip(listed.segments.tolist(), stand_ins.tolist(), strict=True))
    for index, digest in zip(offsets, listed.digests, strict=True):
        hashes[index] = digest
    for start, end in _runs_of_frames(patch, seal, first_frame):
        for offset, index, is_dense, digest in _headers(patch.file, start, end, len(hashes)):
            offsets[index] = offset
            hashes[index] = digest
            if is_dense:
                missing.discard(index)
    missing.update(index for index, offset in offsets.items() if offset < 0)
    manifest = Manifest(table, hashes)
    if not all(hashes) or manifest.root != seal.root:
        raise MismatchError(f"the patch of version {seal.position.version} does not lead to its signed root")
    return PatchOutline(manifest, FrameIndex.of(seal.position, len(hashes), offsets, parents), missing)


def _runs_of_frames(patch: PatchFile, seal: Seal, first_frame: int) -> list[tuple[int, int]]:
    """Return where each run of ascending frames in the file starts and ends."""
    if not seal.is_indexed:
        return [(first_frame, seal.patch_bytes)]
    parts = [part for part in patch.parts if isinstance(part, IndexedPart) and part.kind is PartKind.FRAMES]
    return [(offset, offset + length) for part in parts for offset, length in patch.runs_in(part)]


def _carry_over(base: Contents | None, table: Table) -> tuple[list[int], list[bytes], set[int]]:
    """Map the base onto a new table. Returns each segment's index and hash in the base, and those that it lacks."""
    count = len(table.segments)
    parents = [NO_PARENT] * count
    hashes = [b""] * count
    missing = set(range(count))
    if base is None:
        return parents, hashes, missing
    for index, segment in enumerate(table.segments):
        in_base = base.table.index_of(segment)
        if in_base is not None:
            parents[index] = in_base
            hashes[index] = base.hashes[in_base]
            if base.has(in_base):
                missing.discard(index)
    return parents, hashes, missing


def _headers(file: RawFile, offset: int, end: int, segments: int) -> Iterator[tuple[int, int, bool, bytes]]:
    """Yield each frame's offset, its segment, whether it is dense, and the hash that it leads to."""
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
