"""The versions of a simulated run: real signed records, over data that is never made."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.protocol.parts import CHUNKS_PER_PART, PartPlan, PartSigner, chunk_size_for, part_holding
from p2psync.protocol.records import (
    CHUNK_ROW,
    NOTHING,
    Header,
    IndexedHeader,
    IndexedPart,
    IndexedSeal,
    Part,
    PartKind,
    Position,
    Seal,
    public_key_of,
    sign,
    swarm_id,
)
from p2psync.simulator.shares import SimulatedShare
from p2psync.store.indexed_parts import HASH_ROW

DIGEST = bytes(32)  # of every good chunk, and of the table
SNAPSHOT_SHARE = 2 / 3  # of a bf16 model's bytes, as docs/performance.md measures

_SAME_TABLE_BYTES = 4


@dataclass(frozen=True)
class SignedPatch:
    """The records of one version."""

    parts: list[Part]
    seal: Seal
    owners: list[int | None]  # of each part; None for those that the signer makes

    def chunks_held(self, share: SimulatedShare) -> int:
        """Returns the set of chunks that a partial node has once it has applied the patch."""
        held = 0
        for part, owner in zip(self.parts, self.owners, strict=True):
            assert isinstance(part, IndexedPart)
            for chunk in part.chunks:
                is_own = share.segments.meets(*part.span_of(chunk)) if share.owner is None else owner == share.owner
                held |= (part.kind is not PartKind.FRAMES or is_own) << chunk
        return held


class Versions:
    """Signs the simulated trainer's versions, and keeps their records. A `Run` adds to it, and every node reads it."""

    def __init__(self, model_bytes: int, owners: int = 0) -> None:
        """With `owners`, patches are indexed, and so many nodes encode them."""
        self._owners = owners
        self._key = Ed25519PrivateKey.from_private_bytes(bytes(32))
        self.root_key = public_key_of(self._key)
        self.segments = -(-model_bytes // SEGMENT_BYTES)
        self.segment_bytes = max(int(model_bytes * SNAPSHOT_SHARE / self.segments), 1)
        self.snapshot_bytes = self.segments * self.segment_bytes
        self.patches: dict[bytes, SignedPatch] = {}
        self._model_bytes = model_bytes
        self.first = self._seal(self._header(None), 0, int(model_bytes * SNAPSHOT_SHARE), None)
        self.newest = self.first

    def add(self, size: int) -> SignedPatch:
        """Signs the next version, with a patch of `size` bytes."""
        header = self._header(self.newest)
        signer = PartSigner(header, self._key)
        owners: list[int | None] = []
        for plan, owner in self._plans(size) if self._owners else []:
            signer.sign_plan(plan)
            owners.append(owner)
        parts = signer.parts or self._plain_parts(header, size)
        self.newest = self._seal(header, len(parts), parts[-1].offset + parts[-1].length, self.newest)
        patch = SignedPatch(parts, self.newest, owners or [None] * len(parts))
        self.patches[header.attempt] = patch
        return patch

    def chunk_bytes(self, attempt: bytes, index: int) -> int:
        part = part_holding(self.patches[attempt].parts, index)
        assert part is not None
        return part.extent_of(index)[1]

    def _plain_parts(self, header: Header, size: int) -> list[Part]:
        chunk_bytes = chunk_size_for(size)
        parts = list[Part]()
        for offset in range(0, size, CHUNKS_PER_PART * chunk_bytes):
            length = min(size - offset, CHUNKS_PER_PART * chunk_bytes)
            digests = DIGEST * -(-length // chunk_bytes)
            part = Part(b"", header, len(parts), offset, length, offset // chunk_bytes, chunk_bytes, digests)
            parts.append(sign(part, self._key))
        return parts

    def _plans(self, size: int) -> Iterator[tuple[PartPlan, int | None]]:
        """Yields the parts of an indexed patch in which every segment changes alike, and `size` bytes are frames."""
        yield _plan(PartKind.TABLE, _SAME_TABLE_BYTES, [(0, 0)]), None
        count = -(-size // self._owners // chunk_size_for(size)) or 1  # of each owner's chunks
        edges = [number * self.segments // count for number in range(count + 1)]
        spans = [(first, max(first, stop - 1)) for first, stop in pairwise(edges)]
        for at, owner in product(range(0, count, CHUNKS_PER_PART), range(self._owners)):
            chunk_bytes = -(-size // (self._owners * count))
            yield (
                _plan(PartKind.FRAMES, chunk_bytes, spans[at : at + CHUNKS_PER_PART]),
                owner if self._owners > 1 else None,
            )
        listed = self.segments * HASH_ROW.itemsize
        count = -(-listed // chunk_size_for(listed))
        for at in range(0, count, CHUNKS_PER_PART):
            yield _plan(PartKind.HASHES, -(-listed // count), [(0, 0)] * min(count - at, CHUNKS_PER_PART)), None

    def _header(self, parent: Seal | None) -> Header:
        version = 1 if parent is None else parent.position.version + 1
        ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
        attempt = version.to_bytes(16)
        position = Position(0, 0, version)
        schema = IndexedHeader if self._owners else Header
        return schema(swarm_id(self.root_key), attempt, position, *ancestry, self._model_bytes)

    def _seal(self, header: Header, parts: int, size: int, parent: Seal | None) -> Seal:
        before = 0 if parent is None else parent.total_bytes
        digest = b"" if parent is None else parent.digest
        schema: type[Seal] = IndexedSeal if self._owners else Seal
        return sign(schema(b"", header, 2 * header.attempt, parts, size, before + size, 0, None, digest), self._key)


def _plan(kind: PartKind, chunk_bytes: int, spans: list[tuple[int, int]]) -> PartPlan:
    rows = b"".join(CHUNK_ROW.pack(number * chunk_bytes, *span) for number, span in enumerate(spans, 1))
    return PartPlan(kind, len(spans) * chunk_bytes, chunk_bytes, DIGEST * len(spans), rows)
