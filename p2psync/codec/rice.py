"""Writes and reads lists of numbers in a stream of bits, each list in the Rice code that suits it.

This is the last step of the sparse codec, and protocol/codec.md gives the format. A *place* in the stream is a count of
bits. Each `put_` and `get_` function takes a place, and returns the place after what it wrote or read.

Readers return a place past `end` once the stream is bad, and every reader refuses such a place, so a caller may check
once after several reads.
"""

from typing import TypeAlias

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.jit import helper, kernel, unsigned, wide
from p2psync.codec.simd import bit_length, load_word, store_word, trailing_zeros

BitStream: TypeAlias = Array  # uint8, lowest bit first, with PADDING bytes after the stream's end
Numbers: TypeAlias = Array  # uint32: one list

ESCAPE = 12  # a quotient this large is replaced by the number's length and bits
PADDING = 16  # bytes that a buffer needs after its stream: reads and writes are whole words
BAD = 1 << 40  # a place past every end
MAX_BITS_PER_NUMBER = 2 * (ESCAPE + 5 + 32)  # in a list of runs, one number may cost two codes

_TYPICAL_ESCAPE_COST = ESCAPE + 12


@helper
def put_bits(stream: BitStream, place: int, value: int, width: int) -> int:
    """Append up to 56 bits. The bits after them are left as zeros."""
    store_word(stream, place >> 3, wide(stream[unsigned(place >> 3)]) | value << (place & 7))
    return place + width


@helper
def peek(stream: BitStream, place: int) -> int:
    """At least 56 bits from `place` on."""
    window: int = load_word(stream, place >> 3) >> (place & 7)
    return window


@helper
def get_bits(stream: BitStream, place: int, end: int, width: int) -> tuple[int, int]:
    if place > end:
        return 0, BAD
    return peek(stream, place) & ((1 << width) - 1), place + width


@helper
def put_count(stream: BitStream, place: int, count: int) -> int:
    """Append a count in Exp-Golomb code, which is short for small counts and has no parameter."""
    zeros = bit_length(count + 1) - 1
    return put_bits(stream, place, ((count + 1 - (1 << zeros)) << 1 | 1) << zeros, 2 * zeros + 1)


@helper
def get_count(stream: BitStream, place: int, end: int, most: int) -> tuple[int, int]:
    if place > end:
        return 0, BAD
    window = peek(stream, place)
    zeros = trailing_zeros(window | 1 << 24)
    count = (1 << zeros) + (window >> (zeros + 1) & ((1 << zeros) - 1)) - 1
    if count > most:
        return 0, BAD
    return count, place + 2 * zeros + 1


@helper
def _cost(numbers: Numbers, shift: int) -> int:
    """Estimate the bits that the list takes with this Rice parameter."""
    bits = np.uint32(0)
    for index in range(len(numbers)):
        quotient = np.uint32(numbers[index] >> np.uint32(shift))
        bits = np.uint32(bits + (quotient if quotient < ESCAPE else np.uint32(_TYPICAL_ESCAPE_COST)))
    return wide(bits) + len(numbers) * (shift + 1)


