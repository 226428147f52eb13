"""What the scheduler gains on slow links, with workers behind NAT. Part of `make bench-loop`, and needs root.

Two cores cannot train and generate at once, so both are stood in for by waiting. Weights and rollouts really travel.
"""

import statistics
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import p2psync
from p2psync.protocol.rollouts import Rollout
from simulations.bench.measuring import print_table, timed
from simulations.netlab.lab import open_lab
from simulations.netlab.link import Link, Nat

LINK = Link(uplink_mbit=20, downlink_mbit=20, delay_ms=20)
WEIGHTS = 16_000_000
CAPACITY = 32  # samples, of each engine
SAMPLE_SECONDS = 1.0
TRAINING_SECONDS = 3.0
TOKENS = 256

_PATIENCE = 600.0
_WARM_UP_STEPS = 3


class Fleet:
    """A trainer, whose weights change by 1% in a step, and its stand-in engines."""

    def __init__(self, publisher: p2psync.Publisher, engines: int) -> None:
        self.publisher = publisher
        self.engines = engines
        self._weights = (0.02 * torch.randn(WEIGHTS)).bfloat16()

    def publish(self) -> int:
        self._weights.view(torch.int16)[torch.randint(WEIGHTS, (WEIGHTS // 100,))] += 1
        return self.publisher.publish({"weights": self._weights})

    def submit(self, prompts: int, n: int = 1) -> Future[list[Rollout]]:
        return self.publisher.submit(torch.randint(50_000, (prompts, 64)), n=n, max_tokens=TOKENS)


@contextmanager
def open_fleet(slownesses: Sequence[int]) -> Iterator[Fleet]:
    with TemporaryDirectory() as temporary, open_lab() as lab:
        folder = Path(temporary)
        own = lab.add_host(LINK, ip=[4])
        with own.entered():
            publisher = p2psync.Publisher(folder / "trainer", own.endpoint(4001), linger=0)
        with publisher:
            for number, slowness in enumerate(slownesses):
                command = [sys.executable, "-m", "simulations.bench.waiting_engine", str(slowness * SAMPLE_SECONDS)]
                command += [f"--capacity={CAPACITY}", f"--invite={folder}/trainer/invite", f"--home={folder}/{number}"]
                lab.add_host(LINK, ip=[4], nat=Nat()).start(command, folder / f"{number}.log")
            fleet = Fleet(publisher, len(slownesses))
            publisher.wait(fleet.publish(), fleet.engines, _PATIENCE, serving=True)
            yield fleet


def step_seconds(fleet: Fleet, lag: int, steps: int) -> float:
    """A batch fills every engine for as long as a step trains. It is asked for `lag` steps before it is used."""
    prompts = round(fleet.engines * CAPACITY * TRAINING_SECONDS / SAMPLE_SECONDS) // 8
    batches = deque[Future[list[Rollout]]]()
    ends = []
    for _ in range(_WARM_UP_STEPS + steps):
        batches.extend(fleet.submit(prompts, n=8) for _ in range(lag + 1 - len(batches)))
        staleness = fleet.publisher.version - min(rollout.version for rollout in batches.popleft().result())
        if staleness > lag:
            raise p2psync.MismatchError(f"a batch was {staleness} versions old")
        time.sleep(TRAINING_SECONDS)
        fleet.publish()
        ends.append(time.perf_counter())
    for batch in batches:
        batch.result()
    return (ends[-1] - ends[_WARM_UP_STEPS - 1]) / steps


def many_calls_against_one(fleet: Fleet, calls: int = 200) -> tuple[float, float]:
    def one_by_one() -> None:
        with ThreadPoolExecutor(calls) as pool:
            list(pool.map(lambda _: fleet.submit(1).result(), range(calls)))

    fleet.publisher.wait(nodes=fleet.engines, timeout=_PATIENCE, serving=True)
    times = [(timed(one_by_one), timed(lambda: fleet.submit(calls).result())) for _ in range(3)]
    return statistics.median(many for many, _ in times), statistics.median(one for _, one in times)


def busy_share(slownesses: Sequence[int], prompts: int = 200) -> float:
    """Of the time from one call's start to its end, and of all the engines' capacity."""
    with open_fleet(slownesses) as fleet:
        started = time.perf_counter()
        shares = Counter(rollout.node for rollout in fleet.submit(prompts, n=8).result())
        seconds = time.perf_counter() - started
    counts = sorted(shares.values(), reverse=True)
    busy = sum(count * slowness for count, slowness in zip(counts, sorted(slownesses), strict=True)) * SAMPLE_SECONDS
    return busy / (len(slownesses) * CAPACITY * seconds)


def measure(steps: int) -> None:
    with open_fleet([1, 1, 1]) as fleet:
        waiting, overlapped = (step_seconds(fleet, lag, steps) for lag in (0, 2))
        many, one = many_calls_against_one(fleet)
        patch = fleet.publisher.status()["patch"]["patch_bytes"]
    rows = [
        [
            "Steps an hour, lag 2 against lag 0",
            f"{3600 / overlapped:.0f} against {3600 / waiting:.0f}",
            f"{waiting / overlapped:.2f}",
        ],
        ["200 calls of one prompt against one of 200", f"{many:.2f} s against {one:.2f} s", f"{many / one:.2f}"],
        ["Time that engines are busy, with one a third as fast", "", f"{busy_share([1, 1, 3]):.1%}"],
    ]
    print_table(f"Three engines behind NAT, and a patch of {patch:,} bytes", ["Measure", "Figures", "Ratio"], rows)
