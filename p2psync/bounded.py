"""A dictionary that drops its oldest entry when it is full."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """Holds at most `limit` entries. Adding one more evicts the oldest, and passes it to `on_evict`.

    Age is the order of insertion: reading or overwriting an entry does not renew it, and `move_to_end` does.
    Reads run no Python code, unlike those of `cachetools`, since the swarm's core makes some for every piece.
    """

    def __init__(self, limit: int, on_evict: Callable[[K, V], object] | None = None) -> None:
        super().__init__()
        self._limit = limit
        self._on_evict = on_evict

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        if len(self) > self._limit:
            evicted = self.popitem(last=False)
            if self._on_evict is not None:
                self._on_evict(*evicted)
