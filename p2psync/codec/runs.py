"""Index arithmetic on runs of things that lie end to end, with no Python call for each. Every array is int64."""

from typing import NamedTuple

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES


class SegmentCuts(NamedTuple):
    """The segments of some tensors, in the tensors' order. Each array has an element for each segment."""

    owners: Array  # indices into the tensors
    starts: Array  # in bytes, within the tensor
    sizes: Array


def cut_into_segments(tensor_sizes: Array) -> SegmentCuts:
    """Cuts tensors of these sizes in bytes as a table does. An empty one has no segment."""
    counts = -(-tensor_sizes // SEGMENT_BYTES)
    owners = np.arange(len(counts)).repeat(counts)
    starts = indices_in_runs(counts) * SEGMENT_BYTES
    return SegmentCuts(owners, starts, np.minimum(tensor_sizes[owners] - starts, SEGMENT_BYTES))


def starts_of(sizes: Array) -> Array:
    """Returns where each of some things starts, if they are laid end to end."""
    starts: Array = np.cumsum(sizes) - sizes
    return starts


def indices_in_runs(counts: Array) -> Array:
    """Counts from 0 within each of some runs: [2, 3] gives [0, 1, 0, 1, 2]."""
    indices: Array = np.arange(counts.sum()) - starts_of(counts).repeat(counts)
    return indices
