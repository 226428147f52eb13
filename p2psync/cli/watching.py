"""`publish --watch`: finding each checkpoint in a training folder once it is complete."""

import os
import re
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from blake3 import blake3

from p2psync.cli.ordering import natural_order
from p2psync.cli.output import complain
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import CheckpointError
from p2psync.store.files import write_whole
from p2psync.store.folder import is_shard, may_hold_weights, reading, weight_files
from p2psync.store.home import Home

_STILL_SECONDS = 1.0  # how long a checkpoint must stay unchanged
_SIDE_FILE_SECONDS = 10.0  # and how long, if it lacks side files that the one before it had
_UNFINISHED = re.compile(r"^(\.|tmp[._-]?)|[._-](tmp|partial|incomplete|temp(?=(\.[a-z]+)?$))(?=\.|$)")

_Stamp = list[tuple[bytes, int, int]]  # each file's name, size and time


class _Content(Packed, frozen=True):
    """What tells weights that were saved from old ones that were touched, renamed or copied."""

    digest: bytes
    inodes: list[int]


class _Done(Packed, frozen=True):
    weights: _Stamp
    is_overtaken: bool  # it was incomplete when a later one was published
    content: _Content | None = None  # as of when it last opened
    turn: int = 0  # counts publications, and is 0 if it was skipped


