"""Checking a home against its signed root. It changes nothing, and a node may be running."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Segment
from p2psync.errors import Error, FormatError, MismatchError
from p2psync.protocol.records import NOTHING, Position
from p2psync.store.disk.home_reader import DiskVersion, HomeReader
from p2psync.store.disk.retained_versions import LIST_NAME, kept_folders, read_list
from p2psync.store.home.home import Home
from p2psync.store.home.keys import ROOT_KEY, TRAINER_KEY, read_credentials
from p2psync.store.home.quota import measure

T = TypeVar("T")

Progress = Callable[[int, int], object]  # takes the bytes that were checked of a version, and its size

_FETCH_ADVICE = "Start the node, or restart it, where it can reach a peer: it fetches what it lacks"
_KEPT_ADVICE = "Only export and rollback need it. Another node's home may keep the same versions"


class Finding(NamedTuple):
    """Something that is wrong with one file or folder."""

    path: Path
    problem: str  # it names the file too
    advice: str


@dataclass
class Audit:
    """What `audit` found out about a home."""

    small_files_parse: bool = True  # the format, the keys, the invite and the positions
    position: Position | None = None  # the newest version that was rebuilt, every segment, to its signed root
    root: bytes | None = None
    floor: Position | None = None  # what the node must reach to be ready
    kept: list[Position] = field(default_factory=list)  # oldest first; those before `position` by their headers alone
    disk_bytes: int = 0
    findings: list[Finding] = field(default_factory=list)


def audit(home: Home, threads: int = 1, on_progress: Progress = lambda done, total: None) -> Audit:
    """Check a home's small files and rebuild its newest version. Damage is returned as findings, and never raised."""
    return _Auditor(home, threads, on_progress).run()


