"""Describing tens of thousands of live tensors at once, with no Python call for each.

Every property is read in one `map` over all the tensors. What follows from names, dtypes and shapes alone is a
`Structure`, which is made once and reused. Where the tensors lie, and whether they can travel, is read on every call.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter, eq
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from p2psync.codec.dtypes import Array, ByteArray, frozen
from p2psync.codec.table import Table
from p2psync.errors import UsageError
from p2psync.tensors import device, views
from p2psync.tensors.partitioned import may_be_cut_up

_DTYPE = attrgetter("dtype")
_SHAPE = attrgetter("shape")


@lru_cache(1024)
def _shared(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns one tuple for all equal shapes, since a model's layers repeat a few."""
    return shape


class TableOrder(NamedTuple):
    """The table of some live tensors, which has them in order of name, and which live tensor each of its entries is."""

    table: Table
    numbers: Array  # int64: for each of `table.entries`, the number of the live tensor


class Structure:
    """The names, dtypes and shapes of some tensors, and their entries, in the order in which they were given.

    It holds no tensor, so it may be kept between calls and given to the next `DescribedTensors`. If that has this very
    object as its `structure`, then whatever the caller worked out from names, dtypes and shapes still holds.
    """

    def __init__(self, names: list[str], tensors: Sequence[torch.Tensor]) -> None:
        """Raises as `views.entry_for` does."""
        self.names = names
        self.entries = list(map(views.entry_for, names, tensors))  # of tied names too
        self.dtypes: list[torch.dtype] = list(map(_DTYPE, tensors))
        self.shapes: list[tuple[int, ...]] = list(map(_shared, map(tuple, map(_SHAPE, tensors))))
        self.sizes = frozen(np.array([entry.size for entry in self.entries], np.int64))  # in bytes
        self.has_complex = any(dtype.is_complex for dtype in set(self.dtypes))
        self._latest: TableOrder | None = None

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each name's place in `names`."""
        return {name: number for number, name in enumerate(self.names)}

    def fits(self, names: list[str], tensors: Sequence[torch.Tensor]) -> bool:
        if names != self.names or list(map(_DTYPE, tensors)) != self.dtypes:
            return False
        return all(map(eq, map(_SHAPE, tensors), self.shapes))

    def table_order(self, ties: dict[str, str], likely: Table | None) -> TableOrder:
        """Returns the table with these ties. It is `likely` if that is equal, and else the last one if that is."""
        order = self._latest
        if order is None or order.table.ties != ties:
            table = Table.reusing(likely, [entry for entry in self.entries if entry.name not in ties], ties)
            order = TableOrder(table, frozen(np.array([self.numbers[name] for name in table.tensors], np.int64)))
        elif likely is not None and likely.ties == ties and likely.entries == order.table.entries:
            order = TableOrder(likely, order.numbers)
        self._latest = order
        return order


