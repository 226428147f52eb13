"""The pieces of a version that is read from disk: a checkpoint, or a kept version that lies in many folders."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from p2psync.client.owners.pieces import HeldRegion, LivePiece, bytes_region, equal_runs, whole_piece
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Source, Table, read_range
from p2psync.errors import HomeError, MismatchError
from p2psync.protocol.records import Seal
from p2psync.store.disk.kept_versions import all_readers, copies_of
from p2psync.store.home.home import Home
from p2psync.tensors.capturing.items import HostItem, TieItem


class KeptSegments:
    """What one host's disk has of a kept version, as a `Source` with gaps."""

    def __init__(self, owner_home: Home, root_key: bytes, seal: Seal, table: Table) -> None:
        self.table = table
        self._home = owner_home.trainers_home()
        self._copies = copies_of(seal, self._home, root_key)
        nothing = np.zeros(len(table.segments), np.bool_)
        self.present: Array = np.logical_or.reduce([nothing, *(copy.present() for copy in self._copies)])
        versions = (version for reader in all_readers(owner_home, root_key) for version in reader.versions())
        self.in_own_folder: Array = np.logical_or.reduce(
            [nothing, *(version.weights.present() for version in versions if version.seal == seal)]
        )

    def read(self, index: int) -> Array:
        for copy in self._copies:
            if copy.has(index):
                with suppress(MismatchError):
                    return copy.read(index)
        raise HomeError(f"{self.table.segments[index].entry.name!r} is damaged in {self._home}")


def pieces_of(source: Source, is_read: Array, has_ties: bool) -> Iterator[LivePiece | TieItem]:
    """Yields a piece for each run of the segments that `is_read` marks, and with `has_ties` what has no segments."""
    table = source.table
    for entry, span in table.spans.items():
        own = is_read[span.start : span.stop]
        if own.all() and (len(own) or has_ties):
            yield whole_piece(HostItem(entry, _reader(source, entry, 0)))
            continue
        for first, stop in equal_runs(own):
            if own[first]:
                start = first * SEGMENT_BYTES
                held = HeldRegion(entry, bytes_region(entry, start, min(stop * SEGMENT_BYTES, entry.size)))
                yield LivePiece(held, partial(HostItem, entry, _reader(source, entry, start)))
    if has_ties:
        yield from (TieItem(alias, name) for alias, name in table.ties.items())


def _reader(source: Source, entry: Entry, offset: int) -> Callable[[int, int], Array]:
    return lambda start, size: read_range(source, entry, offset + start, size)
