"""Listing and opening the versions that a home's disk can rebuild, for export and rollback. It changes no file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Table
from p2psync.errors import HomeError, MismatchError, NotKeptError
from p2psync.protocol.records import Position, Seal
from p2psync.store.disk.home_reader import DiskVersion, HomeReader
from p2psync.store.disk.retained_versions import kept_folders
from p2psync.store.home.home import Home, position_name


@dataclass(frozen=True)
class KeptVersion:
    """A kept version as a `Source`. Each segment is checked against a hash that the signed root covers."""

    home: Home
    stored: DiskVersion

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
    def _copies(self) -> list[DiskVersion]:
        """Every copy of this version. The one at which a compaction ended is in both the old snapshot and the new."""
        readers = all_readers(self.home, root_key_of(self.home))
        return [version for reader in readers for version in reader.versions() if version.seal == self.seal]


def root_key_of(home: Home) -> bytes:
    if not home.exists():
        raise HomeError(f"{home} is not a p2psync home: name one with --home")
    if (invite := home.invite()) is None:
        raise HomeError(f"{home} has no 'invite' to check signatures with: it has not joined a swarm, or has lost it")
    return invite.root_key


def all_readers(home: Home, root_key: bytes) -> Iterator[HomeReader]:
    """Open the snapshot and log, and then each kept folder, newest first.

    A running node links a version into `kept/` before it drops its files, so this order misses none.
    """
    yield HomeReader(home / "snapshot", home / "log", root_key)
    for folder in reversed(kept_folders(home)):
        yield HomeReader(folder, folder, root_key)


def kept_seals(home: Home) -> list[Seal]:
    """List the versions that can be rebuilt, oldest first."""
    seals: dict[Position, Seal] = {}
    for reader in all_readers(home, root_key_of(home)):
        for version in reader.whole_versions():
            seals[version.seal.position] = version.seal
    return [seals[position] for position in sorted(seals)]


def open_kept(home: Home, wanted: int | Position | None = None) -> KeptVersion:
    """Open a kept version, by default the newest. A number that two terms have used means the later term's."""
    seen: set[Position] = set()
    for reader in all_readers(home, root_key_of(home)):
        found = None
        for version in reader.whole_versions():
            position = version.seal.position
            seen.add(position)
            if wanted in (None, position, position.version):
                found = version
        if found is not None:
            return KeptVersion(home, found)
    if not seen:
        raise NotKeptError(f"{home} keeps no whole version: 'p2psync doctor' says why")
    name = position_name(wanted) if isinstance(wanted, Position) else wanted
    raise NotKeptError(f"version {name} is not kept in {home}, which keeps {describe_positions(seen)}")


def describe_positions(positions: set[Position]) -> str:
    """List version numbers in runs, like '3, 5 to 9'."""
    numbers = sorted({position.version for position in positions})
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
