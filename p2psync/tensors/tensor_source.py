"""Live tensors as weights that the codec can read."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from weakref import WeakSet

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.rows import START, address_of
from p2psync.codec.table import Entry, Table
from p2psync.tensors import views
from p2psync.tensors.described import DescribedTensors, Structure
from p2psync.tensors.partitioned import check_gathered

# `diff` and `apply` are functions, with no object to keep a table in from one call to the next. These hold no tensor.
_recent_structures: deque[Structure] = deque(maxlen=2)
_checked_tables: WeakSet[Table] = WeakSet()


class TensorSource:
    """A mapping of tensors, and any side files, as a `Source` that the codec reads by segment from any thread.

    It keeps the tensors alive. Plain ones are read in their own memory, and others from a copy on the host.
    `numbers` has, for each of the table's tensors, its number in `described`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        files: Mapping[Entry, bytes] | None = None,
        likely_table: Table | None = None,
        copies_devices: bool = True,
    ) -> None:
        """Without `copies_devices`, the caller deals with tensors on a device: their segments must not be read here."""
        recent = _recent_structures.copy()  # another thread may add to it
        self.described = DescribedTensors.of(tensors, recent)
        structure = self.described.structure
        if structure not in recent:
            _recent_structures.appendleft(structure)
        self.table, self.numbers = self.described.table_order(likely_table)
        if self.table not in _checked_tables:
            check_gathered(self.table.tensors.values())
            _checked_tables.add(self.table)
        # Copies are made now, on the caller's thread and CUDA stream.
        is_copied = ~self.described.is_plain & (copies_devices | ~self.described.is_on_device)
        copied = self.numbers[is_copied[self.numbers]].tolist()
        self._copies = {structure.entries[number]: self.described.bytes_of(number) for number in copied}
        if files:
            self.table = Table([*self.table.entries, *files], self.table.ties)
            self._copies |= {entry: np.frombuffer(content, np.uint8) for entry, content in files.items()}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors by name, detached."""
        return views.held(dict(zip(self.described.structure.names, self.described.tensors, strict=True)))

    def whole(self, entry: Entry) -> Array:
        """Returns all of an entry's bytes, as `views.bytes_of` does."""
        copy = self._copies.get(entry)
        if copy is not None:
            return copy
        return self.described.bytes_of(self.described.structure.numbers[entry.name])

    def segment_addresses(self) -> Array:
        firsts = np.empty(len(self.table.entries), np.int64)
        firsts[: len(self.numbers)] = self.described.addresses[self.numbers]
        for entry, copy in self._copies.items():
            firsts[self.table.numbers[entry]] = address_of(copy)
        addresses: Array = firsts[self.table.entry_numbers] + self.table.rows[:, START]
        return addresses

    def read(self, index: int) -> Array:
        entry, start, size, _, _ = self.table.segments[index]
        return self.whole(entry)[start : start + size]
