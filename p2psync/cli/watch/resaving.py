"""A checkpoint whose files have changed since it was recorded: was it completed, or is a trainer saving over it?"""

from p2psync.cli.watch.listing import Stamp, index_saved_at, saved_at
from p2psync.cli.watch.record import RecordEntry, WatchRecord
from p2psync.cli.watch.survey import CheckpointSurvey, FileSketch


class Resave:
    """Compares the files of weights with what the record has of them. `Evidence` has one.

    Halfway through a save over a checkpoint, it opens well and mixes two steps. One that was published too early also
    has some files old and some new, but is whole. A record of release 0.1.0 has too little to tell the two apart.
    """

    OLD_END = "old end"  # the key of a doubt

    def __init__(self, entry: RecordEntry, weights: Stamp, survey: CheckpointSurvey) -> None:
        self._entry = entry
        self._weights = weights
        self._survey = survey
        self._before = {} if entry.survey is None else {file.name: file for file in entry.survey.files}
        unchanged = {name for name, *_ in set(entry.weights) & set(weights)}
        self._kept = [file for file in survey.files if file.name in unchanged]
        self.rewritten = [file for file in survey.files if file.name not in unchanged]

    def stale_shard(self) -> str | None:
        """The name of a shard that a save under way has not reached, or None."""
        if not self._kept or self._is_filled() or self._ends_an_earlier_save():
            return None
        return self._kept[0].file_name

    def lacks_a_new_index(self) -> bool:
        """Whether the index is old, so that what looks like the end of an earlier save may start a new one."""
        is_in_doubt = bool(self._kept) and not self._is_filled() and self._ends_an_earlier_save()
        return is_in_doubt and index_saved_at(self._weights) != saved_at(self._weights)

    def file_with_its_old_end(self, record: WatchRecord) -> str | None:
        """The name of a file that is being written over in place, or None. Frozen layers look the same."""
        for file in self.rewritten:
            old = self._before.get(file.name)
            if old is None or old.inode != file.inode or old.samples == file.samples or file.fills(old):
                continue
            if file.ends_like(old) and not self._is_end_frozen(old, record):
                return file.file_name
        return None

    def is_correction(self, last: RecordEntry | None) -> bool:
        """Whether this is the same step with what it lacked, and not a save by a trainer that has resumed."""
        if self._is_filled() or (self._kept and self._ends_an_earlier_save()):
            return True
        if self._entry.survey is None:
            return False
        if self.OLD_END in self._entry.doubts and any(map(self._has_only_a_new_end, self.rewritten)):
            return True
        # One that was skipped, or came first, was never held against a version before it.
        may_have_lacked = bool(self._entry.doubts) or (self._entry.turn <= 1 and last is not self._entry)
        return may_have_lacked and self._entry.survey.counts.is_fewer_than(self._survey.counts)

    def _is_filled(self) -> bool:
        """Whether all that has changed is zeros that were written, or shards that were added to the old ones."""
        has_grown = bool(self._before) and self._before.keys() < {file.name for file in self._survey.files}
        for file in self.rewritten:
            old = self._before.get(file.name)
            is_filled = has_grown if old is None else file.fills(old)
            if not is_filled:
                return False
        return True

    def _ends_an_earlier_save(self) -> bool:
        """Whether it was recorded as a mixture: the shards from before its index, and no others, are new now."""
        index = index_saved_at(self._entry.weights)
        if index is None or not self._before:
            return False
        earlier = {name for name, _, when in self._entry.weights if name in self._before and when <= index}
        return earlier == {file.name for file in self.rewritten} and all(
            file.samples != self._before[file.name].samples for file in self.rewritten
        )

    def _has_only_a_new_end(self, file: FileSketch) -> bool:
        old = self._before.get(file.name)
        return old is not None and old.inode == file.inode and not file.ends_like(old)

    def _is_end_frozen(self, old: FileSketch, record: WatchRecord) -> bool:
        """Whether another step has ended in the same bytes."""
        surveys = (entry.survey for entry in record.checkpoints().values() if entry.survey is not None)
        files = (file for survey in surveys for file in survey.files)
        return any(file.ends_like(old) and file.samples != old.samples for file in files)
