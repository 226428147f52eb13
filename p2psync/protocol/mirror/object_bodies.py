"""Encoding and verifying the bodies of a mirror's objects: the head, indexes, patches and snapshots.

Any member can encrypt an object, so all that is opened is checked against the trainer's signature.
"""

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
ChunkPlace: TypeAlias = tuple[Part, int]  # a chunk's part, and its index in the patch


class Head(NamedTuple):
    """The object that a reader starts from. It names the newest version, and so its index."""

    seal: Seal
    number: int  # in its index's name


class IndexItem(NamedTuple):
    """An item of an index: a patch or a snapshot that is whole in the mirror."""

    seal: Seal
    blocks: int
    size: int


class Index(NamedTuple):
    """The snapshots and the patches in a mirror, each oldest first.

    The patches form one chain from the first snapshot to the head.
    """

    snapshots: tuple[IndexItem, ...] = ()
    patches: tuple[IndexItem, ...] = ()

    @property
    def seals(self) -> tuple[Seal, ...]:
        """Those of the whole chain, oldest first."""
        return tuple(stored.seal for stored in (*self.snapshots[:1], *self.patches))

    def patches_after(self, seal: Seal) -> tuple[IndexItem, ...]:
        """The patches that lead on from a seal. There are none for a seal that is not in the chain."""
        digest = seal.digest
        starts = (at for at, patch in enumerate(self.patches) if patch.seal.parent_digest == digest)
        return self.patches[next(starts, len(self.patches)) :]


class _PackedHead(Packed, frozen=True):
    """A `Head` as it is stored."""

    seal: _RawSeal
    number: Count


class _PackedItem(Packed, frozen=True):
    """An item of an index as it is stored."""

    seal: _RawSeal
    blocks: Annotated[int, msgspec.Meta(ge=0, le=MAX_CHUNKS)]
    size: Count


class _PackedIndex(Packed, frozen=True):
    """An `Index` as it is stored."""

    snapshots: Annotated[list[_PackedItem], msgspec.Meta(min_length=1, max_length=MAX_SNAPSHOTS)]
    patches: Annotated[list[_PackedItem], msgspec.Meta(max_length=MAX_PATCHES)]


class _PackedList(Packed, frozen=True):
    """The body that `encode_items` makes."""

    items: list[bytes]


def encode_head(head: Head) -> bytes:
    return pack(_PackedHead(head.seal.raw, head.number))


def open_head(body: bytes, root_key: bytes) -> Head:
    head = unpack(body, _PackedHead, "its head")
    return Head(open_seal(head.seal, root_key), head.number)


def encode_index(index: Index) -> bytes:
    def packed(items: tuple[IndexItem, ...]) -> list[_PackedItem]:
        return [_PackedItem(it.seal.raw, it.blocks, it.size) for it in items]

    return pack(_PackedIndex(packed(index.snapshots), packed(index.patches)))


def open_index(body: bytes, head: Seal, root_key: bytes) -> Index:
    """Decode an index, and verify its seals and that they form a chain to `head`. Raises `FormatError`."""

    def opened(listed: list[_PackedItem]) -> tuple[IndexItem, ...]:
        return tuple(IndexItem(open_seal(it.seal, root_key), it.blocks, it.size) for it in listed)

    fields = unpack(body, _PackedIndex, "its index")
    index = Index(opened(fields.snapshots), opened(fields.patches))
    digests = [seal.digest for seal in index.seals]
    positions = [it.seal.position for it in index.snapshots]
    is_chain = digests == [*(patch.seal.parent_digest for patch in index.patches), head.digest]
    has_stray_snapshot = any(it.seal.digest not in digests for it in index.snapshots)
    if not is_chain or positions != sorted(positions) or has_stray_snapshot:
        raise FormatError("its index does not lead to its head")
    return index


def encode_items(items: Iterable[bytes]) -> bytes:
    """Encode the parts of a patch, or the segments in a block of a snapshot."""
    return pack(_PackedList(list(items)))


def max_parts_bytes(seal: Seal) -> int:
    """The most that a reader takes of this patch's list of parts."""
    return (seal.parts + 1) * _MAX_PART_OVERHEAD + seal.patch_bytes // 512  # a hash for each 16 KiB at most


def open_parts(body: bytes, seal: Seal, root_key: bytes) -> tuple[Part, ...]:
    """Decode a patch's parts, and verify that they are all those of its seal. Raises `FormatError`."""
    raws = unpack(body, _PackedList, "a patch's list of parts").items
    records = [open_record(raw, root_key) for raw in raws] if len(raws) == seal.parts else []
    parts = tuple(it for it in records if isinstance(it, Part) and it.header == seal.header)
    if [part.index for part in parts] != list(range(seal.parts)):
        raise FormatError(f"the parts of version {seal.position.version} are not those of its seal")
    return parts


def patch_blocks(parts: Sequence[Part]) -> list[list[ChunkPlace]]:
    """Divide a patch into blocks, and return the chunks in each."""
    blocks: dict[int, list[ChunkPlace]] = {}
    for part in parts:
        for chunk in part.chunks:
            offset, _ = part.extent_of(chunk)
            blocks.setdefault(offset // BLOCK_BYTES, []).append((part, chunk))
    return list(blocks.values())


def open_patch_block(body: bytes, places: Sequence[ChunkPlace]) -> list[bytes]:
    """Cut a block into its chunks, and check each against its signed hash. Raises `FormatError`."""
    chunks = []
    at = 0
    for part, index in places:
        _, length = part.extent_of(index)
        chunk = body[at : at + length]
        if hash_chunk(chunk) != part.digest_of(index):
            raise FormatError(f"the patch of version {part.position.version} is not what the trainer signed")
        chunks.append(chunk)
        at += length
    return chunks


def snapshot_blocks(segment_sizes: Iterable[int]) -> list[list[int]]:
    """Divide a snapshot into blocks, and return the indexes of the segments in each."""
    blocks: dict[int, list[int]] = {}
    offset = 0
    for index, size in enumerate(segment_sizes):
        blocks.setdefault(offset // BLOCK_BYTES, []).append(index)
        offset += size + _SEGMENT_OVERHEAD
    return list(blocks.values())


def open_snapshot_block(body: bytes, segments: int) -> list[bytes]:
    """Decode a block into dense payloads, which the store then checks against their hashes."""
    payloads = unpack(body, _PackedList, "a block of a snapshot").items
    if len(payloads) != segments or any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads):
        raise FormatError("a block of a snapshot does not hold the segments that it should")
    return payloads
