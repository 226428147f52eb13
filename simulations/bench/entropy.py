"""The floor for a codec whose context is the tensor and the old weight's exponent."""

import numpy as np

from p2psync.codec.dtypes import Array
from simulations.bench.formats import lanes_of
from simulations.bench.steps import Step


def entropy_floor(step: Step) -> float:
    """In bytes: the empirical entropy of each weight's difference in ulps, zero included. Tables are taken as free."""
    bits = 0.0
    for old, new in zip(lanes_of(step.old), lanes_of(step.new), strict=True):
        exponents = (old >> 7 & 255).astype(np.int64)
        changed = np.flatnonzero(old != new)
        totals = np.bincount(exponents, minlength=256)
        unchanged = totals - np.bincount(exponents[changed], minlength=256)
        _, pairs = np.unique(exponents[changed] << 16 | new[changed] - old[changed], return_counts=True)
        bits += _sum_n_log_n(totals) - _sum_n_log_n(unchanged) - _sum_n_log_n(pairs)
    return bits / 8


def _sum_n_log_n(counts: Array) -> float:
    return float((counts * np.log2(np.maximum(counts, 1))).sum())
