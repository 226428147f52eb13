"""The versions that a home's disk alone can rebuild. Nothing here changes the home."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Table
from p2psync.errors import HomeError, MismatchError, NotKeptError
from p2psync.protocol.records import Position, Seal
from p2psync.store.disk.home_reader import HomeReader, Stored
from p2psync.store.disk.retained_versions import shelves_in
from p2psync.store.home.home import Home, position_name


@dataclass(frozen=True)
class KeptVersion:
    """A `Source`. Each segment is checked against its hash, and the hashes were checked against the signed root."""

    home: Home
    stored: Stored

    @property
    def seal(self) -> Seal:
        return self.stored.seal

    @property
    def table(self) -> Table:
        return self.stored.weights.table

    def read(self, index: int) -> Array:
        try:
            return self.stored.weights.read(index)
        except MismatchError as error:
            for copy in self._copies:
                with suppress(MismatchError):
                    return copy.weights.read(index)
            version = self.seal.position.version
            raise HomeError(f"version {version} cannot be rebuilt from {self.home}: {error}") from error

    @cached_property
    def _copies(self) -> list[Stored]:
        """The version at which a compaction ended is in both the old snapshot and the new."""
        found = (it for series in all_series(self.home, root_key_of(self.home)) for it in series.versions())
        return [it for it in found if it.seal == self.seal]


def root_key_of(home: Home) -> bytes:
    if not home.exists():
        raise HomeError(f"{home} is not a p2psync home: name one with --home")
    if (invite := home.invite()) is None:
        raise HomeError(f"{home} has no 'invite' to check signatures with: it has not joined a swarm, or has lost it")
    return invite.root_key


def all_series(home: Home, root_key: bytes) -> Iterator[HomeReader]:
    """Newest first. A node shelves a version before it leaves the snapshot and log, so this order misses none."""
    yield HomeReader(home / "snapshot", home / "log", root_key)
    for shelf in reversed(shelves_in(home)):
        yield HomeReader(shelf, shelf, root_key)


def kept_seals(home: Home) -> list[Seal]:
    """Oldest first."""
    found = (it.seal for series in all_series(home, root_key_of(home)) for it in series.whole_versions())
    return sorted({seal.position: seal for seal in found}.values(), key=lambda seal: seal.position)


def open_kept(home: Home, wanted: int | Position | None = None) -> KeptVersion:
    """By default the newest. A number that two terms have used means the later term's."""
    seen: set[Position] = set()
    for series in all_series(home, root_key_of(home)):
        found = None
        for version in series.whole_versions():
            seen.add(position := version.seal.position)
            if wanted in (None, position, position.version):
                found = version
        if found is not None:
            return KeptVersion(home, found)
    if not seen:
        raise NotKeptError(f"{home} keeps no whole version: 'p2psync doctor' says why")
    name = position_name(wanted) if isinstance(wanted, Position) else wanted
    raise NotKeptError(f"version {name} is not kept in {home}, which keeps {describe_positions(seen)}")


def describe_positions(positions: set[Position]) -> str:
    """Like '3, 5 to 9'."""
    numbers = sorted({position.version for position in positions})
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda it: it[1] - it[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
