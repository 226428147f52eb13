"""What a `Capture` takes: items, each of which is a tensor, a side file or a tie, in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from p2psync.checkpoint.reader import file_entry
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, as_bytes
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Source
from p2psync.tensors.sharding.regions import Region


class ComparedSegment(NamedTuple):
    """How one segment differs from the node's."""

    entry: Entry
    start: int  # in bytes, within the tensor
    change: Change
    lanes_changed: int  # 0 if the node has no such tensor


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


class DeviceItem(NamedTuple):
    """A tensor that is compared where it lies: on an accelerator, or on other ranks.

    `compare` takes the node's bytes for the whole tensor, if the node has any. It runs on the caller's thread.
    """

    entry: Entry
    compare: Callable[[Array | None], Iterator[ComparedSegment]]


class TieItem(NamedTuple):
    """A second name, `alias`, for the tensor `name`."""

    alias: str
    name: str


class ShardItem(NamedTuple):
    """One rank's shard of a tensor. The ranks' shards are merged into one `DeviceItem` before capture."""

    entry: Entry  # of the whole tensor
    region: Region
    load: Callable[[], HostItem]  # the shard's own bytes


CaptureItem = HostItem | DeviceItem | TieItem
Batch = Iterable[CaptureItem | ShardItem]  # items that stay valid together, until the next batch is asked for
Batches = Callable[[bytes | None], Iterator[Batch]]  # takes the version's config.json, which decides what is cast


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
