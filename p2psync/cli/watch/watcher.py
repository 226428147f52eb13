"""`publish --watch`: finding each checkpoint in a training folder once it is complete."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from p2psync.checkpoint.file_names import UNFINISHED
from p2psync.checkpoint.rival_weights import rivals_of
from p2psync.checkpoint.weight_files import weight_files
from p2psync.cli.ui.ordering import natural_order
from p2psync.cli.ui.output import complain
from p2psync.cli.watch.doubts import DOUBT_SECONDS, Doubt, DoubtTimer
from p2psync.cli.watch.evidence import Evidence
from p2psync.cli.watch.ignored import IgnoredPaths
from p2psync.cli.watch.listing import (
    Stamp,
    has_number,
    inode_of,
    possible_checkpoints,
    side_files_in,
    stamp_of,
    weights_in,
    why_ignored,
)
from p2psync.cli.watch.markers import has_marker
from p2psync.cli.watch.moved_runs import MoveDetector
from p2psync.cli.watch.record import RecordEntry, WatchRecord
from p2psync.cli.watch.survey import OpenedCheckpoint, TensorCounts, open_and_survey, read_weights
from p2psync.errors import CheckpointError, Error
from p2psync.store.disk.kept_versions import open_kept
from p2psync.store.home.home import Home
from p2psync.system.holes import has_hole
from p2psync.system.open_writers import OpenWriterError

_STILL_SECONDS = 1.0  # how long a checkpoint must stay unchanged
_SIDE_FILE_SECONDS = 10.0  # and how long, if it lacks side files that the one before it had


@dataclass
class _Candidate:
    """What is known of a checkpoint since its files last changed."""

    stamp: Stamp
    since: float
    was_seen_arriving: bool = False  # a file was missing, short or hollow. This outlasts changes
    opened: OpenedCheckpoint | None = None
    is_broken: bool = False  # it does not open, and will not until its files change
    obstacle: str | None = None  # why it is not published yet
    doubts: list[Doubt] = field(default_factory=list)


class Watcher:
    """Says which checkpoint of a folder to publish next, and tells the user why others wait or are skipped.

    A checkpoint is new, then still, then opened, and ends in the home's record as published or skipped. Any change to
    its files makes it new again. This class has the order and the clock; `Evidence` judges each checkpoint. The loop
    of `publish` calls `next_ready`, and then `mark_done` or `mark_failed`.
    """

    def __init__(self, folder: Path, home: Home) -> None:
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder, so it cannot be watched")
        if not folder.exists():
            complain(f"{folder} does not exist yet; waiting for it")
        self._folder = folder.resolve()
        self._home = home
        self._record = WatchRecord(home, self._folder)
        self._moves = MoveDetector(self._record)
        self._seen: dict[Path, _Candidate] = {}
        self._doubt_timer = DoubtTimer()
        self._counts_of_version: tuple[int, TensorCounts | None] = 0, None
        self._told: dict[Path, str] = {}
        self._ignored = IgnoredPaths(_STILL_SECONDS)

    def next_ready(self, version: int = 0) -> Path | None:
        """Returns the first checkpoint that is complete and new, or None.

        One that is incomplete, and has stopped changing, holds up none after it.
        `version` is the swarm's latest, which may have come from elsewhere than this folder.
        """
        self._record.save()
        now = time.monotonic()
        candidates = self._find_candidates(now)
        for number, path in enumerate(candidates):
            seen = self._seen[path]
            if now - seen.since < _STILL_SECONDS:
                if weights_in(seen.stamp):
                    return None
                continue  # perhaps a folder of logs, which never stops changing
            if seen.opened is None and not seen.is_broken:
                if self._moves.follow():
                    return None
                self._open(path)
            if seen.opened is None or not self._is_whole_and_new(path, seen.opened, version, now):
                continue
            if self._lacks_side_files(seen.opened) and now - seen.since < _SIDE_FILE_SECONDS:
                return None
            if stamp_of(path) != seen.stamp:  # it was read for a while
                return None
            self._skip_overtaken(candidates[:number])
            return path
        self._tell_obstacles()
        return None

    def mark_done(self, path: Path, version: int = 0) -> None:
        """Records that what `next_ready` returned has been published as `version`."""
        for unfinished in filter(has_number, self._ignored.paths):
            finished = self._folder / UNFINISHED.sub("", unfinished.name)
            is_earlier = natural_order(finished.name) < natural_order(path.name)
            if is_earlier and not os.path.lexists(finished) and self._record.get(finished) is None:
                self._record.put(finished, RecordEntry([], is_overtaken=True))
        doubts = tuple(doubt.key for doubt in self._seen[path].doubts)
        self._remember(path, turn=self._record.next_turn(), version=version, doubts=doubts)
        self._doubt_timer.keep_only(doubt for seen in self._seen.values() for doubt in seen.doubts)

    def mark_failed(self, path: Path, error: CheckpointError) -> None:
        """Sets a checkpoint aside. It is tried again once its files change, or their writer closes them."""
        seen = self._seen[path]
        seen.opened = None
        seen.obstacle = str(error)
        seen.is_broken = not isinstance(error, OpenWriterError)

    def _skip_overtaken(self, earlier: list[Path]) -> None:
        """Gives up on the checkpoints that still wait, since a later one is about to be published."""
        for path in earlier:
            if path in self._seen:
                complain(f"skipped {path}: {self._seen[path].obstacle or 'it has no weights'}")
                self._remember(path, is_overtaken=not self._is_only_touched(path))

    def _find_candidates(self, now: float) -> list[Path]:
        paths = possible_checkpoints(self._folder)
        ignored = list(filter(why_ignored, paths))
        self._ignored.update(ignored, now)
        stamps = {path: stamp_of(path) for path in paths if path not in ignored}
        last = self._record.last()
        last_path = None if last is None else last.path
        candidates = [path for path in stamps if self._is_new(path, stamps[path], is_last=path == last_path)]
        for path in self._seen.keys() - set(candidates):
            self._forget(path)
            if not os.path.exists(path):
                complain(f"skipped {path}: it was deleted before it could be published")
        for path in candidates:
            before = self._seen.get(path)
            if before is None or before.stamp != stamps[path]:
                self._seen[path] = _Candidate(stamps[path], now, before is not None and before.was_seen_arriving)
        return candidates

    def _is_new(self, path: Path, stamp: Stamp, is_last: bool) -> bool:
        """A trainer that resumes from an older checkpoint writes the same names again, with other weights."""
        entry = self._record.get(path)
        if entry is None:
            return True
        if is_last and entry.side_files is None:  # release 0.1.0 did not note them, so they count from now
            self._record.put(path, replace(entry, side_files=side_files_in(stamp)))
        elif is_last and weights_in(stamp) and set(side_files_in(stamp)) - set(entry.side_files or ()):
            return True
        written = {name for name, *_ in set(weights_in(stamp)) - set(entry.weights)}
        return bool(written) and (entry.is_overtaken or _holds_the_model(path, written))

    def _open(self, path: Path) -> None:
        seen = self._seen[path]
        try:
            seen.was_seen_arriving |= any(map(has_hole, weight_files(path)))
            seen.opened = open_and_survey(path)
        except CheckpointError as error:
            self.mark_failed(path, error)
            seen.was_seen_arriving |= seen.is_broken

    def _is_whole_and_new(self, path: Path, opened: OpenedCheckpoint, version: int, now: float) -> bool:
        """Judges a checkpoint that has opened. One that fails is skipped for good, or is given an obstacle."""
        seen = self._seen[path]
        evidence = Evidence(path, seen.stamp, opened, self._record)
        if evidence.is_unchanged():
            self._remember(path)
            return False
        seen.obstacle = evidence.why_unfinished()
        if seen.obstacle is not None:
            return False
        if reason := evidence.why_old(version):
            complain(f"skipped {path}: {reason}")
            self._remember(path)
            return False
        seen.doubts = evidence.doubts(self._last_counts(version), seen.was_seen_arriving)
        if self._moves.may_be_a_copy(path, opened.content):
            seen.doubts.append(Doubt("copy", "it was published before, as if its folder were still being copied"))
        last = self._record.last()
        accepted = () if last is None else last.entry.doubts
        pending = [it for it in seen.doubts if it.key not in accepted and not self._doubt_timer.has_run_out(it, now)]
        seen.obstacle = pending[0].line if pending else None
        return not pending

    def _last_counts(self, version: int) -> TensorCounts | None:
        """Counts the tensors of the swarm's latest version, from the record or else from the home."""
        last = self._record.last()
        if last is not None and last.entry.survey is not None and last.entry.version >= version:
            return last.entry.survey.counts
        if self._counts_of_version[0] != version:
            with suppress(Error, OSError):
                self._counts_of_version = version, TensorCounts.of(open_kept(self._home).table)
        return self._counts_of_version[1]

    def _lacks_side_files(self, opened: OpenedCheckpoint) -> bool:
        last = self._record.last()
        if last is None or last.entry.survey is None:
            return False
        return bool(last.entry.survey.side_files.keys() - opened.survey.side_files.keys())

    def _is_only_touched(self, path: Path) -> bool:
        entry = self._record.get(path)
        if entry is None or entry.content is None:
            return False
        opened = self._seen[path].opened
        try:
            return entry.content == (read_weights(path)[0] if opened is None else opened.content)
        except CheckpointError:
            return False

    def _remember(self, path: Path, is_overtaken: bool = False, **publication: object) -> None:
        """Moves a candidate into the record. `publication` has the entry's fields if it was published."""
        seen = self._seen[path]
        entry = replace(
            self._record.get(path) or RecordEntry([], False),
            weights=weights_in(seen.stamp),
            is_overtaken=is_overtaken,
            side_files=side_files_in(seen.stamp),
            has_marker=has_marker(seen.stamp),
            folder_inode=inode_of(self._folder),
            is_copied=False,
            **publication,
        )
        if seen.opened is not None:
            entry = replace(entry, content=seen.opened.content, survey=seen.opened.survey)
        self._record.put(path, entry)
        self._forget(path)
        self._record.save()

    def _forget(self, path: Path) -> None:
        del self._seen[path]
        self._told.pop(path, None)

    def _tell_obstacles(self) -> None:
        for path, seen in self._seen.items():
            if seen.obstacle is not None and self._told.get(path) != seen.obstacle:
                self._told[path] = seen.obstacle
                is_doubt = any(doubt.line == seen.obstacle for doubt in seen.doubts)
                outlook = f". If that lasts {DOUBT_SECONDS / 60:g} minutes, it is published as it is"
                complain(f"waiting for {path}: {seen.obstacle}{outlook if is_doubt else ''}")


def _holds_the_model(path: Path, names: set[bytes]) -> bool:
    """Whether any of these files is of the model, in any format. A value head beside it makes no new checkpoint."""
    try:
        files = list(weight_files(path))
        if path.is_dir():
            files += [file for rival in rivals_of(files[0].parent, files) for file in rival]
    except CheckpointError:
        return True
    return not names.isdisjoint(os.fsencode(file.name) for file in files)
