"""Bringing one live tensor to the node's version: write its changes, check it, and copy it whole if that fails."""

from collections.abc import Iterable

import torch

from p2psync.codec.dtypes import Array
from p2psync.store.memory.changeset import ChangeSet
from p2psync.tensors import views
from p2psync.tensors.writing.backends import Backend, SparseWrite
from p2psync.tensors.writing.placements import NodeTensor, PlacedChange, TensorPlacement


class TensorWriter:
    """Updates one live tensor, once. The placement says which bytes it holds, and the backend how to write them.

    `ModelWriter` makes one for each tensor that `HostBatchWriter` cannot take, and calls it in inference mode.
    `tied` is the tensor under each of its names, which are all marked as changed before the first write.
    """

    def __init__(self, placement: TensorPlacement, backend: Backend, tied: list[torch.Tensor]) -> None:
        self._placement = placement
        self._backend = backend
        self._tied = tied
        self._has_written = False
        self._has_copied = False  # written whole segments, which may come from the node's memory

    def update(self, source: NodeTensor, steps: list[ChangeSet] | None) -> bool:
        """Writes `source` into the tensor, and returns whether the tensor is then exact.

        `steps` are the changes of each version since the one that it last held, or None if those are not known.
        """
        expected = self._placement.expected(source)
        if expected is None:
            return False
        for changes in steps or []:
            self._write_changes(self._placement.place(source, changes, expected))
        is_copy_due = steps is None and self._placement.uses_changes
        if is_copy_due or self._backend.checksum() != expected.checksum:
            self._copy(0, expected.content)
            if self._backend.checksum() != expected.checksum:
                return False
        if self._has_written:
            self._backend.finish()
        return expected.is_verified or not self._has_copied or source.is_intact()

    def _write_changes(self, changes: Iterable[PlacedChange]) -> None:
        """Writes one version's changes, the sparse ones in a single scatter."""
        sparse = []
        for start, (positions, values) in changes:
            if positions is None:
                self._copy(start, values)
            else:
                sparse.append(SparseWrite(start, positions, values))
        if sparse:
            self._mark_changed()
            self._backend.scatter(sparse)

    def _copy(self, start: int, content: Array) -> None:
        self._mark_changed()
        self._has_copied = True
        self._backend.write(start, content)

    def _mark_changed(self) -> None:
        """Comes before each write, in case that is cut short."""
        if not self._has_written:
            views.mark_changed(*self._tied)
            self._has_written = True
