"""Steps of kernels that numba cannot express, as portable LLVM code. LLVM turns the vectors into AVX2, AVX-512 or NEON.

An intrinsic's parameters are numba types, and its `emit` gets the values, in the same order without the first. With
NUMBA_BOUNDSCHECK=1 every access here is checked, like numba's own.
"""

from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils

from p2psync.codec.jit import helper, intrinsic

WORD = 64  # lanes whose flags fit one machine word
LEVELS = 16
PLANES = 4  # the bits of a level

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)

_CACHE_LINE = 64
_READ_AHEAD = 4096
_READ_DATA_AND_KEEP = _I32(0), _I32(3), _I32(1)


class _IntrinsicCall:
    """The arguments of one intrinsic call, and vector operations on them."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context = context
        self.builder = builder
        self.types = signature.args
        self.arguments = arguments

    def lane_type(self, argument: int) -> Any:
        return ir.IntType(self.types[argument].dtype.bitwidth)

    def pointer(self, argument: int, index: Any, count: int) -> Any:
        """The address of `count` items of an array argument, as one vector."""
        array = self.context.make_array(self.types[argument])(self.context, self.builder, self.arguments[argument])
        if self.context.enable_boundscheck:
            for edge in (index, self.builder.add(index, _I64(count - 1))):
                cgutils.do_boundscheck(self.context, self.builder, edge, array.nitems)
        vector = ir.VectorType(self.lane_type(argument), count)
        return self.builder.bitcast(self.builder.gep(array.data, [index]), vector.as_pointer())

    def load(self, argument: int, index: Any, count: int) -> Any:
        return self.builder.load(self.pointer(argument, index, count), align=1)

    def store(self, argument: int, index: Any, vector: Any) -> None:
        self.builder.store(vector, self.pointer(argument, index, vector.type.count), align=1)

    def prefetch(self, argument: int, index: Any, count: int) -> None:
        """Ask for the bytes some way past these items. A prefetch never faults, so it may point past the array."""
        array = self.context.make_array(self.types[argument])(self.context, self.builder, self.arguments[argument])
        start = self.builder.bitcast(self.builder.gep(array.data, [index]), _I8.as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [start.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        for line in range(0, count * self.lane_type(argument).width // 8, _CACHE_LINE):
            self.builder.call(function, [self.builder.gep(start, [_I64(_READ_AHEAD + line)]), *_READ_DATA_AND_KEEP])

    def splat(self, value: Any, lane: Any, count: int) -> Any:
        empty = ir.VectorType(lane, count)(ir.Undefined)
        seeded = self.builder.insert_element(empty, self.builder.trunc(value, lane), _I32(0))
        return self.builder.shuffle_vector(seeded, empty, ir.VectorType(_I32, count)(None))

    def llvm(self, name: str, *vectors: Any) -> Any:
        kind = vectors[0].type
        signature = ir.FunctionType(kind, [kind] * len(vectors))
        full_name = f"llvm.{name}.v{kind.count}i{kind.element.width}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, full_name), vectors)

    def flags(self, comparison: str, left: Any, right: Any) -> Any:
        return self.builder.bitcast(self.builder.icmp_unsigned(comparison, left, right), _I64)


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """64 for a word of zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), emit


