"""A node's weights one tensor at a time, for engines that load from a stream of named tensors."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

import torch

from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import CASTABLE, Array
from p2psync.codec.table import Entry
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors import views
from p2psync.tensors.errors import BadCopyError
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.quantising.dequantising import dequantised, quantised_layers


def checked_copies(weights: MappedWeights, checksums: Mapping[Entry, int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor, under tied names too, as a contiguous CPU copy that has passed its checksum.

    They are copies because an engine may keep one after the lease has ended, or write to it.
    """
    return ((name, _checked_copy(weights, checksums, name)) for name in weights.table.names())


def plain_copies(weights: MappedWeights, checksums: Mapping[Entry, int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Like `checked_copies`, but each quantised layer comes as the one weight that it stands for."""

    def read(entry: Entry) -> Array:
        return views.bytes_of(_checked_copy(weights, checksums, entry.name))

    table = weights.table
    config = table.files.get(CONFIG)
    layers = quantised_layers(table, None if config is None else weights.read_whole(config).tobytes())
    in_layers = {entry.name for layer in layers.values() for entry in layer.entries}
    others = [name for name in table.names() if name not in in_layers]
    yield from ((name, _checked_copy(weights, checksums, name)) for name in others)
    floats = [entry for entry in table.tensors.values() if entry.dtype in CASTABLE and entry.name not in in_layers]
    for name, layer in layers.items():
        dtype = max(floats, key=attrgetter("size")).dtype  # the embedding's, which is the model's
        tensor = views.empty_for(Entry(name, dtype, layer.shape))
        views.bytes_of(tensor)[:] = dequantised(layer, read, dtype)
        yield name, tensor


def _checked_copy(weights: MappedWeights, checksums: Mapping[Entry, int], name: str) -> torch.Tensor:
    entry = weights.table.tensors[weights.table.ties.get(name, name)]
    tensor = views.empty_for(entry)
    content = views.bytes_of(tensor)
    content[:] = weights.read_whole(entry)
    if checksum(content, 0) != checksums[entry]:
        raise BadCopyError(name)
    return tensor
