"""Listing and opening the versions that a home's disk can rebuild, for export and rollback. It changes no file."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.shares import Share
from p2psync.codec.table import Table
from p2psync.errors import HomeError, MismatchError, NotKeptError
from p2psync.protocol.records import Position, Seal
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.home_reader import DiskVersion, HomeReader
from p2psync.store.disk.retained_versions import kept_folders
from p2psync.store.home.home import Home, position_name


@dataclass(frozen=True)
class KeptVersion:
    """A kept version as a `Source`. Each segment is checked against a hash that the signed root covers.

    A partial worker's has only its tensors. That of a trainer with owners is read from all their folders.
    """

    home: Home
    stored: DiskVersion
    owners_copies: tuple[DiskWeights, ...] = ()

    @property
    def seal(self) -> Seal:
        return self.stored.seal

    @property
    def table(self) -> Table:
        return self.stored.weights.selection.view_of(self.stored.weights.table)

    def present(self) -> Array:
        """Return whether the files have each segment of the version's whole table."""
        masks = [weights.present() for weights in (self.stored.weights, *self.owners_copies)]
        present: Array = np.logical_or.reduce(masks)
        return present

    @property
    def is_whole(self) -> bool:
        return not self.stored.weights.missing or bool(self.present().all())

    def read(self, index: int) -> Array:
        in_whole = int(self.stored.weights.selection.indices[index])
        first = next((it for it in self.owners_copies if it.has(in_whole)), self.stored.weights)
        try:
            return first.read(in_whole)
        except MismatchError as error:
            for copy in self._copies:
                with suppress(MismatchError):
                    return copy.read(in_whole)
            version = self.seal.position.version
            raise HomeError(f"version {version} cannot be rebuilt from {self.home}: {error}") from error

    @cached_property
    def _copies(self) -> list[DiskWeights]:
        """Every copy of this version. The one at which a compaction ended is in both the old snapshot and the new."""
        return copies_of(self.seal, self.home, root_key_of(self.home))


def root_key_of(home: Home) -> bytes:
    if not home.exists():
        raise HomeError(f"{home} is not a p2psync home: name one with --home")
    if (invite := home.invite()) is None:
        raise HomeError(f"{home} has no 'invite' to check signatures with: it has not joined a swarm, or has lost it")
    return invite.root_key


def all_readers(home: Home, root_key: bytes, share: Share | None = None) -> Iterator[HomeReader]:
    """Open the snapshot and log, and then each kept folder, newest first.

    A running node links a version into `kept/` before it drops its files, so this order misses none.
    """
    yield HomeReader(home / "snapshot", home / "log", root_key, share)
    for folder in reversed(kept_folders(home)):
        yield HomeReader(folder, folder, root_key, share)


def copies_of(seal: Seal, home: Home, root_key: bytes) -> list[DiskWeights]:
    """Return whatever a home and its owners' folders have of one version."""
    readers = (reader for folder in (home, *home.owner_homes()) for reader in all_readers(folder, root_key))
    return [version.weights for reader in readers for version in reader.versions() if version.seal == seal]


def kept_seals(home: Home) -> list[Seal]:
    """List the versions that can be rebuilt, oldest first."""
    seals = {kept.seal.position: kept.seal for listed in _listings(home) for kept in listed if kept.is_whole}
    return [seals[position] for position in sorted(seals)]


def open_kept(home: Home, wanted: int | Position | None = None, may_be_partial: bool = False) -> KeptVersion:
    """Open a kept version, by default the newest. A number that two terms have used means the later term's.

    With `may_be_partial`, it need not have the segments that a trainer's owners keep on other disks.
    """
    if home.is_owners:
        raise NotKeptError(f"{home} is the folder of one of a trainer's owners: use {home.trainers_home()} as the home")
    seen: set[Position] = set()
    partial: KeptVersion | None = None
    for listed in _listings(home):
        matches = [it for it in listed if wanted in (None, it.seal.position, it.seal.position.version)]
        if whole := [kept for kept in matches if kept.is_whole]:
            return whole[-1]
        partial = partial or next((kept for kept in reversed(matches) if kept.seal.is_indexed), None)
        seen.update(kept.seal.position for kept in listed if kept.is_whole)
    if partial is not None and home.owner_homes():
        if may_be_partial:
            return partial
        raise NotKeptError(_describe_gap(partial))
    if not seen:
        raise NotKeptError(f"{home} keeps no whole version: 'p2psync doctor' says why")
    name = position_name(wanted) if isinstance(wanted, Position) else wanted
    raise NotKeptError(f"version {name} is not kept in {home}, which keeps {describe_positions(seen)}")


def _listings(home: Home) -> Iterator[list[KeptVersion]]:
    """Yield the versions of each of the home's own readers, whole or not."""
    root_key = root_key_of(home)
    share = home.share().share
    by_seal: dict[bytes, list[DiskWeights]] = defaultdict(list)
    owners = home.owner_homes()
    for folder in [home, *owners] if owners else []:
        for seal, weights in chain.from_iterable(reader.versions() for reader in all_readers(folder, root_key)):
            by_seal[seal.digest].append(weights)
    for reader in all_readers(home, root_key, share if share is not None and share.globs else None):
        yield [KeptVersion(home, version, tuple(by_seal[version.seal.digest])) for version in reader.versions()]


def _describe_gap(kept: KeptVersion) -> str:
    lacking = kept.table.describe_segments(~kept.present())
    return (
        f"{kept.home} lacks {lacking} of version {kept.seal.position.version}, which the trainer's other hosts held: "
        "copy their folders into its 'nodes', or use the home of a relay or of a whole worker"
    )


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
