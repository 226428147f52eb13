"""Making the items for live tensors that all exist at once, with no Python call for a plain one."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import compress

import numpy as np
import torch

from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.rounding import round_to_bf16
from p2psync.codec.table import Entry
from p2psync.tensors import views
from p2psync.tensors.capturing.device_baseline import DeviceBaseline
from p2psync.tensors.capturing.items import (
    CaptureItem,
    DeviceItems,
    DeviceTensor,
    HostItem,
    PlainItems,
    ShardItem,
    TieItem,
    item_of,
)
from p2psync.tensors.capturing.live_casts import LiveCasts
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.sharding.dtensors import LocalShard


def live_items(
    live: DescribedTensors,
    casts: LiveCasts,
    shards: Mapping[int, LocalShard],
    baseline: DeviceBaseline,
    has_node: bool,
) -> Iterator[CaptureItem | ShardItem]:
    """Yields an item for each tie, shard and odd tensor, one for all plain tensors, and one for all on devices.

    `shards` has those of DTensors, as they are cast, by the number of their local tensor in `live`.
    """
    names = live.structure.names
    is_left = np.ones(len(names), np.bool_)
    aliases = _ties(live, casts, shards)
    for alias, first in aliases.items():
        is_left[alias] = False
        yield TieItem(names[alias], names[first])
    for number, shard in shards.items():
        if number not in aliases and not (shard.region.is_whole and has_node):
            is_left[number] = False
            yield ShardItem(shard.entry, shard.region, _source_of(live, casts, number))
    is_plain = is_left & live.is_plain & (casts.needs_rounding | ~casts.is_cast)
    is_on_device = is_left & live.is_on_device
    if is_plain.any():
        yield _plain_items(live, casts, is_plain)
    for number in np.flatnonzero(is_left & ~is_plain & ~is_on_device).tolist():
        yield _host_item(live, casts, number)
    if is_on_device.any():
        chosen = is_on_device.tolist()
        entries = list(compress(casts.entries, chosen))
        tensors = list(compress(live.tensors, chosen))
        dtypes = list(compress(casts.dtypes, chosen))
        yield DeviceItems(entries, partial(baseline.compare_with_node, entries, tensors, dtypes), tensors, dtypes)


def _ties(live: DescribedTensors, casts: LiveCasts, shards: Mapping[int, LocalShard]) -> dict[int, int]:
    """Returns, for each tensor that is tied to an earlier one, the number of the first."""
    firsts: dict[Hashable, int] = {}
    ties = {}
    for number in sorted({*live.ties, *live.ties.values(), *shards}):
        memory = shards[number].identity if number in shards else live.ties.get(number, number)
        first = firsts.setdefault((memory, casts.dtypes[number]), number)  # names cast differently are no longer tied
        if first != number:
            ties[number] = first
    return ties


def _plain_items(live: DescribedTensors, casts: LiveCasts, is_chosen: Array) -> PlainItems:
    numbers = np.flatnonzero(is_chosen)
    entries = list(compress(casts.entries, is_chosen.tolist()))

    def item_for(place: int) -> HostItem:
        return _host_item(live, casts, int(numbers[place]))

    return PlainItems(entries, live.addresses[numbers], casts.needs_rounding[numbers], item_for)


def _source_of(live: DescribedTensors, casts: LiveCasts, number: int) -> DeviceTensor | Callable[[], HostItem]:
    if live.is_on_device[number]:
        return DeviceTensor(casts.entries[number], live.tensors[number], casts.dtypes[number])
    return partial(_host_item, live, casts, number)


def _host_item(live: DescribedTensors, casts: LiveCasts, number: int) -> HostItem:
    target = casts.target_of(number)
    if target is None:
        return item_of(casts.entries[number], live.bytes_of(number))
    return _cast_item(casts.entries[number], live.tensors[number].detach(), target)


def _cast_item(entry: Entry, tensor: torch.Tensor, target: torch.dtype) -> HostItem:
    """Returns an item that reads the tensor in `target`. One that is not plain is cast at once, and copied."""
    if not views.is_plain(tensor):
        return item_of(entry, views.bytes_of(tensor.to(target)))
    flat = tensor.as_strided((tensor.numel(),), (1,))
    width = BITS[entry.dtype] // 8
    has_kernel = (flat.dtype, entry.dtype) == (torch.float32, "BF16")
    fp32_bytes = views.bytes_of(flat) if has_kernel else None

    def read(start: int, size: int) -> Array:
        # A segment at a time: the cast values are compared while they are still in the cache.
        if fp32_bytes is not None:
            rounded = round_to_bf16(fp32_bytes[2 * start : 2 * (start + size)])
            if rounded is not None:
                return rounded
        return flat[start // width : (start + size) // width].to(target).view(torch.uint8).numpy()

    return HostItem(entry, read, is_transient=True)
