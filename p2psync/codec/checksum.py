"""A checksum that runs at the speed of memory, to notice that a live tensor is not what it should be.

A tensor's bytes are read as 32-bit words, padded with zeros. Word j is multiplied by a key that depends on j, and the
products are summed modulo 2**64. So the sums of any pieces add up to the tensor's, and changes of one ulp up and one
down do not cancel. It guards against accidents on one host and never leaves it; peers are checked with BLAKE3.
"""

from typing import Any

import numpy as np
from blake3 import blake3

from p2psync.codec.dtypes import Array, ByteArray, frozen
from p2psync.codec.jit import helper, kernel, unsigned, wide

BLOCK_WORDS = 1024
MODULUS = 1 << 64

# The key of word j is WORD_KEYS[j % BLOCK_WORDS] * block_key(j // BLOCK_WORDS). Both are odd.
WORD_KEYS = frozen(np.frombuffer(blake3(b"p2psync checksum").digest(4 * BLOCK_WORDS), "<u4") | np.uint32(1))


def checksum(data: ByteArray, start: int) -> int:
    """Returns the sum for bytes that begin at offset `start` of their tensor. `start` must be a multiple of 4 KiB."""
    return int(sum_bytes(frozen(data), start, WORD_KEYS)) % MODULUS


def sums_of_runs(sums: Array, bounds: Array) -> Array:
    """Adds up segments' uint64 checksums to their tensors'. Tensor n has those from `bounds[n]` to `bounds[n + 1]`."""
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(sums, dtype=np.uint64)])
    return np.diff(running[bounds])


def block_key(block: Any) -> Any:
    """The key of a block of words. `block` must be a 64-bit integer that wraps: numba's, or a torch tensor of them."""
    mixed = (block + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D
    return (mixed ^ mixed >> 32) | 1


_block_key = helper(block_key)


@kernel
def sum_bytes(data: ByteArray, start: int, keys: Array) -> int:
    """The kernel beneath `checksum`, which returns the sum as a signed integer. `keys` is `WORD_KEYS`."""
    whole_words = len(data) // 4
    first_block = start // (4 * BLOCK_WORDS)
    total = 0
    words = data[: 4 * whole_words].view(np.uint32)
    for at in range(0, whole_words, BLOCK_WORDS):
        block = words[at : at + BLOCK_WORDS]
        partial = unsigned(0)
        for index in range(len(block)):
            partial += unsigned(block[index]) * unsigned(keys[index])
        total += wide(partial) * _block_key(first_block + at // BLOCK_WORDS)
    last_word = 0
    for at in range(4 * whole_words, len(data)):
        last_word |= wide(data[at]) << 8 * (at % 4)
    last_key: int = wide(keys[whole_words % BLOCK_WORDS]) * _block_key(first_block + whole_words // BLOCK_WORDS)
    return total + last_word * last_key
