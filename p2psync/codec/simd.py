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

_I8 = ir.IntType(8)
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
def differing_lanes(_: Any, old: Any, new: Any, at: Any) -> Any:
    """A flag for each of the WORD lanes from `at` that differs."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        at = call.arguments[2]
        return call.flags("!=", call.load(0, at, WORD), call.load(1, at, WORD))

    return types.int64(old, new, types.int64), emit


@intrinsic
def lanes_at_level(_: Any, levels: Any, word: Any, level: Any) -> Any:
    """A flag for each lane of a word that has this level."""

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        found = call.load(0, call.builder.mul(call.arguments[1], _I64(WORD)), WORD)
        return call.flags("==", found, call.splat(call.arguments[2], _I8, WORD))

    return types.int64(levels, types.int64, types.int64), emit


@intrinsic
def tally_levels(_: Any, lanes: Any, at: Any, scale: Any, levels: Any, tallies: Any, first: Any, words: Any) -> Any:
    """Read `words` words of lanes from `at`, and fill `levels` and `tallies` from word `first` on.

    `scale` is (exponent shift, exponent mask, base). `levels` gets a byte for each lane. Row w + 1 of `tallies`
    becomes row w plus the number of lanes at each level in word w.
    """

    def emit(*site: Any) -> Any:
        call = _IntrinsicCall(*site)
        builder = call.builder
        _, at, scale, _, _, first, words = call.arguments
        shift, mask, base = (builder.extract_value(scale, field) for field in range(3))
        small = ir.VectorType(_I8, WORD)
        shifts = call.splat(shift, call.lane_type(0), WORD)
        masks = call.splat(mask, _I8, WORD)
        bases = call.splat(base, _I8, WORD)
        running = cgutils.alloca_once_value(builder, call.load(4, builder.mul(first, _I64(LEVELS)), LEVELS))
        with cgutils.for_range(builder, words) as loop:
            word = builder.add(first, loop.index)
            start = builder.add(at, builder.mul(loop.index, _I64(WORD)))
            call.prefetch(0, start, WORD)  # the next tile then loads while this one's changes are worked on
            found = call.load(0, start, WORD)
            exponents = builder.and_(builder.trunc(builder.lshr(found, shifts), small), masks)
            found_levels = call.llvm("umin", call.llvm("usub.sat", exponents, bases), small([LEVELS - 1] * WORD))
            call.store(3, builder.mul(word, _I64(WORD)), found_levels)
            builder.store(builder.add(builder.load(running), _histogram(call, found_levels)), running)
            call.store(4, builder.mul(builder.add(word, _I64(1)), _I64(LEVELS)), builder.load(running))

    scale_type = types.UniTuple(types.int64, 3)
    return types.void(lanes, types.int64, scale_type, levels, tallies, types.int64, types.int64), emit


def _histogram(call: _IntrinsicCall, levels: Any) -> Any:
    """Count all 16 levels at once: each bit of a level gives a word of flags, and a level is an AND of four words."""
    builder = call.builder
    wide = ir.VectorType(_I64, LEVELS)
    members = wide([-1] * LEVELS)
    for bit in range(4):
        plane = call.flags("!=", builder.and_(levels, levels.type([1 << bit] * WORD)), levels.type(None))
        inverted_where_clear = wide([0 if level >> bit & 1 else -1 for level in range(LEVELS)])
        members = builder.and_(members, builder.xor(call.splat(plane, _I64, LEVELS), inverted_where_clear))
    return builder.trunc(call.llvm("ctpop", members), ir.VectorType(_I32, LEVELS))
