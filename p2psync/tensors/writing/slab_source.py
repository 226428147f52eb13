"""Reading live tensors that are on a device, so that `p2psync.apply` can verify a patch against them on the host."""

import threading
from dataclasses import dataclass

import numpy as np
import torch

from p2psync.bounded import BoundedDict
from p2psync.codec.dtypes import Array, ByteArray
from p2psync.codec.rows import SIZE, START
from p2psync.codec.table import Source
from p2psync.tensors import device
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.writing.backends import HOST, routes_of
from p2psync.tensors.writing.extents import Extents
from p2psync.tensors.writing.windows import OpenWindow, Window, cut_into_windows

_WINDOWS_KEPT = 6  # the threads read a few ahead, and each device has its own
_ON_HOST = -1


@dataclass
class _Fetched:
    """A window's bytes on the host, and how many of its segments have yet to be read."""

    content: ByteArray
    unread: int


class SlabSource:
    """A `Source` that brings the tensors on a device to the host a window at a time, with one wait for each.

    It keeps a window until each of its segments has been read, so reading in order fetches every byte once.
    """

    def __init__(self, source: TensorSource, routes: Array) -> None:
        """`routes` has the route of each of the table's segments. `source` must be able to read those of `HOST`."""
        self.table = source.table
        self._source = source
        self._windows: list[Window] = []
        self._window_numbers = np.full(len(routes), _ON_HOST)  # this and the next have an element for each segment
        self._offsets = np.zeros(len(routes), np.int64)
        starts = self.table.rows[:, START]
        extents = Extents(source.numbers[self.table.entry_numbers], starts, self.table.rows[:, SIZE], starts)
        for route in set(routes.tolist()) - {HOST}:
            segments = np.flatnonzero(routes == route)
            for window in cut_into_windows(source.described, extents.select(segments), packs_all=True):
                self._window_numbers[segments[window.chosen]] = len(self._windows)
                self._offsets[segments[window.chosen]] = window.offsets
                self._windows.append(window)
            # Other threads will read on their own streams, so what the caller has queued must be done by then.
            device.wait_for([source.described.tensors[extents.tensors[segments[0]]]])
        self._fetched: BoundedDict[int, _Fetched] = BoundedDict(_WINDOWS_KEPT)
        self._lock = threading.Lock()

    def read(self, index: int) -> ByteArray:
        number = int(self._window_numbers[index])
        if number == _ON_HOST:
            return self._source.read(index)
        with self._lock:
            fetched = self._fetched.pop(number, None) or self._fetch(self._windows[number])
            fetched.unread -= 1
            if fetched.unread:
                self._fetched[number] = fetched
        offset = self._offsets[index]
        return fetched.content[offset : offset + self.table.rows[index, SIZE]]

    def _fetch(self, window: Window) -> _Fetched:
        live = self._source.described
        target = live.tensors[window.spans.tensors[0]].device
        with torch.inference_mode():
            scratch = torch.empty(window.size, dtype=torch.uint8, device=target)
            content = device.Download(OpenWindow(live, window, scratch).content).result()
        return _Fetched(content, len(window.chosen))


def readable(source: TensorSource) -> Source:
    """Returns a source that can read every segment. `source` has no side files, and no copies of its device tensors."""
    live = source.described
    routes = np.where(live.is_on_device, routes_of(live), HOST)  # the source has copies of strided CPU tensors
    routes = routes[source.numbers][source.table.entry_numbers]
    return source if (routes == HOST).all() else SlabSource(source, routes)
