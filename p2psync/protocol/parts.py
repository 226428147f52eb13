"""Cutting a patch body into signed parts while it is being encoded."""

from bisect import bisect_right
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.packing import Count, Packed
from p2psync.protocol.records import (
    MAX_CHUNK_BYTES,
    MIN_CHUNK_BYTES,
    Header,
    IndexedHeader,
    IndexedPart,
    IndexedSeal,
    Part,
    PartKind,
    Seal,
    hash_chunk,
    sign,
)

_ONE_STEP_BYTES = 350_000
CHUNKS_PER_PART = 16  # a signature and a header then add about 0.1% to the smallest chunks


def chunk_size_for(expected_bytes: int) -> int:
    """Choose the chunk size for a patch: 64 KiB for 10 MB, and 176 KiB for 140 MB.

    Each hop delays a patch by one chunk, and each chunk costs messages: the sum is least near a square root.
    """
    steps = round((expected_bytes / _ONE_STEP_BYTES) ** 0.4)
    return min(max(steps, 1) * MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)


class PartPlan(Packed, frozen=True):
    """An indexed part that has no place in the patch yet. The fields are those of `IndexedPart`."""

    kind: PartKind
    length: Count
    chunk_bytes: Count
    digests: bytes
    rows: bytes


class UnsignedPart(NamedTuple):
    """A part's plan and its bytes."""

    plan: PartPlan
    data: bytes
    hashes: bytes = b""  # a row of the hash list for each of its frames


class PartSigner:
    """Gives one patch's parts their places, in the order in which they come, and signs them and then the seal."""

    def __init__(self, header: Header, key: Ed25519PrivateKey) -> None:
        self.parts: list[Part] = []
        self._header = header
        self._key = key
        self._offset = 0
        self._next_chunk = 0

    def sign_plan(self, plan: PartPlan) -> Part:
        """Sign the next part of an indexed patch. Raises `ValueError` if the plan is not that of any part."""
        assert isinstance(self._header, IndexedHeader)
        place = len(self.parts), self._offset, plan.length, self._next_chunk
        return self._add(IndexedPart(b"", self._header, *place, plan.chunk_bytes, plan.digests, plan.kind, plan.rows))

    def seal(self, root: bytes, parent: Seal | None, changed: int, step: int | None) -> Seal:
        """Sign the seal of the parts so far. `changed` counts the lanes that differ from the parent's."""
        schema: type[Seal] = IndexedSeal if isinstance(self._header, IndexedHeader) else Seal
        seal = schema(
            raw=b"",
            header=self._header,
            root=root,
            parts=len(self.parts),
            patch_bytes=self._offset,
            total_bytes=self._offset + (0 if parent is None else parent.total_bytes),
            changed=changed,
            step=step,
            parent_digest=b"" if parent is None else parent.digest,
        )
        return sign(seal, self._key)

    def _add(self, part: Part) -> Part:
        self.parts.append(sign(part, self._key))
        self._offset += part.length
        self._next_chunk = part.chunks.stop
        return self.parts[-1]


class PartCutter(PartSigner):
    """Collects the frames of a patch of format 1, and signs them as parts.

    The trainer's encoder calls `add` as frames come, then `flush` and `seal`.
    """

    def __init__(self, header: Header, key: Ed25519PrivateKey, chunk_bytes: int) -> None:
        super().__init__(header, key)
        self.chunk_bytes = chunk_bytes  # of the next part; it may change as the patch's size becomes clearer
        self._pending = bytearray()

    def add(self, whole_frames: bytes) -> tuple[Part, bytes] | None:
        """Take more frames. Once there are enough for a part, return it and its bytes."""
        self._pending += whole_frames
        if len(self._pending) < CHUNKS_PER_PART * self.chunk_bytes:
            return None
        return self.flush()

    def flush(self) -> tuple[Part, bytes] | None:
        """Make a part of the frames that are left, if there are any, and return it and its bytes."""
        if not self._pending:
            return None
        data = bytes(self._pending)
        size = self.chunk_bytes
        digests = b"".join(hash_chunk(memoryview(data)[at : at + size]) for at in range(0, len(data), size))
        part = Part(b"", self._header, len(self.parts), self._offset, len(data), self._next_chunk, size, digests)
        self._pending.clear()
        return self._add(part), data


def part_holding(parts: list[Part], chunk: int) -> Part | None:
    """The part that contains a chunk, if it is among `parts`, which are in order but may have gaps."""
    found = bisect_right(parts, chunk, key=lambda part: part.first_chunk)
    if found and chunk in parts[found - 1].chunks:
        return parts[found - 1]
    return None
