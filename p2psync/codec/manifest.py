"""A version's table and segment hashes, and the root that commits to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

from blake3 import blake3

from p2psync.codec.dtypes import Array, ByteArray
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.codec.rows import MEMORY
from p2psync.codec.table import Table
from p2psync.errors import FormatError

DIGEST_BYTES = 32


def hash_segment(segment: ByteArray) -> bytes:
    return blake3(segment.data).digest()


def hash_spans(spans: Array) -> list[bytes]:
    """Hashes the memory between each pair of addresses. `spans` is int64, of shape (segments, 2).

    Hashing a segment leaves the processor's caches cold for Python, so each step here is one loop with no bytecode.
    """
    views = list(map(MEMORY.__getitem__, starmap(slice, spans.tolist())))
    return list(map(blake3.digest, list(map(blake3, views))))


def split_digests(joined: bytes) -> list[bytes]:
    return [joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)]


class _EncodedManifest(Packed, frozen=True):
    """A manifest as it travels: the compressed table, and all the hashes joined."""

    table: bytes
    hashes: bytes


@dataclass(frozen=True)
class Manifest:
    """A version's table, and the BLAKE3 hash of each of its segments in order."""

    table: Table
    hashes: Sequence[bytes]

    @cached_property
    def root(self) -> bytes:
        return blake3(b"".join([b"p2psync root\0", self.table.digest, *self.hashes])).digest()

    def encode(self) -> bytes:
        return pack(_EncodedManifest(self.table.compressed, b"".join(self.hashes)))

    @classmethod
    def decode(cls, data: bytes, root: bytes) -> "Manifest":
        """Decodes a manifest from a peer or a disk, and raises unless it has this root."""
        encoded = unpack(data, _EncodedManifest, "a manifest")
        table = Table.from_compressed(encoded.table)
        is_whole = len(encoded.hashes) == DIGEST_BYTES * len(table.segments)
        manifest = cls(table, split_digests(encoded.hashes) if is_whole else [])
        if not is_whole or manifest.root != root:
            raise FormatError("a manifest does not match its signed root")
        return manifest
