"""Verified chunks between two nodes on loopback, beside one stock py-libp2p stream. Needs no root."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from p2psync import Publisher, Subscriber
from p2psync.codec.warmup import warm_up
from p2psync.simulator.noise import DTYPE, write_noise
from simulations.bench.stock_stream import stock_stream_mb_per_s
from simulations.bench.testbed import wait_for

_LOOPBACK = "127.0.0.1:0"


@dataclass(frozen=True)
class LoopbackRound:
    patch_bytes: int
    chunks_mb_per_s: float  # from the first verified chunk to the last, while the source still encodes
    seconds: float  # from the call of `publish` until the receiver holds the version, verified
    stock_mb_per_s: float

    @property
    def ratio(self) -> float:
        return self.chunks_mb_per_s / self.stock_mb_per_s


def loopback(patch_bytes: int = 300_000_000, rounds: int = 3) -> list[LoopbackRound]:
    """The nodes and the stock stream take turns, after one version that is not timed."""
    warm_up([DTYPE, "U8"])
    with (
        TemporaryDirectory() as folder,
        Publisher(Path(folder, "source"), _LOOPBACK, linger=0) as publisher,
        Subscriber(publisher.invite, Path(folder, "receiver"), _LOOPBACK) as subscriber,
    ):
        checkpoint, results = Path(folder, "model.safetensors"), []
        subscriber.wait(publisher.publish(write_noise(checkpoint, patch_bytes, 0)), timeout=600)
        for seed in range(1, 1 + rounds):
            write_noise(checkpoint, patch_bytes, seed)
            results.append(_time_round(publisher, subscriber, checkpoint))
        return results


def _time_round(publisher: Publisher, subscriber: Subscriber, checkpoint: Path) -> LoopbackRound:
    size = checkpoint.stat().st_size
    stock = stock_stream_mb_per_s(size)
    before, start = subscriber.status()["counters"]["chunks_received"], time.monotonic()
    version = publisher.publish(checkpoint)
    first_seen: dict[int, float] = {}  # by the number of this version's chunks

    def has_arrived() -> bool:
        status = subscriber.status()
        if chunks := status["counters"]["chunks_received"] - before:
            first_seen.setdefault(chunks, time.monotonic())
        return bool(status["version"] >= version)

    wait_for(has_arrived, f"version {version}")
    seconds = time.monotonic() - start
    if len(first_seen) < 2:
        raise SystemExit("the chunks came too quickly to be timed: use a larger patch")
    patch_bytes, first, last = subscriber.status()["patch"]["patch_bytes"], min(first_seen), max(first_seen)
    timed_bytes = patch_bytes * (last - first) / last
    return LoopbackRound(patch_bytes, timed_bytes / 1e6 / (first_seen[last] - first_seen[first]), seconds, stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patch-mb", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(*loopback(round(arguments.patch_mb * 1e6), arguments.rounds), sep="\n")


if __name__ == "__main__":
    main()
