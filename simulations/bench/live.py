"""How long a trainer and a live model are held, and the memory of a host: `make bench-live`, on Linux."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch

import p2psync
from simulations.bench import many_tensors
from simulations.bench.host_memory import MEMORY_HEADINGS, MEMORY_TITLE, host_memory, memory_row
from simulations.bench.local_swarm import LOOPBACK, PATIENCE, local_swarm, settle
from simulations.bench.measuring import describe_machine, fastest, milliseconds, print_table, timed
from simulations.bench.steps import (
    BUILD,
    State,
    add_checkpoint_arguments,
    clone,
    copy_into,
    is_identical,
    load_step,
)
from simulations.bench.synthetic import LargeModel


class Timings(NamedTuple):
    """Medians over the steps, in seconds."""

    copy: float
    publish: float
    spread: float  # from calling `publish` until the worker's node has the version on disk and in memory
    apply: float


def time_steps(old: State, new: State, steps: int, masters: torch.dtype = torch.bfloat16) -> Timings:
    """Goes back and forth between two states."""
    sources = [{name: tensor.to(masters) for name, tensor in state.items()} for state in (old, new)]
    model = clone(old)
    spare = clone(old)
    rows = []
    with local_swarm(threads=1) as (publisher, subscriber):
        for step in range(steps + 2):
            copy = timed(partial(copy_into, spare, new))  # at each step, so that it meets the same noise
            publish = timed(partial(publisher.publish, sources[step % 2]))
            spread = publish + timed(partial(subscriber.wait, publisher.version, PATIENCE))
            settle(publisher)
            rows.append((copy, publish, spread, timed(partial(subscriber.apply, model))))
            if not is_identical(model, (old, new)[step % 2]):
                raise SystemExit("the live model differs from the trainer's")
    return Timings(*map(statistics.median, zip(*rows[2:], strict=True)))  # the first two map memory and load kernels


def cold_start(old: State, new: State) -> str:
    """A worker with no cached kernels joins while the trainer publishes, so it compiles while it talks."""
    with (
        TemporaryDirectory(dir=BUILD) as homes,
        p2psync.Publisher(Path(homes, "trainer"), LOOPBACK, linger=0) as publisher,
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(Path(homes, "kernels").absolute())),
        p2psync.Subscriber(publisher.invite, Path(homes, "worker"), LOOPBACK) as subscriber,
    ):
        start = time.perf_counter()
        slowest = 0.0
        publisher.wait(nodes=1, timeout=PATIENCE)
        for state in (old, new):
            publisher.publish(state)
        while subscriber.version < 2:
            slowest = max(slowest, timed(subscriber.status))
            time.sleep(0.01)
        resent = subscriber.status()["counters"]["retransmissions"]
        took = f"{time.perf_counter() - start:.0f} s, with {resent} requests timed out"
    return f"With no cached kernels, two versions take {took}. The node's slowest answer took {milliseconds(slowest)}."


def synthetic_state(model_bytes: float, share: float, version: int) -> State:
    return LargeModel(model_bytes, share).state(version)


def _recorded_state(checkpoints: list[Path], version: int) -> State:
    step = load_step(checkpoints)
    return step.new if version else step.old


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_arguments(parser)
    checkpoints = parser.parse_args().checkpoints
    step = load_step(checkpoints)
    torch.set_num_threads(1)
    print(describe_machine())
    plain = time_steps(step.old, step.new, 15)
    cast = time_steps(step.old, step.new, 9, torch.float32)
    holds = [
        ("`publish`, bf16 weights", plain.publish),
        ("`publish`, casting fp32 masters", cast.publish),
        ("`Subscriber.apply`", plain.apply),
        ("From `publish` to a verified worker, on loopback", plain.spread),
    ]
    rows = [(name, milliseconds(seconds), f"{seconds / plain.copy:.2f}") for name, seconds in holds]
    print_table(f"{step.label}. A plain copy takes {milliseconds(plain.copy)}.", ["What", "Time", "Copies"], rows)
    peaks = host_memory(partial(_recorded_state, checkpoints), 20)
    print_table(MEMORY_TITLE, MEMORY_HEADINGS, [memory_row(step.label, step.dense_bytes, peaks)])
    many_tensors.print_report()
    print(f"\n{cold_start(step.old, step.new)}")
    show_help = partial(subprocess.run, [sys.executable, "-m", "p2psync", "--help"], check=True, capture_output=True)
    bare = fastest(partial(subprocess.run, [sys.executable, "-c", ""], check=True))
    print(f"\n`p2psync --help` takes {milliseconds(fastest(show_help))}, and Python alone {milliseconds(bare)}.")


if __name__ == "__main__":
    main()
