"""Finding where a conversion of tensors takes each element from, without running it on any values.

The conversion runs on the meta device. A result that is a view of an input says by its strides where it comes from.
For one that was joined or copied, a few of its elements are followed back through those copies.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from p2psync.codec.dtypes import Array
from p2psync.tensors.rearranging.name_map import BoxPair, NameMap, Piece, Shape

Conversion = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

_RESHAPES = (torch.Tensor.reshape, torch.Tensor.flatten)  # which copy if no view will do


class Traced(NamedTuple):
    """What a conversion does. In `names`, its inputs are the live tensors, and its results the stored ones."""

    names: NameMap
    shapes: dict[str, Shape]  # of all its results
    computed: list[str]  # the results that are more than their inputs' elements in other places


def trace(convert: Conversion, shapes: Mapping[str, Shape]) -> Traced:
    """Runs `convert` on inputs of these shapes. What it raises passes through."""
    inputs = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    recorder = _CopyRecorder(inputs)
    with recorder:
        results = convert(dict(inputs))
    renames = {}
    pieces: list[Piece] = []
    computed = []
    for name, result in results.items():
        source = recorder.input_behind(result)
        if source is not None and result.shape == shapes[source] and result.is_contiguous():
            renames[source] = name
            continue
        try:
            pieces += [Piece(source, name, boxes) for source, boxes in _boxes_of(result, recorder)]
        except _NotRearrangedError:
            computed.append(name)
    result_shapes = {name: tuple(result.shape) for name, result in results.items()}
    return Traced(NameMap.of(renames, pieces, shapes, result_shapes), result_shapes, computed)


class _NotRearrangedError(Exception):
    """A result is not made of boxes of the inputs."""


class _Joined(NamedTuple):
    """Memory that was filled with some parts, end to end along one axis."""

    memory: torch.Tensor  # contiguous. Holding it keeps its key from being used again
    parts: Sequence[torch.Tensor]
    axis: int


class _CopyRecorder(TorchFunctionMode):
    """Notes what each copy in a conversion is made of, and afterwards follows elements back to the inputs."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self.names = list(inputs)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        self._numbers = {_memory_key(tensor): number for number, tensor in enumerate(inputs.values())}
        self._copies: dict[int, _Joined] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.contiguous:
            return args[0]
        if func in (torch.cat, torch.stack):
            axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            return self._join([part.unsqueeze(axis) for part in args[0]] if func is torch.stack else args[0], axis)
        result = func(*args, **kwargs)
        if func in _RESHAPES and _memory_key(result) != _memory_key(args[0]):
            return self._join([args[0]], 0).view(result.shape)
        return result

    def input_behind(self, tensor: torch.Tensor) -> str | None:
        """Returns the name of the input of which this is a view, if it is one."""
        number = self._numbers.get(_memory_key(tensor))
        return None if number is None else self.names[number]

    def origins(self, tensor: torch.Tensor, indices: Array) -> tuple[Array, Array]:
        """For each row of indices into `tensor`, returns the number of an input, and the flat index within that."""
        offsets: Array = int(tensor.storage_offset()) + indices @ np.array(tensor.stride(), np.int64)
        key = _memory_key(tensor)
        if key in self._numbers:
            return np.full(len(offsets), self._numbers[key]), offsets
        if key not in self._copies:
            raise _NotRearrangedError
        memory, parts, axis = self._copies[key]
        in_memory = np.stack(np.unravel_index(offsets, memory.shape), axis=1)
        starts = np.cumsum([0, *(part.shape[axis] for part in parts)])
        owners = np.searchsorted(starts, in_memory[:, axis], "right") - 1
        in_memory[:, axis] -= starts[owners]
        inputs = np.empty_like(offsets)
        for owner in np.unique(owners).tolist():
            is_own = owners == owner
            inputs[is_own], offsets[is_own] = self.origins(parts[owner], in_memory[is_own])
        return inputs, offsets

    def _join(self, parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        axis %= parts[0].ndim
        others = {(*part.shape[:axis], 0, *part.shape[axis + 1 :]) for part in parts}
        if len(others) > 1:
            raise ValueError("tensors that are to be joined differ in shape")
        shape = list(others.pop())
        shape[axis] = sum(part.shape[axis] for part in parts)
        memory = torch.empty(shape, device="meta")
        self._copies[_memory_key(memory)] = _Joined(memory, list(parts), axis)
        return memory


def _memory_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # a meta tensor has no address


def _boxes_of(result: torch.Tensor, recorder: _CopyRecorder) -> list[tuple[str, BoxPair]]:
    """Cuts a result into boxes that each come from one input, and returns them with that input's name."""
    if not result.numel() or not result.ndim:
        raise _NotRearrangedError
    source = recorder.input_behind(result)
    if source is not None:
        whole = tuple(map(range, result.shape))
        return [(source, _box_pair(recorder.shapes[source], int(result.storage_offset()), result.stride(), whole))]

    boxes = list(product(*(_regular_runs(result, axis, recorder) for axis in range(result.ndim))))
    probes = np.array([_probes_of(box) for box in boxes], np.int64)
    origins = recorder.origins(result, probes.reshape(-1, result.ndim))
    inputs, offsets = (each.reshape(len(boxes), -1) for each in origins)
    steps = offsets[:, 1 : 1 + result.ndim] - offsets[:, :1]
    # Each box must be what its first element and those steps say, at its middle and its end too.
    strides = np.array([[run.step for run in box] for box in boxes])
    expected = offsets[:, :1] + ((probes - probes[:, :1]) // strides[:, None] * steps[:, None]).sum(axis=2)
    if (inputs != inputs[:, :1]).any() or (offsets != expected).any():
        raise _NotRearrangedError
    sources = [recorder.names[number] for number in inputs[:, 0].tolist()]
    found = zip(sources, offsets[:, 0].tolist(), steps.tolist(), boxes, strict=True)
    return [(name, _box_pair(recorder.shapes[name], offset, tuple(step), box)) for name, offset, step, box in found]


def _probes_of(box: tuple[range, ...]) -> list[list[int]]:
    """Returns the indices of a box's first element, of the next along each axis, and of its middle and its last."""
    first = [run[0] for run in box]
    neighbours = [[*first[:axis], run[:2][-1], *first[axis + 1 :]] for axis, run in enumerate(box)]
    return [first, *neighbours, [run[len(run) // 2] for run in box], [run[-1] for run in box]]


def _regular_runs(result: torch.Tensor, axis: int, recorder: _CopyRecorder) -> list[range]:
    """Cuts an axis into the fewest ranges along which the origins advance in equal steps through one input."""
    line = np.zeros((result.shape[axis], result.ndim), np.int64)
    line[:, axis] = np.arange(len(line))
    inputs, offsets = recorder.origins(result, line)
    whole = range(len(line))
    plain = list(_runs_within(whole, inputs, offsets))
    interleaved = [*_runs_within(whole[::2], inputs, offsets), *_runs_within(whole[1::2], inputs, offsets)]
    return min(plain, interleaved, key=len)


def _runs_within(indices: range, inputs: Array, offsets: Array) -> Iterator[range]:
    steps = np.where(np.diff(inputs[indices]) == 0, np.diff(offsets[indices]), 0)  # from each element to the next
    first = 0
    while first < len(indices):
        ahead = steps[first:]
        is_break = (ahead <= 0) | (ahead != ahead[:1])
        last = first + (int(is_break.argmax()) if is_break.any() else len(ahead))
        yield indices[first : last + 1]
        first = last + 1


@lru_cache(4096)  # a model's layers repeat the same boxes
def _box_pair(shape: Shape, offset: int, steps: tuple[int, ...], box: tuple[range, ...]) -> BoxPair:
    """Finds the box of an input that starts at a flat `offset`, and advances by `steps` along the axes of `box`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    starts = [offset // stride % size for stride, size in zip(strides, shape, strict=True)]
    in_input = [range(start, start + 1) for start in starts]
    axes: list[int | None] = []
    for run, step in zip(box, steps, strict=True):
        if len(run) == 1:
            axes.append(None)
            continue
        axis = next((axis for axis, stride in enumerate(strides) if stride <= step), None)
        if axis is None or axis in axes or step % strides[axis]:
            raise _NotRearrangedError
        jump = step // strides[axis]
        in_input[axis] = range(starts[axis], starts[axis] + len(run) * jump, jump)
        if in_input[axis][-1] >= shape[axis]:
            raise _NotRearrangedError
        axes.append(axis)
    return BoxPair(tuple(in_input), box, tuple(axes))
