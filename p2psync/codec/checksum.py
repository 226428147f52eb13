"""A checksum that runs at the speed of memory, to notice that a live tensor is not what it should be.

A tensor's bytes are read as 32-bit words, padded with zeros. Word j is multiplied by a key that depends on j, and the
products are summed modulo 2**64. So the sums of any pieces add up to the tensor's, and changes of one ulp up and one
down do not cancel. It guards against accidents on one host and never leaves it; peers are checked with BLAKE3.
"""

from typing import Any

import numpy as np
from blake3 import blake3

from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.jit import helper, kernel, unsigned, wide

BLOCK_WORDS = 1024
MODULUS = 1 << 64

# The key of word j is WORD_KEYS[j % BLOCK_WORDS] * block_key(j // BLOCK_WORDS). Both are odd.
WORD_KEYS = frozen(np.frombuffer(blake3(b"p2psync checksum").digest(4 * BLOCK_WORDS), "<u4") | np.uint32(1))


def checksum(data: Array, start: int) -> int:
    """The sum for bytes that lie at `start` in their tensor, a multiple of 4 KiB."""
    if len(data) % 4:
        data = np.pad(data, (0, -len(data) % 4))
    return int(_sum(frozen(data.view(np.uint32)), start // (4 * BLOCK_WORDS), WORD_KEYS)) % MODULUS


def block_key(block: Any) -> Any:
    """For 64-bit integers that wrap: numba's, or a torch tensor's."""
    mixed = (block + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D
    return (mixed ^ mixed >> 32) | 1


_block_key = helper(block_key)


@kernel
def _sum(words: Array, first_block: int, keys: Array) -> int:
    total = 0
    for start in range(0, len(words), BLOCK_WORDS):
        block, partial = words[start : start + BLOCK_WORDS], unsigned(0)
        for index in range(len(block)):
            partial += unsigned(block[index]) * unsigned(keys[index])
        total += wide(partial) * _block_key(first_block + start // BLOCK_WORDS)
    return total
