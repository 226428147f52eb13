"""A rank's shard of a tensor as a piece to capture, and the batches in which pieces are captured."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from p2psync.checkpoint.reader import file_entry
from p2psync.codec.changes import Change
from p2psync.codec.dtypes import Array, as_bytes
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Source
from p2psync.tensors.sharding.regions import Region


class HostItem(NamedTuple):
    """A tensor or a side file. `read` takes a segment's start and size in bytes, from any thread."""

    entry: Entry
    read: Callable[[int, int], Array]
    is_transient: bool = False  # what `read` returns is only good until that thread reads again

    def read_into(self, whole: Array) -> None:
        for start in range(0, len(whole), SEGMENT_BYTES):
            whole[start : start + SEGMENT_BYTES] = self.read(start, min(SEGMENT_BYTES, len(whole) - start))


class ComparedSegment(NamedTuple):
    entry: Entry
    start: int
    change: Change
    lanes_changed: int


class DeviceItem(NamedTuple):
    """A tensor that is compared where it lies. `compare` takes the node's bytes for it, if the node has any."""

    entry: Entry
    compare: Callable[[Array | None], Iterator[ComparedSegment]]


class TieItem(NamedTuple):
    alias: str
    name: str


CaptureItem = HostItem | DeviceItem | TieItem


class ShardItem(NamedTuple):
    entry: Entry  # of the whole tensor
    region: Region
    load: Callable[[], HostItem]  # the shard's own bytes


Batch = Iterable[CaptureItem | ShardItem]
Batches = Callable[[bytes | None], Iterator[Batch]]  # takes the version's config.json, which decides what is cast


def item_of(entry: Entry, content: Array) -> HostItem:
    return HostItem(entry, lambda start, size: content[start : start + size])


def file_items(files: Mapping[str, bytes]) -> Iterator[HostItem]:
    return (item_of(file_entry(name, content), as_bytes(content)) for name, content in files.items())


def source_items(source: Source) -> Iterator[HostItem | TieItem]:
    def reader(span: range) -> Callable[[int, int], Array]:
        return lambda start, _: source.read(span[start // SEGMENT_BYTES])

    yield from (HostItem(entry, reader(span)) for entry, span in source.table.spans.items())
    yield from (TieItem(alias, name) for alias, name in source.table.ties.items())
