"""The checks and marks of `views` for many live tensors at once. Python looks only at those that could fail."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.tensors import overlap, views
from p2psync.tensors.described import DescribedTensors


def check_disjoint(live: DescribedTensors, numbers: Array, names: Sequence[str]) -> None:
    """Raises if two of these tensors overlap. `names` has what to call each live tensor. Give a tied one only once."""
    lengths = live.structure.sizes[numbers]
    for at in np.flatnonzero(~live.is_dense[numbers]).tolist():
        lengths[at] = overlap.bytes_spanned(live.tensors[numbers[at]])
    order = np.argsort(live.addresses[numbers])
    order = order[lengths[order] > 0]
    starts = live.addresses[numbers[order]]
    ends = starts + lengths[order]
    is_suspect = np.zeros(len(order), np.bool_)
    is_suspect[:-1] |= ends[:-1] > starts[1:]
    is_suspect[1:] |= np.maximum.accumulate(ends)[:-1] > starts[1:]
    suspects = {names[number]: live.tensors[number] for number in numbers[order[is_suspect]].tolist()}
    views.check_disjoint(suspects, suspects)


def check_writable(live: DescribedTensors, numbers: Array, names: Sequence[str]) -> None:
    for number in numbers[~live.is_dense[numbers]].tolist():
        views.check_writable(names[number], live.tensors[number])


def mark_changed(live: DescribedTensors, numbers: Array) -> None:
    """Marks these tensors under each of their names. Those that were tied through `.data` each have a `_version`."""
    firsts = np.arange(len(live.tensors))
    firsts[list(live.ties)] = list(live.ties.values())
    is_changed = np.zeros(len(firsts), np.bool_)
    is_changed[firsts[numbers]] = True
    views.mark_changed(*compress(live.tensors, is_changed[firsts].tolist()))
