"""The versions of a simulated run: real signed records, over data that is never made."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.protocol.parts import CHUNKS_PER_PART, chunk_size_for
from p2psync.protocol.records import NOTHING, Header, Part, Position, Seal, public_key_of, sign, swarm_id

DIGEST = bytes(32)  # of every good chunk, and of the table
SNAPSHOT_SHARE = 2 / 3  # of a bf16 model's bytes, as docs/performance.md measures


@dataclass(frozen=True)
class SignedPatch:
    """The records of one version."""

    parts: list[Part]
    seal: Seal


class Versions:
    """Signs the simulated trainer's versions, and keeps their records. A `Run` adds to it, and every node reads it."""

    def __init__(self, model_bytes: int) -> None:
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
        chunk_bytes = chunk_size_for(size)
        parts = list[Part]()
        for offset in range(0, size, CHUNKS_PER_PART * chunk_bytes):
            length = min(size - offset, CHUNKS_PER_PART * chunk_bytes)
            digests = DIGEST * -(-length // chunk_bytes)
            part = Part(b"", header, len(parts), offset, length, offset // chunk_bytes, chunk_bytes, digests)
            parts.append(sign(part, self._key))
        self.newest = self._seal(header, len(parts), size, self.newest)
        patch = SignedPatch(parts, self.newest)
        self.patches[header.attempt] = patch
        return patch

    def chunk_bytes(self, attempt: bytes, index: int) -> int:
        return self.patches[attempt].parts[index // CHUNKS_PER_PART].extent_of(index)[1]

    def _header(self, parent: Seal | None) -> Header:
        version = 1 if parent is None else parent.position.version + 1
        ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
        attempt = version.to_bytes(16)
        position = Position(0, 0, version)
        return Header(swarm_id(self.root_key), attempt, position, *ancestry, self._model_bytes)

    def _seal(self, header: Header, parts: int, size: int, parent: Seal | None) -> Seal:
        before = 0 if parent is None else parent.total_bytes
        digest = b"" if parent is None else parent.digest
        return sign(Seal(b"", header, 2 * header.attempt, parts, size, before + size, 0, None, digest), self._key)
