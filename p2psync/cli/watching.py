"""`publish --watch`: finding each checkpoint in a training folder once it is complete."""

import re
import time
from pathlib import Path

from p2psync.cli.output import complain
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.packing import pack, unpack
from p2psync.errors import CheckpointError
from p2psync.store.checkpoint import TORCH_SUFFIXES
from p2psync.store.files import write_whole
from p2psync.store.home import Home

_STILL_SECONDS = 1.0  # how long a checkpoint must stay unchanged
_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)

_Stamp = list[tuple[str, int, int]]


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
        self._done: dict[str, _Stamp] = {}  # by path: the weights that were taken or skipped
        if self._record.is_file():
            self._done = unpack(self._record.read_bytes(), dict[str, _Stamp], str(self._record))
        self._seen: dict[Path, tuple[_Stamp, float]] = {}
        self._faults: dict[Path, str] = {}

    def next_ready(self) -> Path | None:
        """The first that is complete. One that is broken and has stopped changing holds up none after it."""
        candidates, now = self._candidates(), time.monotonic()
        for path in self._seen.keys() - set(candidates):
            del self._seen[path]
            if not path.exists():
                complain(f"skipped {path}: it was deleted before it could be published")
        for path in candidates:
            stamp = _stamp(path)
            if path not in self._seen or self._seen[path][0] != stamp:
                self._seen[path] = stamp, now
                self._faults.pop(path, None)
        for number, path in enumerate(candidates):
            if now - self._seen[path][1] < _STILL_SECONDS:
                return None
            if self._opens(path):
                for earlier in candidates[:number]:
                    complain(f"skipped {earlier}: {self._faults[earlier]}")
                    self.mark_done(earlier)
                return path
        return None

    def mark_done(self, path: Path) -> None:
        self._done[_key(path)] = _weights_in(path, self._seen.pop(path)[0])
        write_whole(self._record, pack(self._done))

    def _candidates(self) -> list[Path]:
        """Only names with a number: beside its checkpoints, a trainer writes logs and folders like `runs`."""
        try:
            paths = [path for path in self._folder.iterdir() if path.is_dir() or path.suffix in _SUFFIXES]
        except FileNotFoundError:
            return []
        numbered = [path for path in paths if re.search("[0-9]", path.name) and not path.name.startswith((".", "tmp"))]
        return sorted(filter(self._is_new, numbered), key=lambda path: natural_order(path.name))

    def _is_new(self, path: Path) -> bool:
        """A trainer that resumes from an older checkpoint writes the same names again, with other weights."""
        taken = self._done.get(_key(path))
        return taken is None or _weights_in(path, _stamp(path)) not in (taken, [])

    def _opens(self, path: Path) -> bool:
        if path not in self._faults:
            try:
                open_checkpoint(path)
            except CheckpointError as error:
                self._faults[path] = str(error)
        return path not in self._faults


def _key(path: Path) -> str:
    return path.as_uri()


def _weights_in(path: Path, stamp: _Stamp) -> _Stamp:
    """A trainer adds its optimizer's state after the weights, which must not count as a new checkpoint."""
    return [file for file in stamp if path.suffix in _SUFFIXES or ".safetensors" in file[0] or "_model" in file[0]]


def _stamp(path: Path) -> _Stamp:
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return [(ascii(file.name), (found := file.stat()).st_size, found.st_mtime_ns) for file in files]
    except OSError:
        return []
