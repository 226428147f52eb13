"""Telling the user of weights that are passed over because of their name."""

from pathlib import Path

from p2psync.cli.ui.output import complain
from p2psync.cli.watch.listing import Stamp, inner_checkpoint, stamp_of, weights_in, why_ignored


class IgnoredPaths:
    """Warns once of each ignored path that has stopped changing, since its name may stay. `Watcher` has one."""

    def __init__(self, still_seconds: float) -> None:
        self._still_seconds = still_seconds
        self.paths: dict[Path, tuple[Stamp, float]] = {}  # each with its files, and since when they have been so
        self._told: set[Path] = set()

    def update(self, paths: list[Path], now: float) -> None:
        before = self.paths
        self.paths = {}
        self._told &= set(paths)
        for path in paths:
            stamp = stamp_of(path)
            old_stamp, since = before.get(path, (None, now))
            if stamp != old_stamp:
                since = now
            self.paths[path] = stamp, since
            if now - since >= self._still_seconds and path not in self._told:
                self._tell(path, stamp)

    def _tell(self, path: Path, stamp: Stamp) -> None:
        if weights_in(stamp):
            complain(f"ignoring {path}: {why_ignored(path)}")
        elif inner := inner_checkpoint(path):
            complain(
                f"ignoring {path}: its checkpoints, like {inner.name}, are a level deeper. To publish them, watch it"
            )
        else:
            return
        self._told.add(path)