class _Auditor:
    """One run of `audit`, which collects the result as it goes."""

    def __init__(self, home: Home, threads: int, on_progress: Progress) -> None:
        self._home = home
        self._threads = threads
        self._on_progress = on_progress
        self._result = Audit()
        self._kept = set[Position]()
        self._broken: set[Segment] = set()  # in a later version, and so the first to try in an earlier one

    def run(self) -> Audit:
        home = self._home
        result = self._result
        if not self._is_known_format():
            return result
        result.disk_bytes = measure(home)
        root_key = self._check_small_files()
        if root_key is not None:
            self._run_check(home / "snapshot", _FETCH_ADVICE, partial(self._check_newest, root_key))
            for folder in reversed(kept_folders(home)):
                self._run_check(folder, _KEPT_ADVICE, partial(self._check_kept_folder, folder, root_key))
        result.kept = sorted(self._kept)
        for owner in home.owner_homes():
            of_owner = audit(owner, self._threads, self._on_progress)
            result.findings += of_owner.findings
            result.disk_bytes += of_owner.disk_bytes
        return result

    def _is_known_format(self) -> bool:
        advice = "Check the folder's name and the release of p2psync. Nothing else was checked"
        exists = self._read_small_file("format", advice, self._home.exists)
        if exists is False:
            self._add_small_file_finding(
                "format", f"{self._home} has no 'format' file, so it is not a p2psync home", advice
            )
        return bool(exists)

    def _check_small_files(self) -> bytes | None:
        """Check the keys, the invite and the positions. Returns the swarm's root key, if the invite can be read."""
        home = self._home
        restore = "Put back a copy of it"
        if (home / "identity.key").exists():  # or reading it would make one
            self._read_small_file("identity.key", "Remove it, and the node gets a new peer id", home.identity)
        self._read_small_file("addresses", "Correct it, or remove it", home.addresses)
        # The floor is read before the weights, which a running node writes first.
        for name in ("floor", "reserved", "granted"):
            position = self._read_small_file(
                name, "Stop the node, and remove it and its copy", partial(home.position, name)
            )
            if name == "floor" and position != NOTHING:
                self._result.floor = position
            if position is not None:
                for path in home.damaged_copies(name):
                    self._add_finding(
                        path, f"{path} is damaged, and its twin is used", "It is written anew when it moves on"
                    )
        invite = self._read_small_file("invite", f"{restore}, from any node of the swarm", home.invite)
        if invite is None:
            if not (home / "invite").exists() and self._result.disk_bytes:
                self._add_small_file_finding(
                    "invite", f"{home / 'invite'} is missing, so no signature can be checked", restore
                )
            return None
        for name, advice in [(ROOT_KEY, restore), (TRAINER_KEY, f"{restore}, or run 'p2psync key replace'")]:
            if (home / name).exists():
                self._read_small_file(name, advice, partial(read_credentials, home / name, invite.root_key))
        return invite.root_key

    def _check_newest(self, root_key: bytes) -> None:
        result = self._result
        reader = HomeReader(self._home / "snapshot", self._home / "log", root_key, self._home.share().share)
        versions = list(reader.versions())
        self._rebuild_newest(reader, versions)
        self._report_files(reader, _FETCH_ADVICE)
        floor = max(result.floor or NOTHING, reader.newest_named)
        if floor == NOTHING:
            return
        result.floor = floor
        if (result.position or NOTHING) < floor:
            lacking = len(versions[-1].weights.missing) if versions else 0
            why = f": {lacking} segments are missing, as they also are during a download" if lacking else ""
            problem = f"{reader.snapshot} and {reader.log} do not lead to all of version {floor.version}{why}"
            self._add_finding(reader.snapshot if lacking else reader.log, problem, _FETCH_ADVICE)

    def _check_kept_folder(self, folder: Path, root_key: bytes) -> None:
        reader = HomeReader(folder, folder, root_key, self._home.share().share)
        versions = list(reader.versions())
        try:
            listed = {seal.position for seal in read_list(folder, root_key)}
        except FileNotFoundError:
            return  # it is being made or removed
        except FormatError as error:
            path = folder / LIST_NAME
            self._add_finding(path, f"{path} is damaged: {error}", "Export from it now: a start removes it")
            listed = set()
        self._rebuild_newest(reader, versions)
        self._report_files(reader, _KEPT_ADVICE)
        rebuilt = set(self._kept)
        # The folder may be of an earlier share, and then nothing says which segments it should have.
        if self._home.has_share and listed - rebuilt and versions and self._rebuilds(versions[-1]):
            rebuilt.update(version.seal.position for version in versions)
        if lost := sorted(listed - rebuilt):
            self._add_finding(
                folder, f"{folder} cannot rebuild {len(lost)} of its versions, from {lost[0].version} on", _KEPT_ADVICE
            )

    def _rebuild_newest(self, reader: HomeReader, versions: list[DiskVersion]) -> None:
        """Read versions in full, newest first, until one of the home's has passed. The rest count by their headers."""
        whole = [version for version in versions if not version.weights.missing]
        is_damaged = False
        while whole and self._result.position is None:
            if self._rebuilds(whole[-1]):
                self._result.position = whole[-1].seal.position
                self._result.root = whole[-1].seal.root
            else:
                whole.pop()
                is_damaged = True
        if is_damaged:
            reader.check_patches()
        self._kept.update(version.seal.position for version in whole)

    def _rebuilds(self, version: DiskVersion) -> bool:
        table = version.weights.table
        selection = version.weights.selection
        present = version.weights.present()

        def is_intact(index: int) -> bool:
            try:
                version.weights.read(index)
            except MismatchError:
                self._broken.add(table.segments[index])
                return False
            return True

        def with_progress() -> Iterator[bool]:
            done = 0
            indices = present.nonzero()[0].tolist()
            for index, passed in zip(indices, ordered_map(is_intact, indices, self._threads), strict=True):
                done += table.segments[index].size
                self._on_progress(done, selection.size)
                yield passed

        suspects = [index for index in map(table.index_of, self._broken) if index is not None and present[index]]
        return all(map(is_intact, suspects)) and all(with_progress())

    def _report_files(self, reader: HomeReader, advice: str) -> None:
        packs = dict.fromkeys(reader.packs.damaged, "a segment does not match its hash")
        for path, reason in sorted((packs | reader.damaged).items()):
            self._add_finding(path, f"{path} is damaged: {reason}", advice)

    def _read_small_file(self, name: str, advice: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (Error, OSError) as error:
            self._add_small_file_finding(name, str(error), advice)
            return None

    def _run_check(self, path: Path, advice: str, check: Callable[[], None]) -> None:
        try:
            check()
        except (Error, OSError) as error:
            self._add_finding(path, f"{path} cannot be checked: {error}", advice)

    def _add_small_file_finding(self, name: str, problem: str, advice: str) -> None:
        self._result.small_files_parse = False
        self._add_finding(self._home / name, problem, advice)

    def _add_finding(self, path: Path, problem: str, advice: str) -> None:
        self._result.findings.append(Finding(path, problem, advice))
