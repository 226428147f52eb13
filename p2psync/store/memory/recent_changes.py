"""The changes of the last few versions, with which a client updates a live model without copying all of it."""

from collections import deque

from p2psync.store.memory.changeset import ChangeSet

MAX_RECENT_CHANGES = 16


class RecentChanges:
    """An unbroken run of changes that ends at the current version. `Store` owns it, and calls it under its lock."""

    def __init__(self) -> None:
        self._changes: deque[tuple[bytes, ChangeSet]] = deque()  # each with the root that it starts from

    def add(self, from_root: bytes, changes: ChangeSet, model_bytes: int) -> None:
        self._changes.append((from_root, changes))
        budget = max(model_bytes // 12, 8 << 20)  # a live model that is further behind is copied whole
        while len(self._changes) > MAX_RECENT_CHANGES or sum(kept.file.size for _, kept in self._changes) > budget:
            self._changes.popleft()

    def clear(self) -> None:
        self._changes.clear()

    def since(self, root: bytes) -> list[ChangeSet] | None:
        """Return the changes that lead from `root` to the current version, or None if they are not kept."""
        newest_first = []
        for from_root, changes in reversed(self._changes):
            newest_first.append(changes)
            if from_root == root:
                return newest_first[::-1]
        return None
