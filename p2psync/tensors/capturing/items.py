"""What a `Capture` takes: items, each of which is some tensors, a side file or a tie, in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from p2psync.checkpoint.reader import file_entry
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.dtypes import Array, as_bytes
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Source
from p2psync.store.memory.weights import MappedWeights
from p2psync.tensors.sharding.regions import Region

if TYPE_CHECKING:
    import torch


BLOCK_KEY_BITS = 40  # the low bits of a shared block's key, which are its number in its layer


class HostItem(NamedTuple):
    """A tensor or a side file whose bytes can be read on the host.

    `read` takes a segment's start and size in bytes, returns uint8, and may be called from any thread.
    """

    entry: Entry
    read: Callable[[int, int], Array]
    is_transient: bool = False  # what `read` returns is only good until that thread reads again

    def read_into(self, whole: Array) -> None:
        for start in range(0, len(whole), SEGMENT_BYTES):
            whole[start : start + SEGMENT_BYTES] = self.read(start, min(SEGMENT_BYTES, len(whole) - start))


class PlainItems(NamedTuple):
    """Contiguous CPU tensors, which are compared in their own memory with no Python call for each."""

    entries: list[Entry]
    addresses: Array  # int64, for each entry
    needs_rounding: Array  # bool, for each entry: it is bf16, and its tensor is fp32
    item_for: Callable[[int], HostItem]  # reads one of them, by its place in `entries`. It keeps them all alive


class DeviceItems(NamedTuple):
    """All the tensors of a batch that are compared where they lie: on accelerators, or on other ranks.

    `compare` takes the node's weights, if it has any, and runs on the caller's thread. It yields changes, whose
    segments are numbered through `entries` in their order, each with the int64 number of lanes changed in each slot.
    That is 0 where the node has no such tensor. What it yields need only be valid until it is asked for more.
    """

    entries: list[Entry]
    compare: Callable[[MappedWeights | None], Iterator[tuple[ChangeBatch, Array]]]
    tensors: "Sequence[torch.Tensor]" = ()  # if they are this process's own
    dtypes: "Sequence[torch.dtype]" = ()  # to which they are cast


class TieItem(NamedTuple):
    """A second name, `alias`, for the tensor `name`."""

    alias: str
    name: str


class DeviceTensor(NamedTuple):
    """A tensor on an accelerator. Casting it to `dtype` gives `entry`."""

    entry: Entry
    tensor: "torch.Tensor"
    dtype: "torch.dtype"


class ShardItem(NamedTuple):
    """One rank's shard of a tensor. The ranks' shards are merged into `DeviceItems` before capture."""

    entry: Entry  # of the whole tensor
    region: Region
    source: DeviceTensor | Callable[[], HostItem]  # of the shard's own bytes


class SharedMaxima(NamedTuple):
    """A step between two batches, in which ranks that share a quantised layer's blocks agree on their maxima."""

    blocks: Array  # int64: a key for each block of which this rank holds only a part
    maxima: Array  # int32: of those parts
    take: Callable[[Array], None]  # the maxima of the whole blocks, which it must be given before the next step
    layers: Sequence[
        tuple[str, Region]
    ] = ()  # what this rank holds of each; a key's high bits are a place in this list


CaptureItem = HostItem | PlainItems | DeviceItems | TieItem
Batch = Iterable[CaptureItem | ShardItem]  # items that stay valid together, until the next batch is asked for
Batches = Callable[[bytes | None], Iterator[Batch | SharedMaxima]]  # takes the version's config.json, to plan by


def joined_maxima(keys: Array, parts: Array) -> tuple[Array, Array]:
    """Returns the distinct keys of some blocks, in order, and for each the largest of its parts' maxima."""
    blocks, places = np.unique(keys, return_inverse=True)
    maxima = np.zeros(len(blocks), np.int32)
    np.maximum.at(maxima, places, parts)
    return blocks, maxima


def entries_of(item: HostItem | PlainItems | DeviceItems | ShardItem) -> list[Entry]:
    return [item.entry] if isinstance(item, HostItem | ShardItem) else item.entries


def item_of(entry: Entry, content: Array) -> HostItem:
    """Returns an item that reads `content`, which is uint8, without copying it."""
    return HostItem(entry, lambda start, size: content[start : start + size])


def file_items(files: Mapping[str, bytes]) -> Iterator[HostItem]:
    return (item_of(file_entry(name, content), as_bytes(content)) for name, content in files.items())


def source_items(source: Source) -> Iterator[HostItem | TieItem]:
    """Yields everything in a source that is read by segment, such as a checkpoint or a kept version."""

    def reader(span: range) -> Callable[[int, int], Array]:
        return lambda start, _: source.read(span[start // SEGMENT_BYTES])

    yield from (HostItem(entry, reader(span)) for entry, span in source.table.spans.items())
    yield from (TieItem(alias, name) for alias, name in source.table.ties.items())
