"""What is in a mirror's objects. Any member can encrypt one, so all that is opened is checked against a signature."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.packing import Count, Packed, pack, unpack
from p2psync.errors import FormatError
from p2psync.protocol.messages import MAX_MANIFEST_BYTES, MAX_SEAL_BYTES
from p2psync.protocol.records import MAX_CHUNKS, Part, Seal, hash_chunk, open_record, open_seal

BLOCK_BYTES = 8 << 20
MAX_PATCHES = 1024  # in an index
MAX_SNAPSHOTS = 8

# The most that a reader takes of each kind of object.
MAX_HEAD_BYTES = 16 << 10
MAX_INDEX_BYTES = 2 << 20
MAX_BLOCK_BYTES = 12 << 20
MAX_SNAPSHOT_BYTES = MAX_MANIFEST_BYTES

_MAX_PART_OVERHEAD = 2048
_SEGMENT_OVERHEAD = 256  # or a block could hold a million tiny tensors

_RawSeal: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=MAX_SEAL_BYTES)]
ChunkPlace: TypeAlias = tuple[Part, int]


class Head(NamedTuple):
    seal: Seal
    number: int  # in its index's name


class Stored(NamedTuple):
    """A patch or a snapshot that is whole in the mirror."""

    seal: Seal
    blocks: int
    size: int


class Index(NamedTuple):
    """Oldest first. The patches lead, one after another, from the first snapshot to the head."""

    snapshots: tuple[Stored, ...] = ()
    patches: tuple[Stored, ...] = ()

    @property
    def seals(self) -> tuple[Seal, ...]:
        return tuple(stored.seal for stored in (*self.snapshots[:1], *self.patches))

    def patches_after(self, seal: Seal) -> tuple[Stored, ...]:
        """None at all for a seal that is not on this line."""
        digest = seal.digest
        starts = (at for at, patch in enumerate(self.patches) if patch.seal.parent_digest == digest)
        return self.patches[next(starts, len(self.patches)) :]


class _Head(Packed, frozen=True):
    seal: _RawSeal
    number: Count


class _Stored(Packed, frozen=True):
    seal: _RawSeal
    blocks: Annotated[int, msgspec.Meta(ge=0, le=MAX_CHUNKS)]
    size: Count


class _Index(Packed, frozen=True):
    snapshots: Annotated[list[_Stored], msgspec.Meta(min_length=1, max_length=MAX_SNAPSHOTS)]
    patches: Annotated[list[_Stored], msgspec.Meta(max_length=MAX_PATCHES)]


class _Items(Packed, frozen=True):
    items: list[bytes]


def encode_head(head: Head) -> bytes:
    return pack(_Head(head.seal.raw, head.number))


def open_head(body: bytes, root_key: bytes) -> Head:
    head = unpack(body, _Head, "its head")
    return Head(open_seal(head.seal, root_key), head.number)


def encode_index(index: Index) -> bytes:
    snapshots, patches = ([_Stored(it.seal.raw, it.blocks, it.size) for it in stored] for stored in index)
    return pack(_Index(snapshots, patches))


def open_index(body: bytes, head: Seal, root_key: bytes) -> Index:
    def opened(listed: list[_Stored]) -> tuple[Stored, ...]:
        return tuple(Stored(open_seal(it.seal, root_key), it.blocks, it.size) for it in listed)

    fields = unpack(body, _Index, "its index")
    index = Index(opened(fields.snapshots), opened(fields.patches))
    digests = [seal.digest for seal in index.seals]
    positions = [it.seal.position for it in index.snapshots]
    is_line = digests == [*(patch.seal.parent_digest for patch in index.patches), head.digest]
    if not is_line or positions != sorted(positions) or any(it.seal.digest not in digests for it in index.snapshots):
        raise FormatError("its index does not lead to its head")
    return index


def encode_items(items: Iterable[bytes]) -> bytes:
    """The parts of a patch, or the segments in a block of a snapshot."""
    return pack(_Items(list(items)))


def max_parts_bytes(seal: Seal) -> int:
    return (seal.parts + 1) * _MAX_PART_OVERHEAD + seal.patch_bytes // 512  # a hash for each 16 KiB at most


def open_parts(body: bytes, seal: Seal, root_key: bytes) -> tuple[Part, ...]:
    raws = unpack(body, _Items, "a patch's list of parts").items
    records = [open_record(raw, root_key) for raw in raws] if len(raws) == seal.parts else []
    parts = tuple(it for it in records if isinstance(it, Part) and it.header == seal.header)
    if [part.index for part in parts] != list(range(seal.parts)):
        raise FormatError(f"the parts of version {seal.position.version} are not those of its seal")
    return parts


def patch_blocks(parts: Sequence[Part]) -> list[list[ChunkPlace]]:
    blocks: dict[int, list[ChunkPlace]] = {}
    for part in parts:
        for chunk in part.chunks:
            blocks.setdefault(part.extent_of(chunk)[0] // BLOCK_BYTES, []).append((part, chunk))
    return list(blocks.values())


def open_patch_block(body: bytes, places: Sequence[ChunkPlace]) -> list[bytes]:
    chunks = []
    at = 0
    for part, index in places:
        chunks.append(body[at : (at := at + part.extent_of(index)[1])])
        if hash_chunk(chunks[-1]) != part.digest_of(index):
            raise FormatError(f"the patch of version {part.position.version} is not what the trainer signed")
    return chunks


def snapshot_blocks(segment_sizes: Iterable[int]) -> list[list[int]]:
    """The segments in each."""
    blocks: dict[int, list[int]] = {}
    offset = 0
    for index, size in enumerate(segment_sizes):
        blocks.setdefault(offset // BLOCK_BYTES, []).append(index)
        offset += size + _SEGMENT_OVERHEAD
    return list(blocks.values())


def open_snapshot_block(body: bytes, segments: int) -> list[bytes]:
    """Dense payloads, which the store checks against their hashes."""
    payloads = unpack(body, _Items, "a block of a snapshot").items
    if len(payloads) != segments or any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads):
        raise FormatError("a block of a snapshot does not hold the segments that it should")
    return payloads
