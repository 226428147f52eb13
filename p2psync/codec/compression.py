"""zstandard, with a context for each thread and a bound on what comes out."""

import threading

import zstandard

from p2psync.errors import FormatError


class _ZstdContexts(threading.local):
    """One thread's compressor and decompressor, which threads cannot share."""

    def __init__(self) -> None:
        # Exponents are close to independent. Chance matches cost more than they save, so look for few and long ones.
        few_matches = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7)
        self.plane_compressor = zstandard.ZstdCompressor(compression_params=few_matches)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _ZstdContexts()


def compress_plane(plane: memoryview) -> bytes:
    return _contexts.plane_compressor.compress(plane)


def decompress(packed: bytes | memoryview, least: int, most: int, what: str) -> bytes:
    """Decompresses one zstandard frame. Its stated size must be from `least` to `most`, and is checked first."""
    try:
        if not least <= zstandard.frame_content_size(packed) <= most:
            raise FormatError(f"{what} is damaged: it states an impossible size")
        return _contexts.decompressor.decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"{what} is damaged: {error}") from error