@intrinsic
def bit_length(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(_I64(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), emit


@intrinsic
def nth_one(_: Any, word: Any, n: Any) -> Any:
    """The place of a word's n-th one, counted from 0, without a branch."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, n = arguments
        _, cpu, features = context.codegen().magic_tuple()
        if "+bmi2" in features and cpu not in ("bdver4", "znver1", "znver2"):  # on those, pdep is slow microcode
            pdep = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(_I64, [_I64] * 2), "llvm.x86.bmi.pdep.64"
            )
            return builder.cttz(builder.call(pdep, [builder.shl(_I64(1), n), word]), cgutils.false_bit)
        place = _I64(0)
        for width in (32, 16, 8, 4, 2, 1):
            ones = builder.ctpop(builder.and_(builder.lshr(word, place), _I64((1 << width) - 1)))
            is_past = builder.sext(builder.icmp_signed("<=", ones, n), _I64)
            place = builder.add(place, builder.and_(is_past, _I64(width)))
            n = builder.sub(n, builder.and_(is_past, ones))
        return place

    return types.int64(types.int64, types.int64), emit


@intrinsic
def pick(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional move. LLVM turns a plain conditional into a branch, which is slow if it goes either way."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        picked = builder.select(*arguments)
        picked.set_metadata("unpredictable", builder.module.add_metadata([]))
        return picked

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def load_word(_: Any, data: Any, at: Any) -> Any:
    """Eight bytes of a uint8 array, from any offset, as one integer."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        return call.builder.bitcast(call.load(0, call.arguments[1], 8), _I64)

    return types.int64(data, types.int64), emit


@intrinsic
def store_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        call.store(0, call.arguments[1], call.builder.bitcast(call.arguments[2], ir.VectorType(_I8, 8)))

    return types.void(data, types.int64, types.int64), emit


@intrinsic
def copy_lanes(_: Any, target: Any, source: Any, at: Any, count: Any) -> Any:
    """memmove between the same places of two arrays. numba's slice assignment is a scalar loop."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        _, _, at, count = call.arguments
        with builder.if_then(builder.icmp_signed(">", count, _I64(0))):
            for argument in (0, 1):
                call.pointer(argument, builder.sub(builder.add(at, count), _I64(1)), 1)  # for its bounds check
            size = call.lane_type(0).width // 8
            cgutils.raw_memmove(builder, call.pointer(0, at, 1), call.pointer(1, at, 1), count, size)

    return types.void(target, source, types.int64, types.int64), emit


@intrinsic
def _pointer_to(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@helper
def array_at(address: int, count: int, dtype: Any) -> Any:
    """A view of `count` items at a raw address. It does not keep that memory alive."""
    return carray(_pointer_to(address), count, dtype)


@intrinsic
def stack_bytes(_: Any, size: Any) -> Any:
    """The address of `size` uninitialised bytes, valid until the calling function returns. `size` is a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None  # numba then tries again, with the constant's value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, _I8, size.literal_value)
        memory.align = _CACHE_LINE
        return builder.ptrtoint(memory, _I64)

    return types.int64(size), emit


@intrinsic
def read_ahead(_: Any, lanes: Any, at: Any) -> Any:
    """Start to load a word that lies some way past `at`. The CPU's own prefetcher stops at the end of each page."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        call.prefetch(0, call.arguments[1], WORD)

    return types.void(lanes, types.int64), emit


@intrinsic
def copy_word(_: Any, target: Any, source: Any, at: Any) -> Any:
    """Copy the WORD lanes from `at` to the same places of `target`."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        at = call.arguments[2]
        call.store(0, at, call.load(1, at, WORD))

    return types.void(target, source, types.int64), emit


@intrinsic
def differing_lanes(_: Any, old: Any, new: Any, at: Any) -> Any:
    """A flag for each of the WORD lanes from `at` that differs."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        at = call.arguments[2]
        return call.flags("!=", call.load(0, at, WORD), call.load(1, at, WORD))

    return types.int64(old, new, types.int64), emit


@intrinsic
def count_at_most(_: Any, numbers: Any, at: Any, limit: Any) -> Any:
    """How many of the 16 items from `at` of an int16 array are at most `limit`."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        _, at, limit = call.arguments
        is_above = builder.icmp_signed(">", call.load(0, at, 16), call.splat(limit, _I16, 16))
        return builder.sub(_I64(16), builder.ctpop(builder.zext(builder.bitcast(is_above, _I16), _I64)))

    return types.int64(numbers, types.int64, types.int64), emit


@intrinsic
def split_levels(_: Any, lanes: Any, at: Any, scale: Any, planes: Any, word: Any) -> Any:
    """Write the levels of the WORD lanes from `at` to `planes`, as PLANES words of flags: one for each bit of a level.

    `scale` is (exponent shift, exponent mask, base). `planes` is int64, with PLANES items for each word.
    """

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        _, at, scale, _, word = call.arguments
        shift, mask, base = cgutils.unpack_tuple(builder, scale)
        target = builder.bitcast(call.pointer(3, builder.mul(word, _I64(PLANES)), PLANES), _I32.as_pointer())
        count = WORD // 2  # half a word of levels fills an AVX2 register, whose flags then go straight to memory
        small = ir.VectorType(_I8, count)
        halves = [call.load(0, builder.add(at, _I64(half * count)), count) for half in range(2)]
        for half, found in enumerate(halves):
            shifted = builder.lshr(found, call.splat(shift, call.lane_type(0), count))
            exponents = builder.and_(builder.trunc(shifted, small), call.splat(mask, _I8, count))
            above_base = call.llvm("usub.sat", exponents, call.splat(base, _I8, count))
            levels = call.llvm("uadd.sat", above_base, small([256 - LEVELS] * count))  # clamps the low four bits
            for bit in range(PLANES):
                is_set = builder.icmp_unsigned("!=", builder.and_(levels, small([1 << bit] * count)), small(None))
                builder.store(builder.bitcast(is_set, _I32), builder.gep(target, [_I64(2 * bit + half)]))

    return types.void(lanes, types.int64, types.UniTuple(types.int64, 3), planes, types.int64), emit


@intrinsic
def lanes_at_level(_: Any, planes: Any, word: Any, level: Any) -> Any:
    """A flag for each lane of a word that has this level. `planes` is from `split_levels`."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        _, word, level = call.arguments
        found = call.load(0, builder.mul(word, _I64(PLANES)), PLANES)
        bits = builder.and_(call.splat(level, _I64, PLANES), found.type([1 << bit for bit in range(PLANES)]))
        is_clear = builder.sext(builder.icmp_unsigned("==", bits, found.type(None)), found.type)
        signature = ir.FunctionType(_I64, [found.type])
        and_all = cgutils.get_or_insert_function(builder.module, signature, f"llvm.vector.reduce.and.v{PLANES}i64")
        return builder.call(and_all, [builder.xor(found, is_clear)])

    return types.int64(planes, types.int64, types.int64), emit


@intrinsic
def tally_word(_: Any, planes: Any, tallies: Any, word: Any) -> Any:
    """Make row `word` + 1 of `tallies` the row before it, plus the number of this word's lanes at each level.

    `planes` is from `split_levels`. `tallies` is int16, with rows of LEVELS items.
    """

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        word = call.arguments[2]
        first = builder.mul(word, _I64(PLANES))
        planes = [builder.bitcast(call.load(0, builder.add(first, _I64(bit)), 1), _I64) for bit in range(PLANES)]
        row = builder.mul(word, _I64(LEVELS))
        call.store(1, builder.add(row, _I64(LEVELS)), builder.add(call.load(1, row, LEVELS), _histogram(call, planes)))

    return types.void(planes, tallies, types.int64), emit


def _histogram(call: _IntrinsicCall, planes: list[Any]) -> Any:
    """Count the lanes at each level, as 16 uint16. A level's lanes are an AND of the planes, some of them inverted.

    Each round counts every fourth level, so that shifts alone put the counts in order.
    """
    builder = call.builder
    four_words = ir.VectorType(_I64, 4)
    counts = four_words(None)
    for first in range(4):
        members = four_words([-1] * 4)
        for bit in reversed(range(PLANES)):  # the rounds share the high bits, so LLVM does those once
            inverted_where_clear = four_words([0 if level >> bit & 1 else -1 for level in range(first, LEVELS, 4)])
            members = builder.and_(members, builder.xor(call.splat(planes[bit], _I64, 4), inverted_where_clear))
        counts = builder.or_(counts, builder.shl(call.llvm("ctpop", members), four_words([16 * first] * 4)))
    return builder.bitcast(counts, ir.VectorType(_I16, LEVELS))
