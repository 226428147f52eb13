"""A lent version's weights and changes as torch tensors, for one of vLLM's workers."""

import mmap
from collections.abc import Iterator

import numpy as np
import torch

from p2psync.codec.dtypes import BITS
from p2psync.codec.rows import COUNT, SIZE, START, WIDTH
from p2psync.codec.table import Entry
from p2psync.integrations.serving.shared_lease import LentVersion
from p2psync.tensors.views import empty_for
from p2psync.tensors.writing.fused import SparseChanges


class VersionTensors:
    """A version's tensors and changes, under the names that vLLM started with. It is valid for one task.

    It owns a private mapping of the node's memory. `SwarmTransferEngine` makes one for each task.
    """

    def __init__(self, version: LentVersion, names: dict[str, str]) -> None:
        self.table = version.weights.table
        self.entries = {name: self.table.tensors[stored] for name, stored in sorted(names.items())}
        # Copy on write: some of vLLM's loaders write to the tensors that they are given.
        self._memory = mmap.mmap(version.weights.file.descriptor, self.table.padded_size, access=mmap.ACCESS_COPY)
        self._changes = version.changes  # which the rows point into
        segments = len(self.table.segments)
        self._steps = None if self._changes is None else [changes.rows(segments) for changes in self._changes]

    def tensor(self, entry: Entry) -> torch.Tensor:
        """Returns a CPU tensor in the entry's dtype and shape. It is a view of the node's memory, and not a copy."""
        like = empty_for(entry)  # never touched, so it takes no memory
        if not entry.size:
            return like
        flat = torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=self.table.offsets[entry])
        return flat.view(like.shape)

    def file(self, name: str) -> bytes:
        entry = self.table.files[name]
        return self._memory[self.table.offsets[entry] : self.table.offsets[entry] + entry.size]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields all tensors in the order of their names, which keeps the parts of a layer together."""
        return ((name, self.tensor(entry)) for name, entry in self.entries.items())

    def changes_to(self, entry: Entry) -> list[SparseChanges] | None:
        """Returns a tensor's changes for each version in turn, or None if it must be copied whole.

        They point into the lent version's memory, and copy none of it.
        """
        if self._steps is None:
            return None
        span = self.table.spans[entry]
        steps = []
        for rows in self._steps:
            changed = span.start + np.flatnonzero(rows[span.start : span.stop, COUNT])
            if np.any(8 * rows[changed, WIDTH] != BITS[entry.dtype]):  # dense, or in lanes that are not its elements
                return None
            if len(changed):
                steps.append(
                    SparseChanges(rows[changed], self.table.rows[changed, START], self.table.rows[changed, SIZE])
                )
        return steps
