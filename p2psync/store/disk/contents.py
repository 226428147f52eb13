"""What a store knows of one version's segments, wherever their bytes are."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import Manifest
from p2psync.codec.shares import Selection
from p2psync.codec.table import Table
from p2psync.protocol.records import Seal


class Contents(ABC):
    """One version's table, the hash of each segment, and the segments that have not arrived.

    `Weights` has the bytes in shared memory, and `DiskWeights` reads them from a home's files. Every segment of the
    `selection` that is not `missing` matches its hash, unless it was damaged since. Of the others it has only hashes.
    """

    table: Table
    hashes: list[bytes]
    selection: Selection
    missing: set[int]  # of the selection

    def manifest(self) -> Manifest:
        return Manifest(self.table, list(self.hashes))

    def has(self, index: int) -> bool:
        return 0 <= index < len(self.hashes) and bool(self.selection.mask[index]) and index not in self.missing

    def present(self) -> Array:
        """Return `has` for each segment."""
        mask = self.selection.mask.copy()
        mask[list(self.missing)] = False
        return mask

    @abstractmethod
    def read(self, index: int) -> Array:
        """Return a segment's bytes, as a flat uint8 array. The caller must not write to it."""

    @abstractmethod
    def read_checked(self, index: int) -> Array:
        """Like `read`, but raise `MismatchError` unless the segment matches its hash."""

    @abstractmethod
    def prepare_read(self, index: int) -> Callable[[], Array]:
        """Return a call that does `read_checked` for the segment as it is now, even if a commit comes first."""

    @abstractmethod
    def fill(self, index: int, verified: Array) -> None:
        """Take a segment that was missing."""


W_co = TypeVar("W_co", bound=Contents, covariant=True)


class Version(NamedTuple, Generic[W_co]):
    """A seal, and the weights that it describes."""

    seal: Seal
    weights: W_co
