"""How changes reach the memory of many live tensors: through one kernel on the host, or through torch on any device."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from p2psync.codec import bulk
from p2psync.codec.dtypes import Array
from p2psync.codec.rows import ChangeRows
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.writing.device_backend import DeviceBackend
from p2psync.tensors.writing.extents import Extents

HOST = -1  # the route of the tensors that `HostBackend` writes


class Backend(Protocol):
    """Some steps of changes to some extents, ready to be written. Each step has a change's row for each extent.

    Making one writes nothing. The changes' memory must stay alive until the last call returns.
    """

    def write(self, threads: int) -> None:
        """Applies the steps in order, and returns once that is done. It may be repeated."""

    def write_and_sum(self, threads: int) -> Array:
        """Does the same, and returns each extent's checksum afterwards, as uint64."""


class HostBackend:
    """The backend for contiguous CPU tensors. `codec.bulk` writes and checksums them by address, without the GIL."""

    def __init__(self, live: DescribedTensors, extents: Extents, steps: Sequence[ChangeRows]) -> None:
        self._rows = extents.rows_at(live.addresses[extents.tensors] + extents.starts)
        self._steps = steps

    def write(self, threads: int) -> None:
        bulk.write_rows(self._rows, self._steps, threads, with_checksums=False)

    def write_and_sum(self, threads: int) -> Array:
        return bulk.write_rows(self._rows, self._steps, threads, with_checksums=True)


def routes_of(live: DescribedTensors) -> Array:
    """Returns an int64 for each tensor: `HOST`, or a number for its device. A backend takes tensors of one route."""
    routes = np.full(len(live.tensors), HOST)
    numbers: dict[torch.device, int] = {}
    others = np.flatnonzero(~live.is_plain).tolist()
    routes[others] = [numbers.setdefault(live.devices[other], len(numbers)) for other in others]
    return routes


def backend_for(route: int, live: DescribedTensors, extents: Extents, steps: Sequence[ChangeRows]) -> Backend:
    """There must be at least one extent."""
    if route == HOST:
        return HostBackend(live, extents, steps)
    return DeviceBackend(live, extents, steps)
