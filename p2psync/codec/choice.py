"""Choosing between the small codec and the fast one, for the least total time."""

import time
from typing import Literal, NamedTuple, TypeAlias

from p2psync.codec import sparse
from p2psync.codec.dtypes import ByteArray, LaneArray, Layout, PositionArray
from p2psync.errors import UsageError

CodecName: TypeAlias = Literal["small", "fast"]
CodecSetting: TypeAlias = Literal["auto", "small", "fast"]


class Cost(NamedTuple):
    """What one codec costs for one segment's frame."""

    size: int  # of the payload, in bytes
    seconds: float  # to encode and decode it on one thread

    def total_seconds(self, bytes_per_second: float, threads: int) -> float:
        return self.size / bytes_per_second + self.seconds / threads


def check_codec(name: object, allowed: tuple[str, ...]) -> None:
    if name not in allowed:
        raise UsageError(f"codec must be one of {', '.join(allowed)}, not {name!r}")


def measure_codecs(
    old: ByteArray, positions: PositionArray, values: LaneArray, layout: Layout
) -> dict[CodecName, Cost]:
    """Times both codecs on a real segment's change, so this CPU and these weights decide. It takes about 1 ms."""

    def cost(is_fast: bool) -> Cost:
        start = time.thread_time()  # not wall time, which counts whatever else the machine is doing
        payload = sparse.encode(old, positions, values, layout, is_fast)
        sparse.decode(old, payload, layout)
        return Cost(len(payload), time.thread_time() - start)

    cost(is_fast=False)  # brings the segment into the cache, as hashing does in real use
    return {"small": cost(is_fast=False), "fast": cost(is_fast=True)}


def cheapest(costs: dict[CodecName, Cost], bytes_per_second: float, threads: int) -> CodecName:
    return min(costs, key=lambda name: costs[name].total_seconds(bytes_per_second, threads))
