"""Verified chunks between two nodes on loopback, beside one stock py-libp2p stream. Needs no root."""

import argparse
import itertools
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from p2psync import Publisher, Subscriber
from p2psync.codec.warmup import warm_up
from p2psync.simulator.random_weights import DTYPE, publish_noise, write_noise
from simulations.bench.stock_stream import stock_stream_mb_per_s
from simulations.bench.testbed import wait_for

_LOOPBACK = "127.0.0.1:0"
_HOUSEKEEPING_SECONDS = 2.0  # for both nodes to finish writing the version before


@dataclass(frozen=True)
class LoopbackRound:
    """Each rate is from the first verified chunk to the last, while the receiver decodes and stores them."""

    encoded_mb_per_s: float  # of a patch that the source had finished
    encoding_mb_per_s: float  # of one that it was still encoding, on the same cores
    stock_mb_per_s: float


def loopback(patch_bytes: int = 300_000_000, rounds: int = 3) -> list[LoopbackRound]:
    """The nodes and the stock stream take turns, after one version that is not timed."""
    warm_up([DTYPE, "U8"])
    with (
        TemporaryDirectory() as folder,
        Publisher(Path(folder, "source"), _LOOPBACK, linger=0) as publisher,
        Subscriber(publisher.invite, Path(folder, "receiver"), _LOOPBACK) as subscriber,
    ):
        checkpoints = (write_noise(Path(folder, "model.safetensors"), patch_bytes, seed) for seed in itertools.count())
        subscriber.wait(publish_noise(publisher, next(checkpoints)), timeout=600)
        return [
            LoopbackRound(
                _chunk_rate(publisher, subscriber, next(checkpoints), encode_first=True),
                _chunk_rate(publisher, subscriber, next(checkpoints), encode_first=False),
                stock_stream_mb_per_s(patch_bytes),
            )
            for _ in range(rounds)
        ]


def _chunk_rate(publisher: Publisher, subscriber: Subscriber, checkpoint: Path, encode_first: bool) -> float:
    time.sleep(_HOUSEKEEPING_SECONDS)
    before = subscriber.status()
    if encode_first:
        os.kill(before["pid"], signal.SIGSTOP)
    try:
        version = publish_noise(publisher, checkpoint)
        if encode_first:
            publisher.wait(version, nodes=0)
    finally:
        os.kill(before["pid"], signal.SIGCONT)
    first_seen: dict[int, float] = {}  # by the number of this version's bytes

    def has_arrived() -> bool:
        status = subscriber.status()
        if arrived := status["counters"]["useful_bytes"] - before["counters"]["useful_bytes"]:
            first_seen.setdefault(arrived, time.monotonic())
        return bool(status["version"] >= version)

    wait_for(has_arrived, f"version {version}")
    if len(first_seen) < 2:
        raise SystemExit("the chunks came too quickly to be timed: use a larger patch")
    first = min(first_seen)
    last = max(first_seen)
    return (last - first) / 1e6 / (first_seen[last] - first_seen[first])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patch-mb", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(*loopback(round(arguments.patch_mb * 1e6), arguments.rounds), sep="\n")


if __name__ == "__main__":
    main()
