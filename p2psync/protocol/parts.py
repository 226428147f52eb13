"""Cutting a patch body into signed parts while it is being encoded."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol.records import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, Header, Part, Seal, hash_chunk, sign

_CHUNKS_PER_PATCH = 256  # enough to pipeline through several hops, few enough that their messages stay cheap
_CHUNKS_PER_PART = 16  # a signature and a header then add about 0.1% to the smallest chunks


def chunk_size_for(expected_bytes: int) -> int:
    return min(max(1 << (expected_bytes // _CHUNKS_PER_PATCH).bit_length(), MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)


class PartCutter:
    def __init__(self, header: Header, key: Ed25519PrivateKey, chunk_bytes: int) -> None:
        self.parts: list[Part] = []
        self._header, self._key, self._chunk_bytes = header, key, chunk_bytes
        self._pending = bytearray()
        self._offset = self._next_chunk = 0

    def add(self, whole_frames: bytes) -> tuple[Part, bytes] | None:
        """A part and its bytes, once there is enough for one."""
        self._pending += whole_frames
        return self.flush() if len(self._pending) >= _CHUNKS_PER_PART * self._chunk_bytes else None

    def flush(self) -> tuple[Part, bytes] | None:
        if not self._pending:
            return None
        data, size = bytes(self._pending), self._chunk_bytes
        digests = b"".join(hash_chunk(memoryview(data)[at : at + size]) for at in range(0, len(data), size))
        part = Part(b"", self._header, len(self.parts), self._offset, len(data), self._next_chunk, size, digests)
        self.parts.append(sign(part, self._key))
        self._pending.clear()
        self._offset, self._next_chunk = self._offset + len(data), part.chunks.stop
        return self.parts[-1], data

    def seal(self, root: bytes, bytes_before: int, changed: int, step: int | None) -> Seal:
        """`bytes_before` is the parent's `total_bytes`."""
        assert not self._pending
        size = self._offset
        return sign(Seal(b"", self._header, root, len(self.parts), size, bytes_before + size, changed, step), self._key)
