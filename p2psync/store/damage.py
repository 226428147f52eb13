"""Finding the segments that no longer match their hashes, in memory or on disk."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Segment
from p2psync.errors import MismatchError
from p2psync.store.disk.contents import Contents
from p2psync.store.memory.weights import Weights

_SUSPECTS_AT_ONCE = 8


class DamageFinder:
    """Collects the segments whose reads failed, and later checks which ones are really damaged.

    A failed read is no proof, since a compaction may have taken its files away meanwhile. `Store` owns this. Any thread
    may call `suspect`, and only the one that changes the store calls `find`.
    """

    def __init__(self, threads: int) -> None:
        self.is_suspect = False  # whether `find` should be called
        self._threads = threads
        self._suspects: deque[Segment] = deque()  # not indices, because the table may change while they wait

    def suspect(self, segments: Iterable[Segment]) -> None:
        self._suspects.extend(segments)
        if self._suspects:
            self.is_suspect = True

    def find(self, weights: Contents | None) -> list[int]:
        """Return damaged segments of the tip. Call it again while `is_suspect`.

        Weights in memory are all checked. Rebuilding a segment from disk is slow, so there only a few suspects are.
        """
        self.is_suspect = False
        if weights is None:
            self._suspects.clear()
            return []
        if isinstance(weights, Weights):
            self._suspects.clear()
            indices = [index for index in range(len(weights.hashes)) if weights.has(index)]
        else:
            indices = self._next_suspects(weights)
        verdicts = ordered_map(partial(_is_damaged, weights), indices, self._threads)
        return [index for index, is_damaged in zip(indices, verdicts, strict=True) if is_damaged]

    def _next_suspects(self, weights: Contents) -> list[int]:
        indices: set[int] = set()
        while self._suspects and len(indices) < _SUSPECTS_AT_ONCE:
            index = weights.table.index_of(self._suspects.popleft())
            if index is not None and weights.has(index):
                indices.add(index)
        if self._suspects:
            self.is_suspect = True
        return sorted(indices)


def _is_damaged(weights: Contents, index: int) -> bool:
    try:
        weights.read_checked(index)
    except MismatchError:
        return True
    except OSError:
        pass  # a shortage says nothing about the files
    return False
