"""Bringing all of a model's whole, contiguous CPU tensors to the node's version in one kernel call."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from p2psync.codec import bulk
from p2psync.codec.dtypes import Array
from p2psync.codec.rows import COUNT, copies_of
from p2psync.codec.table import Entry, Table
from p2psync.ipc.lease import Lease
from p2psync.tensors import views
from p2psync.tensors.errors import BadCopyError

TiedTensors = Callable[[str], list[torch.Tensor]]  # takes a name, and gives that live tensor under each of its names


class HostBatchWriter:
    """Does what `TensorWriter` does, for many tensors at once: `codec.bulk` writes and checksums them without the GIL.

    `ModelWriter` owns one. It holds the tensors' addresses, and keeps none of them alive.
    """

    def __init__(self, table: Table, entries: Mapping[str, Entry], live: Mapping[str, torch.Tensor]) -> None:
        """`entries` has the table's entry for each live tensor of the batch. None may be empty."""
        self._segments_in_table = len(table.segments)
        self._names = list(entries)
        self._entries = list(entries.values())
        spans = [table.spans[entry] for entry in self._entries]
        # Each of these int64 arrays has an element, or a row, for each segment of the batch.
        self._table_indices = np.array([index for span in spans for index in span], np.int64)
        self._tensor_numbers = np.repeat(np.arange(len(spans)), list(map(len, spans)))
        addresses = np.array([live[name].data_ptr() for name in self._names], np.int64)[self._tensor_numbers]
        segments = [table.segments[index] for index in self._table_indices]
        sizes, starts = np.array([(each.size, each.start) for each in segments], np.int64).reshape(-1, 2).T
        self._rows = np.stack([addresses + starts, sizes, starts], 1)

    def update(self, lease: Lease, tied: TiedTensors, threads: int) -> None:
        """Writes the lease's changes, and copies each tensor that then fails its checksum. With no changes, copies all.

        Raises `BadCopyError` if a copy fails its checksum too.
        """
        assert lease.weights is not None
        expected = np.array([lease.checksums[entry] for entry in self._entries], np.uint64)
        stale = np.arange(len(self._rows))
        if lease.changes is not None:
            steps = [changes.rows(self._segments_in_table) for changes in lease.changes]
            stale = self._write(stale, steps, expected, tied, threads)
        if len(stale):
            stale = self._write(stale, [copies_of(lease.weights.rows)], expected, tied, threads)
        if len(stale):
            raise BadCopyError(self._names[self._tensor_numbers[stale[0]]])

    def _write(self, chosen: Array, steps: list[Array], expected: Array, tied: TiedTensors, threads: int) -> Array:
        """Writes the `chosen` segments of the batch, and returns those whose tensor then fails its checksum.

        Each step has a change's row for each segment of the table. `expected` has a checksum for each tensor.
        """
        steps = [rows[self._table_indices[chosen]] for rows in steps]
        numbers = self._tensor_numbers[chosen]
        written = {number for rows in steps for number in numbers[rows[:, COUNT] > 0].tolist()}
        views.mark_changed(*(tensor for number in written for tensor in tied(self._names[number])))
        sums = np.zeros_like(expected)
        np.add.at(sums, numbers, bulk.write_rows(self._rows[chosen], steps, threads, with_checksums=True))
        failed: Array = chosen[(sums != expected)[numbers]]
        return failed
