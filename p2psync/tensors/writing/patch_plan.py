"""Planning and making the writes with which `p2psync.apply` patches a mapping of tensors in place."""

from collections.abc import Hashable

import numpy as np
import torch

from p2psync.codec.bulk import write_changes
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry, Table
from p2psync.errors import MismatchError
from p2psync.tensors import views
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.writing.backends import overwrite


class PatchPlan:
    """Every write of one patch, worked out and checked before the first is made.

    The constructor raises for all that could go wrong, and changes no live tensor. `write` may be repeated. The
    changes have been verified against the patch's hashes, so unlike `ModelWriter` this takes no checksums afterwards.
    The caller puts `added` into its mapping, and takes `removed` out.
    """

    def __init__(self, live: TensorSource, old_table: Table, new_table: Table, changes: dict[int, Change]) -> None:
        """The tables are the patch's, and `changes` are keyed by their segment's index in the new one."""
        self._live = live
        self._old_table = old_table
        self._new_table = new_table
        self._changes = changes
        self.removed = [
            name for name in live.tensors if old_table.tensor(name) is not None and new_table.tensor(name) is None
        ]
        self.added: dict[str, torch.Tensor] = {}  # new CPU tensors, or live ones under a new tied name
        self._scatters: list[tuple[torch.Tensor, Entry]] = []  # contiguous CPU tensors, which take only their changes
        self._copies: list[tuple[torch.Tensor, Array]] = []  # any others, with all their new bytes
        self._planned: dict[Hashable, Entry] = {}  # by a live tensor's identity, what it will hold
        for entry in new_table.tensors.values():
            self._plan(entry)

    def write(self, threads: int) -> None:
        work = []
        for _, entry in self._scatters:
            content = self._live.whole(self._live.table.counterpart(entry) or entry)
            for index in self._changed_segments(entry):
                segment = self._new_table.segments[index]
                work.append((content[segment.start : segment.start + segment.size], self._changes[index]))
        written = {views.identity_of(tensor) for tensor, _ in [*self._scatters, *self._copies]}
        # Under every name: tensors that were tied through `.data` each have their own `_version`.
        views.mark_changed(*(tensor for tensor in self._live.tensors.values() if views.identity_of(tensor) in written))
        write_changes(work, threads)
        for tensor, content in self._copies:
            overwrite(tensor, content)

    def _plan(self, entry: Entry) -> None:
        """Gives a tensor to each name of `entry`: the live one if that fits, and otherwise one that they share."""
        shared: torch.Tensor | None = None
        for name in self._new_table.names_of(entry.name):
            if _fits(self._live.table, name, entry):
                if shared is None:
                    shared = self._live.tensors[name]
                self._plan_write(name, entry)
                continue
            if name not in self._live.tensors and _fits(self._old_table, name, entry):
                continue  # a tied name that the caller left out
            if shared is None:
                shared = views.empty_for(entry)
                self._copies.append((shared, self._new_bytes(entry)))
            self.added[name] = shared

    def _plan_write(self, name: str, entry: Entry) -> None:
        tensor = self._live.tensors[name]
        identity = views.identity_of(tensor)
        planned = self._planned.get(identity)
        if planned is not None:
            if planned != entry and not np.array_equal(self._new_bytes(planned), self._new_bytes(entry)):
                raise MismatchError(f"{planned.name!r} and {name!r} are tied here, and the patch makes them differ")
            return
        self._planned[identity] = entry
        is_base = name == entry.name  # what the changes were verified against
        if is_base and not self._changed_segments(entry):
            return
        views.check_writable(name, tensor)
        if is_base and views.is_plain(tensor):
            self._scatters.append((tensor, entry))
        else:
            self._copies.append((tensor, self._new_bytes(entry)))

    def _changed_segments(self, entry: Entry) -> list[int]:
        return [index for index in self._new_table.spans[entry] if index in self._changes]

    def _new_bytes(self, entry: Entry) -> Array:
        """Returns all of a tensor's bytes after the patch, in a new array."""
        bases = [name for name in self._old_table.names_of(entry.name) if _fits(self._live.table, name, entry)]
        if bases:
            base = entry.name if entry.name in bases else bases[0]
            content = np.array(views.bytes_of(self._live.tensors[base]))
        else:
            content = np.empty(entry.size, np.uint8)
        for index in self._changed_segments(entry):
            segment = self._new_table.segments[index]
            self._changes[index].write_to(content[segment.start : segment.start + segment.size])
        return content


def _fits(table: Table, name: str, entry: Entry) -> bool:
    """Whether `table` has a tensor of this name from which `entry` can be patched."""
    return table.counterpart(Entry(name, entry.dtype, entry.shape)) is not None
