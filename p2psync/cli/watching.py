"""`publish --watch`: finding each checkpoint in a training folder once it is complete."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from p2psync.cli.output import complain
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import CheckpointError
from p2psync.store.files import write_whole
from p2psync.store.folder import may_hold_weights, weight_files
from p2psync.store.home import Home

_STILL_SECONDS = 1.0  # how long a checkpoint must stay unchanged
_SIDE_FILE_SECONDS = 10.0  # and how long, if it lacks side files that the one before it had
_UNFINISHED = re.compile(r"^(\.|tmp)|[._-](tmp|temp|partial|incomplete)(\.|$)")

_Stamp = list[tuple[bytes, int, int]]  # each file's name, size and time


class _Done(Packed, frozen=True):
    weights: _Stamp
    is_overtaken: bool  # it was incomplete when a later one was published


def natural_order(name: str) -> list[tuple[str, int]]:
    """checkpoint-9 comes before checkpoint-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


class Watcher:
    def __init__(self, folder: Path, home: Home) -> None:
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder, so it cannot be watched")
        if not folder.exists():
            complain(f"{folder} does not exist yet; waiting for it")
        self._folder, self._record = folder.resolve(), home / "watched"
        # Kept in the home: after a restart, publishing the old checkpoints again would take the workers back in time.
        self._done: dict[str, _Done] = {}  # by path
        if self._record.is_file():
            self._done = unpack(self._record.read_bytes(), dict[str, _Done], str(self._record))
        self._seen: dict[Path, tuple[_Stamp, float]] = {}
        self._faults: dict[Path, str] = {}
        self._told: dict[Path, str] = {}
        self._side_files: dict[Path, set[str]] = {}  # of those that opened
        self._usual_side_files: set[str] = set()

    def next_ready(self) -> Path | None:
        """The first that is complete. One that is broken and has stopped changing holds up none after it."""
        candidates, now = self._candidates(), time.monotonic()
        for path in self._seen.keys() - set(candidates):
            self._forget(path)
            if not os.path.exists(path):
                complain(f"skipped {path}: it was deleted before it could be published")
        for path in candidates:
            stamp = _stamp(path)
            if path not in self._seen or self._seen[path][0] != stamp:
                self._seen[path] = stamp, now
                self._faults.pop(path, None)
                self._side_files.pop(path, None)
        for number, path in enumerate(candidates):
            stamp, since = self._seen[path]
            if now - since < _STILL_SECONDS:
                if _weights_in(stamp):
                    return None
                continue  # perhaps a folder of logs, which never stops changing
            if not self._opens(path):
                continue
            if (done := self._done.get(_key(path))) and done.is_overtaken:
                complain(f"skipped {path}: it was finished only after a later checkpoint was published")
                self.mark_done(path)
                continue
            if self._usual_side_files - self._side_files[path] and now - since < _SIDE_FILE_SECONDS:
                return None
            for earlier in filter(self._seen.__contains__, candidates[:number]):
                complain(f"skipped {earlier}: {self._faults.get(earlier, 'it has no weights')}")
                self.mark_done(earlier, is_overtaken=True)
            self._usual_side_files = self._side_files[path]
            return path
        for path, fault in self._faults.items():
            if self._told.get(path) != fault:
                self._told[path] = fault
                complain(f"waiting for {path}: {fault}")
        return None

    def mark_done(self, path: Path, is_overtaken: bool = False) -> None:
        self._done[_key(path)] = _Done(_weights_in(self._seen[path][0]), is_overtaken)
        self._forget(path)
        write_whole(self._record, pack(self._done))

    def _forget(self, path: Path) -> None:
        for notes in (self._seen, self._faults, self._told, self._side_files):
            notes.pop(path, None)

    def _candidates(self) -> list[Path]:
        """Only names with a number: beside its checkpoints, a trainer writes logs and folders like `runs`."""
        try:
            paths = [path for path in self._folder.iterdir() if os.path.isdir(path) or may_hold_weights(path.name)]
        except FileNotFoundError:
            return []
        numbered = [path for path in paths if re.search("[0-9]", path.name) and not _UNFINISHED.search(path.name)]
        return sorted(filter(self._is_new, numbered), key=lambda path: natural_order(path.name))

    def _is_new(self, path: Path) -> bool:
        """A trainer that resumes from an older checkpoint writes the same names again, with other weights."""
        done = self._done.get(_key(path))
        if done is None:
            return True
        written = set(_weights_in(_stamp(path))) - set(done.weights)
        return bool(written) and (done.is_overtaken or self._has_new_weights(path, written))

    @staticmethod
    def _has_new_weights(path: Path, written: set[tuple[bytes, int, int]]) -> bool:
        """Files that are added beside the weights do not make a new checkpoint."""
        try:
            return not _weight_names(path).isdisjoint(name for name, *_ in written)
        except CheckpointError:
            return True

    def _opens(self, path: Path) -> bool:
        if path not in self._faults and path not in self._side_files:
            try:
                self._side_files[path] = self._open(path)
            except CheckpointError as error:
                self._faults[path] = str(error)
        return path not in self._faults

    def _open(self, path: Path) -> set[str]:
        table = open_checkpoint(path).table
        if not table.tensors:
            raise CheckpointError("it has no tensors")
        if (done := self._done.get(_key(path))) and not done.is_overtaken:
            # Halfway through saving over a checkpoint, it opens well and mixes two steps.
            stale = _weight_names(path) & {name for name, *_ in set(done.weights) & set(self._seen[path][0])}
            if stale:
                raise CheckpointError(f"it is being saved again, and {os.fsdecode(min(stale))} is still the old one")
        return set(table.files)


def _key(path: Path) -> str:
    return path.as_uri()


def _weight_names(path: Path) -> set[bytes]:
    return {os.fsencode(file.name) for file in weight_files(path)}


def _weights_in(stamp: _Stamp) -> _Stamp:
    return [file for file in stamp if may_hold_weights(os.fsdecode(file[0]).removesuffix(".index.json"))]


def _stamp(path: Path) -> _Stamp:
    stamp = []
    with suppress(OSError):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            with suppress(OSError):  # one broken link must not hide that the rest is changing
                stamp.append((os.fsencode(file.name), (found := file.stat()).st_size, found.st_mtime_ns))
    return stamp
