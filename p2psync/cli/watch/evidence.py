"""Signs that a checkpoint is unfinished, though it opens, and that publishing it would take the workers back."""

from pathlib import Path

from p2psync.cli.ui.ordering import natural_order
from p2psync.cli.watch.doubts import Doubt
from p2psync.cli.watch.listing import Stamp, index_saved_at, saved_at, side_files_in, weights_in
from p2psync.cli.watch.markers import MARKER, has_marker, is_marker_awaited, signs_of_a_marker_to_come, why_not_tracked
from p2psync.cli.watch.record import WatchRecord
from p2psync.cli.watch.resaving import Resave
from p2psync.cli.watch.survey import ContentId, OpenedCheckpoint, TensorCounts

_INDEX_GAP = 5 * 10**9  # nanoseconds. A quick copy also writes files in any order


class Evidence:
    """Judges a checkpoint that has opened against the record of earlier ones. `Watcher` makes one at each look."""

    def __init__(self, path: Path, stamp: Stamp, opened: OpenedCheckpoint, record: WatchRecord) -> None:
        self._path = path
        self._stamp = stamp
        self._weights = weights_in(stamp)
        self._opened = opened
        self._record = record
        self._entry = record.get(path)
        last = record.last()
        self._last_path = path if last is None else last.path
        self._last = None if last is None else last.entry
        self._did_the_last_have_a_marker = self._last is not None and self._last.has_marker
        self._resave = None
        if self._entry is not None and not self._entry.is_overtaken and not self._entry.is_copied:
            self._resave = Resave(self._entry, self._weights, opened.survey)

    def is_unchanged(self) -> bool:
        """Whether it is in the record, and has only been copied, or gained files that do not matter."""
        entry = self._entry
        if entry is None or entry.is_overtaken:
            return False
        if entry.content is None:
            return self._resave is not None and not self._resave.rewritten
        is_saved_again = self._resave is not None and bool(self._resave.rewritten)
        if is_saved_again or entry.content.digest != self._opened.content.digest:
            return False
        if self._path != self._last_path:
            return True
        if entry.survey is None:
            return entry.is_copied or set(side_files_in(self._stamp)) <= set(entry.side_files or ())
        return self._opened.survey.side_files.items() <= entry.survey.side_files.items()

    def why_unfinished(self) -> str | None:
        """Why the checkpoint is certainly unfinished, or None."""
        stale = None if self._resave is None else self._resave.stale_shard()
        if stale:
            return f"it is being saved again, and {stale} is still the old one"
        if is_marker_awaited(self._path, self._did_the_last_have_a_marker):
            return f"it has no {MARKER} file, which its trainer writes last"
        return why_not_tracked(self._path)

    def why_old(self, version: int) -> str | None:
        """Why publishing it would take the workers back, though no trainer has gone back. They are at `version`."""
        entry = self._entry
        last = self._last
        content = self._opened.content
        if entry is not None and entry.is_overtaken:
            return "it was finished only after a later checkpoint was published"
        if last is None or last.content is None:
            return None
        is_correction = self._resave is not None and self._resave.is_correction(last)
        if self._path == self._last_path:
            is_replaced = is_correction and 0 < last.version < version
            return f"it was finished only after version {version} took its place" if is_replaced else None
        if is_correction:
            return "it was finished only after a later checkpoint was published"
        if entry is not None and entry.content == content:
            return "its weights were touched, and not saved again"
        original = self._original(last.content) if entry is None else None
        if original is not None:
            return f"it has the weights of {original.name}"
        is_earlier = natural_order(self._path.name) < natural_order(self._last_path.name)
        if is_earlier and saved_at(self._weights) <= saved_at(last.weights):
            return "it is older than a later checkpoint that was published"
        return None

    def doubts(self, last_counts: TensorCounts | None, was_seen_arriving: bool) -> list[Doubt]:
        """The signs of an unfinished checkpoint that may be innocent, and so only delay it."""
        doubts = self._doubts_of_bytes()
        is_split = not was_seen_arriving and self._is_split_by_its_index()
        if is_split or (self._resave is not None and self._resave.lacks_a_new_index()):
            doubts.append(Doubt("index", "it has shards that are newer than its index, as if it were being saved over"))
        if has_marker(self._stamp):
            return doubts
        if signs_of_a_marker_to_come(self._path, self._did_the_last_have_a_marker):
            doubts.append(Doubt("marker", f"it has no {MARKER} file that is as new as its weights"))
        counts = self._opened.survey.counts
        if last_counts is not None and counts.is_fewer_than(last_counts):
            line = f"it has {counts.names:,} tensors, and the last version has {last_counts.names:,}"
            doubts.append(Doubt(line, line))
        if missing := self._opened.missing:
            doubts.append(Doubt(missing, missing))
        return doubts

    def _original(self, latest: ContentId) -> Path | None:
        """The recorded checkpoint that this one was renamed from, or an old one of which it is a copy."""
        content = self._opened.content
        for path, entry in self._record.checkpoints().items():
            is_renamed = (entry.content, entry.weights) == (content, self._weights)
            is_old_copy = entry.content is not None and entry.content.digest == content.digest != latest.digest
            if is_renamed or is_old_copy:
                return path
        return None

    def _doubts_of_bytes(self) -> list[Doubt]:
        doubts = []
        files = self._opened.survey.files
        if pages := sum(file.unwritten_pages for file in files):
            hollow = next(file for file in files if file.unwritten_pages)
            doubts.append(Doubt(f"holes {pages}", f"{hollow.file_name} has holes, as if it were not all written yet"))
        name = None if self._resave is None else self._resave.file_with_its_old_end(self._record)
        if name:
            doubts.append(Doubt(Resave.OLD_END, f"{name} is being written over, and its end is still the old one"))
        return doubts

    def _is_split_by_its_index(self) -> bool:
        """Whether the first shards are newer than the index, and the rest older: a save that has paused halfway."""
        index = index_saved_at(self._weights)
        if index is None or (self._resave is not None and self._resave.is_correction(self._last)):
            return False
        times = [when for name, _, when in self._weights if self._opened.survey.file(name)]
        later = [when for when in times if when > index]
        return bool(times) and times[0] > index and len(later) < len(times) and min(later) - index > _INDEX_GAP
