"""`diff` and `apply`: the codec on mappings of tensors, with no swarm."""

import io
from collections.abc import Hashable, MutableMapping
from typing import get_args

import numpy as np
import torch

from p2psync.codec.bulk import write_changes
from p2psync.codec.changes import Change
from p2psync.codec.choice import CodecName, check_codec
from p2psync.codec.dtypes import Array
from p2psync.codec.patchfile import PatchReader, write_patch
from p2psync.codec.table import Entry, Table
from p2psync.errors import MismatchError, UsageError
from p2psync.system.memory import require_memory
from p2psync.tensors import views
from p2psync.tensors.views import Model, TensorSource, named_tensors
from p2psync.tensors.wrappers import named_as_in


def diff(old: Model, new: Model, threads: int = 1, *, codec: CodecName = "small") -> bytes:
    """A patch that turns `old` into `new`, bit for bit. Tensors may be added, removed or resized."""
    check_codec(codec, get_args(CodecName))
    patch = io.BytesIO()
    after = TensorSource(named_tensors(new))
    write_patch(TensorSource(named_tensors(old), likely_table=after.table), after, patch, threads, codec)
    return patch.getvalue()


def apply(state: Model, patch: bytes, threads: int = 1) -> None:
    """Turn `state` into the weights that `patch` leads to, in place. On any error `state` is untouched."""
    if not isinstance(patch, bytes | bytearray | memoryview):
        raise UsageError(f"a patch is bytes, not {type(patch).__name__}")
    reader = PatchReader(io.BytesIO(patch))
    given = dict(named_tensors(state))
    old = TensorSource(named_as_in(reader.old_table, given), likely_table=reader.old_table)
    views.check_disjoint(old.tensors, old.table.tensors)
    table = reader.table_made_from(old)
    require_memory(table.size - old.table.size)  # a small patch can describe any amount of zeros
    changes = {index: change for index, change in reader.replay(old, threads) if change is not None}
    update = _Update(old, reader.old_table, table, changes)
    if update.added or update.removed:
        if not isinstance(state, MutableMapping):
            raise MismatchError("the patch adds, removes or resizes tensors, so it needs a dict to work on")
        if list(given) != list(old.tensors):
            raise MismatchError(
                "the patch adds, removes or resizes tensors, so it needs names with no wrapper's prefix"
            )

    def write() -> None:
        update.write(threads)
        if isinstance(state, MutableMapping):
            for name in update.removed:
                state.pop(name, None)
            state.update(update.added)

    try:
        write()
    except (KeyboardInterrupt, SystemExit):
        write()  # no patch would fit a mixture, and every write can be repeated
        raise


class _Update:
    """Works out every write, and all that could go wrong, before the first."""

    def __init__(self, old: TensorSource, was: Table, table: Table, changes: dict[int, Change]) -> None:
        self._live = old.tensors
        self._old = old
        self._was = was
        self._table = table
        self._changes = changes
        self.removed = [name for name in old.tensors if was.tensor(name) is not None and table.tensor(name) is None]
        self.added: dict[str, torch.Tensor] = {}
        self._scatters: list[tuple[torch.Tensor, Entry]] = []
        self._copies: list[tuple[torch.Tensor, Array]] = []
        self._claims: dict[Hashable, Entry] = {}
        for entry in table.tensors.values():
            self._plan(entry)

    def write(self, threads: int) -> None:
        work = []
        for _, entry in self._scatters:
            content = self._old.whole(self._old.table.counterpart(entry) or entry)
            for index in self._touched(entry):
                segment = self._table.segments[index]
                work.append((content[segment.start : segment.start + segment.size], self._changes[index]))
        written = {views.identity_of(tensor) for tensor, _ in [*self._scatters, *self._copies]}
        # Under every name: tensors that were tied through `.data` each have their own `_version`.
        views.mark_changed(*(tensor for tensor in self._live.values() if views.identity_of(tensor) in written))
        write_changes(work, threads)
        for tensor, content in self._copies:
            views.overwrite(tensor, content)

    def _plan(self, entry: Entry) -> None:
        home: torch.Tensor | None = None
        for name in self._table.names_of(entry.name):
            if self._fits(self._old.table, name, entry):
                home = self._live[name] if home is None else home
                self._plan_write(name, entry)
            elif name in self._live or not self._fits(self._was, name, entry):  # else a tied name that was left out
                if home is None:
                    home = views.empty_for(entry)
                    self._copies.append((home, self._new_bytes(entry)))
                self.added[name] = home

    def _plan_write(self, name: str, entry: Entry) -> None:
        tensor = self._live[name]
        identity = views.identity_of(tensor)
        if (claim := self._claims.get(identity)) is not None:
            if claim != entry and not np.array_equal(self._new_bytes(claim), self._new_bytes(entry)):
                raise MismatchError(f"{claim.name!r} and {name!r} are tied here, and the patch makes them differ")
            return
        self._claims[identity] = entry
        is_base = name == entry.name  # what the changes were verified against
        if self._touched(entry) or not is_base:
            views.check_writable(name, tensor)
            if is_base and views.is_plain(tensor):
                self._scatters.append((tensor, entry))
            else:
                self._copies.append((tensor, self._new_bytes(entry)))

    def _touched(self, entry: Entry) -> list[int]:
        return [index for index in self._table.spans[entry] if index in self._changes]

    def _new_bytes(self, entry: Entry) -> Array:
        names = [name for name in self._was.names_of(entry.name) if self._fits(self._old.table, name, entry)]
        base = entry.name if entry.name in names or not names else names[0]
        content = np.array(views.bytes_of(self._live[base])) if names else np.empty(entry.size, np.uint8)
        for index in self._touched(entry):
            segment = self._table.segments[index]
            self._changes[index].write_to(content[segment.start : segment.start + segment.size])
        return content

    @staticmethod
    def _fits(table: Table, name: str, entry: Entry) -> bool:
        return table.counterpart(Entry(name, entry.dtype, entry.shape)) is not None
