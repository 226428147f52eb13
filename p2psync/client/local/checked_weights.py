"""Copying weights out of the node's memory, and checking each copy against the lease's checksums."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping

from p2psync.codec.checksum import MODULUS, checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry, Table
from p2psync.errors import NotReadyError
from p2psync.store.memory.weights import MappedWeights


class CheckedWeights:
    """A `Source` of copies from leased memory, for one reader that takes each segment of an entry once.

    A checksum covers a whole entry, so damage raises at the last of its segments to be read. The reader must keep
    back what it makes until then. It is the copy that is checked, so no flip can come between check and use.
    """

    def __init__(self, weights: MappedWeights, checksums: Mapping[Entry, int], on_damage: Callable[[], None]) -> None:
        self._weights = weights
        self._expected = checksums
        self._on_damage = on_damage
        self._lock = threading.Lock()
        self._sums = Counter[Entry]()
        self._bytes_read = Counter[Entry]()

    @property
    def table(self) -> Table:
        return self._weights.table

    def read(self, index: int) -> Array:
        """Return a copy of one segment, as uint8, which outlives the lease."""
        segment = self.table.segments[index]
        entry = segment.entry
        content = self._weights.read(index).copy()
        partial_sum = checksum(content, segment.start)
        with self._lock:
            self._sums[entry] += partial_sum
            self._bytes_read[entry] += segment.size
            is_damaged = self._bytes_read[entry] == entry.size and self._sums[entry] % MODULUS != self._expected[entry]
        if is_damaged:
            self._on_damage()
            raise damage_in(entry)
        return content


def damage_in(entry: Entry) -> NotReadyError:
    return NotReadyError(f"{entry.name!r} is damaged in the node's memory, and is being fetched again")