@dataclass
class _Candidate:
    """What is known of a checkpoint since its files last changed."""

    stamp: _Stamp
    since: float
    fault: str | None = None  # why it did not open
    content: _Content | None = None  # once it has opened
    side_files: set[str] = field(default_factory=set)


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
        self._is_saved = True
        self._seen: dict[Path, _Candidate] = {}
        self._told_faults: dict[Path, str] = {}
        self._usual_side_files: set[str] = set()
        self._ignored: dict[Path, tuple[_Stamp, float]] = {}
        self._told_ignored: set[Path] = set()

    def next_ready(self) -> Path | None:
        """The first that is complete. One that is broken and has stopped changing holds up none after it."""
        if not self._is_saved:
            self._save()
        numbered, now = self._numbered(), time.monotonic()
        candidates = [path for path in numbered if not _why_ignored(path) and self._is_new(path)]
        self._note_ignored(list(filter(_why_ignored, numbered)), now)
        for path in self._seen.keys() - set(candidates):
            self._forget(path)
            if not os.path.exists(path):
                complain(f"skipped {path}: it was deleted before it could be published")
        for path in candidates:
            stamp = _stamp(path)
            if path not in self._seen or self._seen[path].stamp != stamp:
                self._seen[path] = _Candidate(stamp, now)
        for number, path in enumerate(candidates):
            seen = self._seen[path]
            if now - seen.since < _STILL_SECONDS:
                if _weights_in(seen.stamp):
                    return None
                continue  # perhaps a folder of logs, which never stops changing
            if not self._opens(path):
                continue
            if reason := self._why_old(path):
                complain(f"skipped {path}: {reason}")
                self._remember(path)
                continue
            if self._usual_side_files - seen.side_files and now - seen.since < _SIDE_FILE_SECONDS:
                return None
            for earlier in filter(self._seen.__contains__, candidates[:number]):
                complain(f"skipped {earlier}: {self._seen[earlier].fault or 'it has no weights'}")
                self._remember(earlier, is_overtaken=not self._is_only_touched(earlier))
            self._usual_side_files = seen.side_files
            return path
        self._tell_faults(candidates)
        return None

    def mark_done(self, path: Path) -> None:
        for unfinished in self._ignored:
            name = _UNFINISHED.sub("", unfinished.name)
            is_earlier = natural_order(name) < natural_order(path.name)
            if is_earlier and not os.path.lexists(self._folder / name):
                self._done.setdefault(_key(self._folder / name), _Done([], is_overtaken=True))
        self._remember(path, turn=1 + max((done.turn for done in self._done.values()), default=0))

    def _remember(self, path: Path, is_overtaken: bool = False, turn: int = 0) -> None:
        before = self._done.get(_key(path), _Done([], False))
        content = self._seen[path].content or before.content
        self._done[_key(path)] = _Done(_weights_in(self._seen[path].stamp), is_overtaken, content, turn or before.turn)
        self._forget(path)
        self._save()

    def _save(self) -> None:
        self._is_saved = False  # in case the disk is full
        write_whole(self._record, pack(self._done))
        self._is_saved = True

    def _forget(self, path: Path) -> None:
        del self._seen[path]
        self._told_faults.pop(path, None)

    def _tell_faults(self, candidates: list[Path]) -> None:
        for path in filter(self._seen.__contains__, candidates):
            if (fault := self._seen[path].fault) is not None and self._told_faults.get(path) != fault:
                self._told_faults[path] = fault
                complain(f"waiting for {path}: {fault}")

    def _why_old(self, path: Path) -> str | None:
        """Why publishing it would take the workers back, though no trainer has gone back."""
        key, content, weights = _key(path), self._seen[path].content, _weights_in(self._seen[path].stamp)
        assert content is not None
        if key in self._done and self._done[key].is_overtaken:
            return "it was finished only after a later checkpoint was published"
        here = {each: done for each, done in self._done.items() if each.rpartition("/")[0] == _key(self._folder)}
        last = max(here, key=lambda each: here[each].turn, default=key)
        if last == key or not (served := here[last].content):
            return None
        if self._is_only_touched(path):
            return "its weights were touched, and not saved again"
        for each, done in here.items():
            is_renamed = (done.content, done.weights) == (content, weights)
            is_old_copy = done.content is not None and done.content.digest == content.digest != served.digest
            if key not in here and (is_renamed or is_old_copy):
                return f"it has the weights of {unquote(each.rpartition('/')[2])}"
        is_earlier = natural_order(unquote(key)) < natural_order(unquote(last))
        if is_earlier and _saved_at(weights) <= _saved_at(here[last].weights):
            return "it is older than a later checkpoint that was published"
        return None

    def _is_only_touched(self, path: Path) -> bool:
        if (done := self._done.get(_key(path))) is None or done.content is None:
            return False
        try:
            return done.content == (self._seen[path].content or _content_of(path))
        except CheckpointError:
            return False

    def _note_ignored(self, paths: list[Path], now: float) -> None:
        """A line for each that has weights and has stopped changing: its name may be meant to stay."""
        before, self._ignored = self._ignored, {}
        self._told_ignored &= set(paths)
        for path in paths:
            stamp = _stamp(path)
            since = before[path][1] if path in before and before[path][0] == stamp else now
            self._ignored[path] = stamp, since
            if now - since >= _STILL_SECONDS and _weights_in(stamp) and path not in self._told_ignored:
                self._told_ignored.add(path)
                complain(f"ignoring {path}: {_why_ignored(path)}")

    def _numbered(self) -> list[Path]:
        """Only names with a number: beside its checkpoints, a trainer writes logs and folders like `runs`."""
        try:
            paths = [path for path in self._folder.iterdir() if os.path.isdir(path) or may_hold_weights(path.name)]
        except FileNotFoundError:
            return []
        numbered = [path for path in paths if re.search("[0-9]", path.name)]
        return sorted(numbered, key=lambda path: natural_order(path.name))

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
        seen = self._seen[path]
        if seen.fault is None and seen.content is None:
            try:
                seen.content, seen.side_files = self._open(path)
            except CheckpointError as error:
                seen.fault = str(error)
        return seen.fault is None

    def _open(self, path: Path) -> tuple[_Content, set[str]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # publishing gives them
            table = open_checkpoint(path).table
        if not table.tensors:
            raise CheckpointError("it has no tensors")
        if (done := self._done.get(_key(path))) and not done.is_overtaken:
            # Halfway through saving over a checkpoint, it opens well and mixes two steps.
            stale = _weight_names(path) & {name for name, *_ in set(done.weights) & set(self._seen[path].stamp)}
            if stale:
                raise CheckpointError(f"it is being saved again, and {os.fsdecode(min(stale))} is still the old one")
        return _content_of(path), set(table.files)


def _why_ignored(path: Path) -> str | None:
    if _UNFINISHED.search(path.name):
        return "its name marks it as unfinished"
    if is_shard(path.name) and not os.path.isdir(path):
        return "it is one shard of a model. Save each model in a folder with a number in its name"
    target = Path(os.path.realpath(path))
    is_beside = target != path and target.parent == path.parent
    if is_beside and re.search("[0-9]", target.name) and not _UNFINISHED.search(target.name):
        return f"it is a link to {target.name}"
    return None


def _content_of(path: Path) -> _Content:
    digest, inodes = blake3(), []
    for file in weight_files(path):
        with reading(file), file.open("rb") as stream:
            inodes.append(os.fstat(stream.fileno()).st_ino % 2**63)
            while block := stream.read(1 << 20):
                digest.update(block)
    return _Content(digest.digest(), inodes)


def _saved_at(weights: _Stamp) -> int:
    return max((when for *_, when in weights), default=0)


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
