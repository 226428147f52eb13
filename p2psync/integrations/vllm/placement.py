"""Where a checkpoint's weights lie in a model's parameters, so that changes can be written straight there.

The model's own `load_weights` knows: it renames, fuses and shards. It is run once with its copies held back, and each
is noted. vLLM's sparse loader stages a whole tensor for each name, so its cost follows the model, not the change.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from p2psync.tensors.views import as_integers

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

_PADDING = (torch.ops.aten.fill_.Scalar, torch.ops.aten.fill_.Tensor, torch.ops.aten.zero_.default)


class NotPlainError(Exception):
    """The parameters are more than copies of parts of the checkpoint."""


class Piece(NamedTuple):
    """A part of a parameter, and the part of a checkpoint's tensor, of the same shape, that it holds."""

    held: torch.Tensor  # as integers, like all values here, which keeps every NaN as it is
    offset: int
    strides: tuple[int, ...]

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.held.shape, self.strides, whole.storage_offset() + self.offset)

    def scatter(self, indices: torch.Tensor, values: torch.Tensor, whole_length: int) -> None:
        """`indices` count through the whole tensor."""
        shape = self.held.shape
        own_strides = self.held.stride()
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, own_strides, strict=True))
        if not (self.held.numel() == whole_length and self.strides == own_strides):
            rest = indices - self.offset
            indices = torch.zeros_like(indices)
            is_inside = rest >= 0
            for stride, size, own_stride in _outermost_first(self):
                steps = rest // stride
                is_inside &= steps < size
                rest = rest - steps * stride
                indices = indices + steps * own_stride
            is_inside &= rest == 0
            indices = indices[is_inside]
            values = values[is_inside]
        self.held.as_strided([reach], [1]).index_copy_(0, indices, values)


class Placement:
    def __init__(self, model: torch.nn.Module, load: Loader, loaded: Mapping[str, torch.Tensor]) -> None:
        """The model must hold `loaded`, whose tensors are contiguous and each have a storage of their own."""
        self._model = model
        self._addresses = _addresses(model)
        with torch.no_grad(), _Tracer(model, loaded) as tracer:
            load(loaded.items())
        self._pieces = tracer.pieces
        self._lengths = {name: tensor.numel() for name, tensor in loaded.items()}
        reached = {_storage(piece.held) for pieces in self._pieces.values() for piece in pieces}
        if missed := [
            name for name, each in model.named_parameters() if each.numel() and _storage(each) not in reached
        ]:
            raise NotPlainError(f"{missed[0]!r} is not copied from the checkpoint")
        for name, pieces in self._pieces.items():
            for piece in pieces:
                if not torch.equal(piece.held, piece.part_of(as_integers(loaded[name])).to(piece.held.device)):
                    raise NotPlainError(f"{name!r} is altered after it is loaded")
        if not self.is_valid():
            raise NotPlainError("loading replaces parameters")

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def is_valid(self) -> bool:
        return _addresses(self._model) == self._addresses

    def copy(self, name: str, whole: torch.Tensor) -> None:
        for piece in self._pieces[name]:
            piece.held.copy_(piece.part_of(as_integers(whole)))

    def scatter(self, name: str, indices: torch.Tensor, values: torch.Tensor) -> None:
        """Flat indices, none twice, and their values as integers. Only they cross to the model's device."""
        for piece in self._pieces[name]:
            device = piece.held.device
            piece.scatter(indices.to(device), values.view(piece.held.dtype).to(device), self._lengths[name])


class _Tracer(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, loaded: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pieces: dict[str, list[Piece]] = {}
        self._loaded = loaded
        self._sources = {_storage(tensor): name for name, tensor in loaded.items()}
        self._targets = {_storage(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [_storage(each) for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        names = [name for each in storages if (name := self._sources.get(each) or self._targets.get(each))]
        if func.is_view or not names:
            return func(*args, **kwargs or {})
        if func is torch.ops.aten.copy_.default and storages[0] in self._targets and storages[1] in self._sources:
            self._note(self._sources[storages[1]], *args[:2])
        elif func not in _PADDING or storages[0] not in self._targets or len(names) > 1:
            raise NotPlainError(f"{names[0]!r} goes through {func} as it is loaded")
        return args[0]

    def _note(self, name: str, target: torch.Tensor, source: torch.Tensor) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype) or source.dtype != self._loaded[name].dtype:
            raise NotPlainError(f"{name!r} is cast or repeated as it is loaded")
        offset = int(source.storage_offset() - self._loaded[name].storage_offset())
        piece = Piece(as_integers(target), offset, source.stride())
        reach = 0
        for stride, size, _ in reversed(_outermost_first(piece)):
            if stride <= reach:
                raise NotPlainError(f"{name!r} is read in overlapping parts as it is loaded")
            reach += (size - 1) * stride
        if target.numel():
            self.pieces.setdefault(name, []).append(piece)


def _outermost_first(piece: Piece) -> list[tuple[int, int, int]]:
    """For each axis: its stride in the checkpoint, its size, and its stride in the parameter."""
    axes = zip(piece.strides, piece.held.shape, piece.held.stride(), strict=True)
    return sorted((axis for axis in axes if axis[1] > 1), reverse=True)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # not its address, which tied tensors share


def _addresses(model: torch.nn.Module) -> list[int]:
    return [parameter.data_ptr() for parameter in model.parameters()]
