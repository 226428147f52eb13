"""Recognising a run whose folder was moved, copied, restored or mounted elsewhere, so that it is not replayed."""

from pathlib import Path

from msgspec.structs import replace

from p2psync.cli.watch.listing import Stamp, inode_of, stamp_of, weights_in
from p2psync.cli.watch.record import RecordEntry, WatchRecord
from p2psync.cli.watch.survey import ContentId, read_weights
from p2psync.errors import CheckpointError


class MoveDetector:
    """Brings the record of a run's earlier folder to the watched one. Only `Watcher` calls it.

    Equal bytes alone prove no move: a new run may start from the same weights, or repeat the old one bit for bit. It
    takes a checkpoint that has kept its times too, or the one that was published last.
    """

    def __init__(self, record: WatchRecord) -> None:
        self._record = record
        self._contents: dict[Path, tuple[Stamp, ContentId | None]] = {}  # so that a mere namesake is read only once
        last = record.last()
        self._last_at_start = None if last is None else (last.entry.turn, weights_in(stamp_of(last.path)))

    def follow(self) -> bool:
        """Looks for a move, and updates the record. Returns whether one was found."""
        record = self._record
        last = record.last()
        if last is not None and self._is_restored(*last):
            self._adopt(record.here)
            return True
        for place in record.places.keys() - {record.here}:
            there = record.last(place)
            is_later = there is not None and (last is None or there.entry.turn > last.entry.turn)
            if is_later and self._has_come_from(place):
                self._adopt(place)
                return True
        return False

    def may_be_a_copy(self, path: Path, content: ContentId) -> bool:
        """Whether a checkpoint of this name and content was published from another folder, or an earlier one here."""
        for place in self._record.places:
            entry = self._record.get(path, place)
            if entry is None or entry.content is None or entry.content.digest != content.digest:
                continue
            if place != self._record.here or self._is_in_a_new_folder(entry):
                return True
        return False

    def _is_restored(self, path: Path, last: RecordEntry) -> bool:
        """Whether the run was restored under the same path.

        While one folder is being watched, the same bytes in new files are a resumed trainer's instead.
        """
        weights = weights_in(stamp_of(path))
        if last.is_copied or last.content is None or not _are_all_new(weights, last):
            return False
        if self._last_at_start != (last.turn, weights) and not self._is_in_a_new_folder(last):
            return False
        return self._has_bytes_of(path, weights, last)

    def _is_in_a_new_folder(self, entry: RecordEntry) -> bool:
        return entry.folder_inode not in (0, inode_of(self._record.folder))

    def _has_come_from(self, place: str) -> bool:
        latest_first = sorted(self._record.checkpoints(place).items(), key=lambda each: -each[1].turn)
        for number, (path, entry) in enumerate(latest_first):
            weights = weights_in(stamp_of(path))
            is_proof = number == 0 or _to_the_second(weights) == _to_the_second(entry.weights)
            if is_proof and self._has_bytes_of(path, weights, entry):
                return True
        return False

    def _has_bytes_of(self, path: Path, weights: Stamp, entry: RecordEntry) -> bool:
        if entry.content is None or [file[:2] for file in weights] != [file[:2] for file in entry.weights]:
            return False
        if path not in self._contents or self._contents[path][0] != weights:
            try:
                self._contents[path] = weights, read_weights(path)[0]
            except CheckpointError:
                self._contents[path] = weights, None
        content = self._contents[path][1]
        return content is not None and content.digest == entry.content.digest

    def _adopt(self, place: str) -> None:
        record = self._record
        for path, entry in record.checkpoints(place).items():
            is_copied = _are_all_new(weights_in(stamp_of(path)), entry)
            record.put(path, replace(entry, is_copied=is_copied, folder_inode=inode_of(record.folder)))
        if place != record.here:
            del record.places[place]
        record.save()


def _are_all_new(weights: Stamp, entry: RecordEntry) -> bool:
    """A copy keeps the times of all its files or of none. Some new ones are a trainer's, which is saving over it."""
    return set(weights).isdisjoint(entry.weights)


def _to_the_second(stamp: Stamp) -> Stamp:
    """Some file systems and archives keep no finer times."""
    return [(name, size, when // 10**9) for name, size, when in stamp]
