"""The formats that p2psync is compared with.

Only Fireworks' is its makers' code. The others are written here from their makers' descriptions, in vectorised numpy,
so their speeds show what the format costs in numpy on a CPU and not what the makers' systems achieve.
"""

import hashlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import zstandard

import p2psync
from p2psync.codec.dtypes import Array
from p2psync.tensors.views import bytes_of
from simulations.bench.steps import State, copy_into


class Format(NamedTuple):
    """A way to encode a step and to apply the result, which the benchmarks compare with the others."""

    name: str
    encode: Callable[[State, State], Any]  # to bytes, arrays or tensors, in lists or tuples
    apply: Callable[[State, Any], object]
    check: str = "none"  # what a receiver verifies


def size_of(patch: Any) -> int:
    """Counts and lengths are left out, which flatters the formats written here."""
    if isinstance(patch, list | tuple):
        return sum(map(size_of, patch))
    return len(patch) if isinstance(patch, bytes) else getattr(patch, "nbytes", 0)


def all_formats() -> list[Format]:
    formats = [
        Format(
            "dense",
            lambda _, new: list(new.values()),
            lambda to, patch: copy_into(to, dict(zip(to, patch, strict=True))),
        ),
        _by_tensor("int32 position and value", _positions_encode, _positions_apply),
        _by_tensor("SparrowRL", _sparrow_encode, _sparrow_apply),
        Format("PULSE", _pulse_encode, _pulse_apply, "SHA-256"),
        _by_tensor("slime", _slime_encode, _slime_apply),
        _by_tensor("NeMo-RL", _nemo_encode, _nemo_apply),
    ]
    if importlib.util.find_spec("fireworks_delta_compression"):
        formats.append(Format("Fireworks arc_v3", _fireworks_encode, _fireworks_apply, "checksum"))
    return [
        *formats,
        Format("p2psync fast", lambda old, new: p2psync.diff(old, new, codec="fast"), p2psync.apply, "BLAKE3"),
        Format("p2psync small", p2psync.diff, p2psync.apply, "BLAKE3"),
    ]


def lanes_of(state: State) -> list[Array]:
    return [bytes_of(tensor).view(np.uint16) for tensor in state.values()]


def changes_between(old: State, new: State) -> Iterator[tuple[Array, Array]]:
    for before, after in zip(lanes_of(old), lanes_of(new), strict=True):
        positions = np.flatnonzero(before != after)
        yield positions, after[positions]


def scatter_and_hash(state: State, changes: list[tuple[Array, Array]]) -> bytes:
    """The baseline for `apply`: it decodes nothing."""
    digest = hashlib.sha256()
    for lanes, (positions, values) in zip(lanes_of(state), changes, strict=True):
        lanes[positions] = values
        digest.update(lanes.data)
    return digest.digest()


def _by_tensor(name: str, encode: Callable[[Array, Array], Any], apply: Callable[[Array, Any], None]) -> Format:
    return Format(
        name,
        lambda old, new: list(map(encode, lanes_of(old), lanes_of(new))),
        lambda state, patch: list(map(apply, lanes_of(state), patch)),
    )


def _positions_encode(old: Array, new: Array) -> tuple[Array, Array]:
    positions = np.flatnonzero(old != new)
    return positions.astype(np.int32), new[positions]


def _positions_apply(lanes: Array, patch: tuple[Array, Array]) -> None:
    lanes[patch[0]] = patch[1]


