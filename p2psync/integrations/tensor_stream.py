"""A node's weights one tensor at a time, for engines that load from a stream of named tensors."""

from collections.abc import Iterator, Mapping

import torch

from p2psync.codec.checksum import checksum
from p2psync.codec.table import Entry
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors import views
from p2psync.tensors.errors import BadCopyError


def checked_copies(weights: MappedWeights, checksums: Mapping[Entry, int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor, under tied names too, as a contiguous CPU copy that has passed its checksum.

    They are copies because an engine may keep one after the lease has ended, or write to it.
    """
    table = weights.table
    for name in table.names():
        entry = table.tensors[table.ties.get(name, name)]
        tensor = views.empty_for(entry)
        content = views.bytes_of(tensor)
        content[:] = weights.read_whole(entry)
        if checksum(content, 0) != checksums[entry]:
            raise BadCopyError(name)
        yield name, tensor