class DescribedTensors:
    """Live tensors as they are during one call: their `structure`, their addresses and their ties.

    Every list and array has an element for each tensor, in the order given, and a tensor's *number* is its place there.
    While this object lives, so does the memory at `addresses`, even if another thread moves or casts the model. So keep
    only its `structure` between calls.

    - `tensors`: a plain one as it was given, and any other detached.
    - `addresses`: int64, of each one's first element, on its own device. That of an empty tensor means nothing.
    - `is_on_device`: bool.
    - `is_dense`: bool. Its memory holds just its bytes, in order, on whichever device.
    - `is_plain`: bool. It is dense and on the host, so kernels can reach it by its address.
    """

    def __init__(self, names: list[str], tensors: list[Any], earlier: Iterable[Structure | None] = ()) -> None:
        """Raises as `views.entry_for` does, so a DTensor must come as its shard. `earlier` are structures to reuse."""
        self._earlier = list(filter(None, earlier))
        try:
            self._read(names, tensors)
        except (UsageError, TypeError, ValueError, RuntimeError):
            # Either a tensor cannot travel, and this says which and why, or another thread moved one meanwhile.
            for name, tensor in zip(names, tensors, strict=True):
                views.entry_for(name, tensor)
            self._read(names, [tensor.detach() for tensor in tensors])

    @classmethod
    def of(cls, live: Mapping[str, Any], earlier: Iterable[Structure | None] = ()) -> "DescribedTensors":
        """Describes a mapping. A lazy one is asked for each tensor once."""
        stored = live if type(live) is dict else dict(live.items())
        return cls(list(stored), list(stored.values()), earlier)

    @cached_property
    def devices(self) -> list[torch.device]:
        if not self.is_on_device.any():
            return [torch.device("cpu")] * len(self.tensors)
        return list(map(attrgetter("device"), self.tensors))

    @cached_property
    def ties(self) -> dict[int, int]:
        """For each tensor that is the same view of the same memory as an earlier one, the number of the first such."""
        filled = np.flatnonzero(self.structure.sizes)
        ordered = np.sort(self.addresses[filled])
        shared = ordered[1:][ordered[1:] == ordered[:-1]]
        firsts: dict[Hashable, int] = {}
        ties = {}
        for number in filled[np.isin(self.addresses[filled], shared)].tolist():
            first = firsts.setdefault(views.memory_of(self.tensors[number]), number)
            if first != number:
                ties[number] = first
        return ties

    def table_order(self, likely: Table | None = None) -> TableOrder:
        """Returns the tensors' table, as `views.table_of` does, and the number of the tensor behind each entry."""
        names = self.structure.names
        return self.structure.table_order({names[alias]: names[first] for alias, first in self.ties.items()}, likely)

    def bytes_of(self, number: int) -> ByteArray:
        """Returns a tensor's bytes as `views.bytes_of` does. The array keeps them alive."""
        size = int(self.structure.sizes[number])
        if not size:
            return np.empty(0, np.uint8)
        if not self.is_plain[number]:
            return views.bytes_of(self.tensors[number])
        interface = {"version": 3, "data": (int(self.addresses[number]), False), "typestr": "|u1", "shape": (size,)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self._storages[number]))

    def _read(self, names: list[str], given: list[Any]) -> None:
        """Sets every field, or raises.

        The storages are taken first and the addresses last. If each address then lies in its storage, no tensor was
        moved in between, and all that was read describes the memory that is held.
        """
        _check_kinds(names, given)
        self._storages = list(map(torch.Tensor.untyped_storage, given))
        self.is_on_device = _flags(device.is_on_device, given)
        self.is_dense = _flags(torch.Tensor.is_contiguous, given) & ~_flags(torch.Tensor.is_neg, given)
        fitting = (structure for structure in self._earlier if structure.fits(names, given))
        self.structure = next(fitting, None) or Structure(names, given)
        if self.structure.has_complex:
            self.is_dense &= ~_flags(torch.Tensor.is_conj, given)
        self.is_plain = self.is_dense & ~self.is_on_device
        self.tensors: list[torch.Tensor] = _with_some_detached(given, ~self.is_plain)
        self.addresses = _integers(torch.Tensor.data_ptr, self.tensors)
        self._check_memory()

    def _check_memory(self) -> None:
        """Raises unless each tensor's values lie within its storage."""
        names = self.structure.names
        for number in np.flatnonzero(~self.is_dense).tolist():  # how far these reach depends on their strides
            views.entry_for(names[number], self.tensors[number])
        starts = _integers(torch.UntypedStorage.data_ptr, self._storages)
        ends = starts + _integers(torch.UntypedStorage.nbytes, self._storages)
        reached = self.addresses + np.where(self.is_dense, self.structure.sizes, 1)
        is_within = (starts > 0) & (starts <= self.addresses) & (reached <= ends)
        is_sound = is_within | (self.structure.sizes == 0)
        if self.is_on_device.any():
            is_sound &= ~_flags(attrgetter("is_meta"), self.tensors)
        if not is_sound.all():
            raise UsageError(f"{names[is_sound.argmin()]!r} has no memory that holds its values: pass plain tensors")


def _check_kinds(names: list[str], tensors: list[Any]) -> None:
    """Makes the checks of `views.entry_for` that go by a value's type, and by the attributes that were set on it."""
    kinds = set(map(type, tensors))
    if all(issubclass(kind, torch.Tensor) and not hasattr(kind, views.WRAPPER_MARK) for kind in kinds):
        marks = set[str]().union(*map(vars, tensors))
        if views.WRAPPER_MARK not in marks and not may_be_cut_up(kinds, marks):
            return
    for name, tensor in zip(names, tensors, strict=True):
        views.entry_for(name, tensor)


def _with_some_detached(tensors: list[Any], is_chosen: Array) -> list[torch.Tensor]:
    if is_chosen.all():
        return list(map(torch.Tensor.detach, tensors))
    result = tensors.copy()
    for number in np.flatnonzero(is_chosen).tolist():
        result[number] = tensors[number].detach()
    return result


def _flags(read: Callable[[Any], bool], values: list[Any]) -> Array:
    return np.frombuffer(bytearray(map(read, values)), np.bool_)


def _integers(read: Callable[[Any], int], values: list[Any]) -> Array:
    return np.fromiter(map(read, values), np.int64, len(values))