def _sparrow_encode(old: Array, new: Array) -> tuple[Array, Array]:
    """LEB128 gaps, and the new values."""
    positions = np.flatnonzero(old != new)
    gaps = np.diff(positions, prepend=0)
    shifted = gaps[:, None] >> 7 * np.arange(max(-(-int(gaps.max(initial=0)).bit_length() // 7), 1))
    is_used = shifted > 0
    is_used[:, 0] = True
    return (shifted & 127 | (shifted > 127) << 7)[is_used].astype(np.uint8), new[positions]


def _sparrow_apply(lanes: Array, patch: tuple[Array, Array]) -> None:
    coded, values = patch
    ends = np.flatnonzero(coded < 128)
    lengths = np.diff(ends, prepend=-1)
    gaps = coded[ends].astype(np.int64)
    for back in range(1, lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > back)
        gaps[longer] = gaps[longer] << 7 | coded[ends[longer] - back] & 127
    lanes[np.cumsum(gaps)] = values


def _narrowed(numbers: Array, smallest: type[np.unsignedinteger[Any]]) -> Array:
    return numbers.astype(smallest if numbers.max(initial=0) <= np.iinfo(smallest).max else np.uint32)


def _row_length(state: State) -> list[int]:
    return [tensor.shape[-1] if tensor.dim() else 1 for tensor in state.values()]


def _pulse_encode(old: State, new: State) -> tuple[bytes, bytes, list[list[tuple[Any, int]]]]:
    """Row steps, column steps that restart with each row, and new values, in one zstd frame."""
    arrays = []
    digest = hashlib.sha256()
    for (positions, values), lanes, width in zip(
        changes_between(old, new), lanes_of(new), _row_length(new), strict=True
    ):
        digest.update(lanes.data)
        rows = positions // width
        columns = positions - rows * width
        row_steps = np.diff(rows, prepend=0)
        column_steps = np.where(row_steps, columns, np.diff(columns, prepend=0))
        arrays.append([_narrowed(row_steps, np.uint8), _narrowed(column_steps, np.uint16), values])
    frame = zstandard.compress(b"".join(array.data for triple in arrays for array in triple), 1)
    return frame, digest.digest(), [[(array.dtype, len(array)) for array in triple] for triple in arrays]


def _pulse_apply(state: State, patch: tuple[bytes, bytes, list[list[tuple[Any, int]]]]) -> None:
    frame, digest, layouts = patch
    data = zstandard.decompress(frame)
    at = 0
    changes = []
    for layout, width in zip(layouts, _row_length(state), strict=True):
        arrays = []
        for dtype, count in layout:
            arrays.append(np.frombuffer(data, dtype, count, at))
            at += arrays[-1].nbytes
        row_steps, column_steps, values = arrays
        running = np.cumsum(column_steps, dtype=np.int64)
        before_row = np.maximum.accumulate(np.where(row_steps, running - column_steps, 0))
        changes.append((np.cumsum(row_steps, dtype=np.int64) * width + running - before_row, values))
    if scatter_and_hash(state, changes) != digest:
        raise ValueError("PULSE's hash does not match")


def _slime_encode(old: Array, new: Array) -> bytes:
    """The XOR of whole tensors, through zstd."""
    return zstandard.compress((old ^ new).data, 1)


def _slime_apply(lanes: Array, patch: bytes) -> None:
    lanes ^= np.frombuffer(zstandard.decompress(patch), np.uint16)


def _nemo_encode(old: Array, new: Array) -> tuple[bytes, bytes, Any]:
    """Gaps less one, and the XOR at those places, each through zstd."""
    positions = np.flatnonzero(old != new)
    gaps = _narrowed(np.diff(positions, prepend=-1) - 1, np.uint16)
    flipped = old[positions] ^ new[positions]
    return zstandard.compress(gaps.tobytes(), 1), zstandard.compress(flipped.tobytes(), 1), gaps.dtype


def _nemo_apply(lanes: Array, patch: tuple[bytes, bytes, Any]) -> None:
    gaps = np.frombuffer(zstandard.decompress(patch[0]), patch[2])
    lanes[np.cumsum(gaps.astype(np.int64) + 1) - 1] ^= np.frombuffer(zstandard.decompress(patch[1]), np.uint16)


def _fireworks_encode(old: State, new: State) -> list[Any]:
    compress = importlib.import_module("fireworks_delta_compression").delta_compress
    return [compress(src=old[name], dst=new[name], compression_format="arc_v3") for name in new]


def _fireworks_apply(state: State, patch: list[Any]) -> None:
    decompress = importlib.import_module("fireworks_delta_compression").delta_decompress
    for tensor, (coded, checksum) in zip(state.values(), patch, strict=True):
        tensor.copy_(decompress(src=tensor, compressed_diff=coded, checksum=checksum, compression_format="arc_v3"))
