"""Finding where a checkpoint's tensors lie in a model's parameters, so that changes can be written straight there.

The model's own `load_weights` knows: it renames, fuses and shards. It is run once with its copies held back, and each
is noted. vLLM's sparse loader stages a whole tensor for each name, so its cost follows the model, not the change.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from p2psync.tensors.views import as_integers
from p2psync.tensors.writing.fused import ParameterSlice, SliceWrite, SparseChanges, write_slices

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]
TensorUpdate = torch.Tensor | list[SparseChanges]  # all of a tensor on the host, or each version's changes in turn

_PADDING = (torch.ops.aten.fill_.Scalar, torch.ops.aten.fill_.Tensor, torch.ops.aten.zero_.default)


class NotPlainError(Exception):
    """The parameters are more than copies of parts of the checkpoint."""


class Placement:
    """For each tensor of a checkpoint, the slices of one worker's parameters that hold it.

    The weight-transfer engine makes one after the first load, and writes later versions through it while `is_valid`.
    """

    def __init__(self, model: torch.nn.Module, load: Loader, loaded: Mapping[str, torch.Tensor]) -> None:
        """Traces `load`, and raises `NotPlainError` unless the parameters are plain copies.

        The model must hold `loaded`, whose tensors are contiguous and each have a storage of their own.
        """
        self._model = model
        self._addresses = _addresses(model)
        with torch.no_grad(), _LoadTracer(model, loaded) as tracer:
            load(loaded.items())
        self._slices = tracer.slices
        reached = {_storage(each.target) for slices in self._slices.values() for each in slices}
        for name, parameter in model.named_parameters():
            if parameter.numel() and _storage(parameter) not in reached:
                raise NotPlainError(f"{name!r} is not copied from the checkpoint")
        for name, slices in self._slices.items():
            for each in slices:
                if not each.holds(as_integers(loaded[name])):
                    raise NotPlainError(f"{name!r} is altered after it is loaded")
        if not self.is_valid():
            raise NotPlainError("loading replaces parameters")

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def is_valid(self) -> bool:
        """Whether every parameter is still in the memory where it was traced."""
        return _addresses(self._model) == self._addresses

    def write(self, updates: Mapping[str, TensorUpdate], threads: int) -> None:
        """Writes the updates to these tensors of the checkpoint, and returns once that is done.

        Raises `NoRoomError` if the model's device runs out of memory.
        """
        writes: list[SliceWrite] = []
        for name, update in updates.items():
            for each in self._slices[name]:
                if isinstance(update, torch.Tensor):
                    writes += each.copies(as_integers(update))
                else:
                    writes += [write for changes in update for write in each.scatters(changes)]
        write_slices(writes, threads)


class _LoadTracer(TorchDispatchMode):
    """While a model loads, notes each copy from a checkpoint's tensor to a parameter, in place of making it.

    It raises `NotPlainError` for any other use of either, except taking a view and padding a parameter.
    """

    def __init__(self, model: torch.nn.Module, loaded: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slices: dict[str, list[ParameterSlice]] = {}
        self._loaded = loaded
        self._sources = {_storage(tensor): name for name, tensor in loaded.items()}
        self._targets = {_storage(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [_storage(each) for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        known = (self._sources.get(each) or self._targets.get(each) for each in storages)
        names = list(filter(None, known))
        is_index = func is torch.ops.aten._local_scalar_dense.default and not args[0].is_floating_point()
        if func.is_view or not names or (is_index and storages[0] in self._targets):  # as in a map of experts
            return func(*args, **kwargs or {})
        writes_parameter = storages[0] in self._targets
        is_copy = func is torch.ops.aten.copy_.default and writes_parameter and storages[1] in self._sources
        is_padding = func in _PADDING and writes_parameter and len(names) == 1
        if is_copy:
            self._note(self._sources[storages[1]], *args[:2])
        elif not is_padding:
            raise NotPlainError(f"{names[0]!r} goes through {func} as it is loaded")
        return args[0]

    def _note(self, name: str, target: torch.Tensor, source: torch.Tensor) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype) or source.dtype != self._loaded[name].dtype:
            raise NotPlainError(f"{name!r} is cast or repeated as it is loaded")
        offset = int(source.storage_offset() - self._loaded[name].storage_offset())
        found = ParameterSlice(as_integers(target), offset, source.stride())
        if found.source_axes_interleave():
            raise NotPlainError(f"{name!r} is read in overlapping parts as it is loaded")
        if target.numel():
            self.slices.setdefault(name, []).append(found)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # not its address, which tied tensors share


def _addresses(model: torch.nn.Module) -> list[int]:
    return [parameter.data_ptr() for parameter in model.parameters()]