@kernel
def _best_shift(numbers: Numbers) -> int:
    """Find the Rice parameter. It walks down from the mean's length, so that a few huge numbers do not decide."""
    total = 0
    for index in range(len(numbers)):
        total += numbers[index]
    shift: int = max(bit_length(total // len(numbers)) - 1, 0)
    cost = _cost(numbers, shift)
    while shift > 0:
        lower = _cost(numbers, shift - 1)
        if lower > cost:
            break
        shift = shift - 1
        cost = lower
    return shift


@kernel
def _put_rice(stream: BitStream, place: int, numbers: Numbers) -> int:
    shift = _best_shift(numbers)
    place = put_bits(stream, place, shift, 5)
    low = (1 << shift) - 1
    # The unfinished byte stays in a register: reading it back from memory would stall each number.
    at = place >> 3
    filled = place & 7
    pending = wide(stream[place >> 3])
    for index in range(len(numbers)):
        number = wide(numbers[index])
        quotient = number >> shift
        if quotient < ESCAPE:
            code = ((number & low) << 1 | 1) << quotient
            width = quotient + 1 + shift
        else:
            length = bit_length(number) - 1
            code = ((number - (1 << length)) << 5 | length) << ESCAPE
            width = ESCAPE + 5 + length
        pending |= wide(code) << filled
        filled += wide(width)
        store_word(stream, at, pending)
        at = at + (filled >> 3)
        pending = pending >> (filled & 56)
        filled = filled & 7
    store_word(stream, at, pending)
    return at * 8 + filled


@kernel
def _get_rice(stream: BitStream, place: int, end: int, numbers: Numbers) -> int:
    shift, place = get_bits(stream, place, end, 5)
    low = (1 << shift) - 1
    if place > end:
        return BAD
    quotient = trailing_zeros(peek(stream, place))
    for index in range(len(numbers)):
        if place > end:
            return BAD
        window = peek(stream, place)
        if quotient < ESCAPE:
            numbers[index] = quotient << shift | (window >> (quotient + 1) & low)
            width = quotient + 1 + shift
            place += width
            # This code left over ESCAPE bits of the window, so the next quotient need not wait for a load.
            quotient = trailing_zeros(window >> width)
        else:
            length = window >> ESCAPE & 31
            numbers[index] = 1 << length | (window >> (ESCAPE + 5) & ((1 << length) - 1))
            place += ESCAPE + 5 + length
            quotient = trailing_zeros(peek(stream, place))
    return place


@kernel
def put_list(stream: BitStream, place: int, numbers: Numbers, spare: Array) -> int:
    """Append a list whose length the reader knows: as all zeros, as plain Rice codes, or as runs of zeros.

    `spare` is uint32 scratch of two rows, each at least as long as the list.
    """
    nonzero = 0
    for index in range(len(numbers)):
        nonzero += numbers[index] != 0
    if nonzero == 0:
        return put_bits(stream, place, 0b0, 1)
    # A Rice code spends at least a bit on each number, too much where most are zero.
    if 3 * nonzero + 16 > len(numbers):
        return _put_rice(stream, put_bits(stream, place, 0b01, 2), numbers)
    runs = spare[0]
    rest = spare[1]
    found = 0
    run = 0
    for index in range(len(numbers)):
        is_set = wide(numbers[index] != 0)
        # With no branch: a zero is written too, and the next number overwrites it.
        rest[unsigned(found)] = numbers[index] - 1
        runs[unsigned(found)] = run
        found = found + is_set
        run = (run + 1) & (is_set - 1)
    place = put_count(stream, put_bits(stream, place, 0b11, 2), nonzero - 1)
    return _put_rice(stream, _put_rice(stream, place, runs[:nonzero]), rest[:nonzero])


@kernel
def get_list(stream: BitStream, place: int, end: int, numbers: Numbers, spare: Array) -> int:
    """Read a list from `put_list` into `numbers`, which has the list's length. `spare` is as for `put_list`."""
    any_nonzero, place = get_bits(stream, place, end, 1)
    if not any_nonzero:
        numbers[:] = 0
        return place
    in_runs, place = get_bits(stream, place, end, 1)
    if not in_runs:
        return _get_rice(stream, place, end, numbers)
    more, place = get_count(stream, place, end, len(numbers) - 1)
    runs = spare[0][: more + 1]
    rest = spare[1][: more + 1]
    place = _get_rice(stream, _get_rice(stream, place, end, runs), end, rest)
    if place > end:
        return BAD
    numbers[:] = 0
    at = -1
    for index in range(len(runs)):
        at += wide(runs[index]) + 1
        if at >= len(numbers):
            return BAD
        numbers[at] = rest[index] + 1
    return place


@kernel
def put_flags(stream: BitStream, place: int, flags: Numbers) -> int:
    """Append one bit for each of the flags, which are 0 or 1."""
    for start in range(0, len(flags), 32):
        width = min(32, len(flags) - start)
        word = 0
        for bit in range(width):
            word |= wide(flags[unsigned(start + bit)]) << bit
        place = put_bits(stream, place, word, width)
    return place


@kernel
def get_flags(stream: BitStream, place: int, end: int, flags: Numbers) -> int:
    for start in range(0, len(flags), 32):
        width = min(32, len(flags) - start)
        word, place = get_bits(stream, place, end, width)
        for bit in range(width):
            flags[unsigned(start + bit)] = word >> bit & 1
    return place
