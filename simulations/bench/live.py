"""How long a trainer and a live model are held, and the memory of a host: `make bench-live`, on Linux."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import psutil
import torch

import p2psync
from p2psync.cli.ui.output import size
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

LOOPBACK = "127.0.0.1:0"
PATIENCE = 600.0

_SETTLE_SECONDS = 0.05  # for the nodes to go idle


class Timings(NamedTuple):
    """Medians over the steps, in seconds."""

    copy: float
    publish: float
    spread: float  # from calling `publish` until the worker's node has the version on disk and in memory
    apply: float


def time_steps(old: State, new: State, steps: int, masters: torch.dtype = torch.bfloat16) -> Timings:
    """Goes back and forth between two states. The clients use one thread each; the nodes use their pools."""
    sources = [{name: tensor.to(masters) for name, tensor in state.items()} for state in (old, new)]
    model = clone(old)
    spare = clone(old)
    rows = []
    BUILD.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=BUILD) as homes,
        p2psync.Publisher(Path(homes, "trainer"), LOOPBACK, dtype="bfloat16", codec="small", threads=1) as publisher,
        p2psync.Subscriber(publisher.invite, Path(homes, "worker"), LOOPBACK, threads=1) as subscriber,
    ):
        for step in range(steps + 2):
            copy = timed(partial(copy_into, spare, new))  # at each step, so that it meets the same noise
            publish = timed(partial(publisher.publish, sources[step % 2]))
            spread = publish + timed(partial(subscriber.wait, publisher.version, PATIENCE))
            publisher.wait(nodes=1, timeout=PATIENCE)
            time.sleep(_SETTLE_SECONDS)
            rows.append((copy, publish, spread, timed(partial(subscriber.apply, model))))
            if not is_identical(model, (old, new)[step % 2]):
                raise SystemExit("the live model differs from the trainer's")
    return Timings(*map(statistics.median, zip(*rows[2:], strict=True)))  # the first two map memory and load kernels


def host_memory(make_state: Callable[[int], State], steps: int) -> dict[str, int]:
    """For each role, the highest memory of its node and its client, less the client's before p2psync."""
    context = multiprocessing.get_context("spawn")
    peaks = {}
    with TemporaryDirectory(dir=BUILD) as homes:
        pipes = {}
        processes = {}
        for role in ("trainer", "worker"):
            pipes[role], theirs = context.Pipe()
            processes[role] = context.Process(
                target=_be_client, args=(role, make_state, Path(homes), theirs), daemon=True
            )
            processes[role].start()
        for pipe in pipes.values():
            pipe.recv()
        before = {role: _memory(process.pid) for role, process in processes.items()}
        peaks = dict.fromkeys(pipes, 0)
        for step in range(steps + 1):
            for pipe in pipes.values():
                pipe.send(step)
                while not pipe.poll(0.02):
                    for role, process in processes.items():
                        peaks[role] = max(peaks[role], _memory(process.pid) - before[role])
                pipe.recv()
        for role, process in processes.items():
            peaks[role] = max(peaks[role], _memory(process.pid) - before[role])
        for role in ("worker", "trainer"):
            pipes[role].send(None)
            processes[role].join()
    return peaks


def _memory(pid: int | None) -> int:
    """Proportional set size, but with all of each shared memory file: that size leaves out pages that nobody maps."""
    process = psutil.Process(pid)
    private = 0
    shared = {}
    for each in (process, *process.children()):
        with suppress(OSError):  # a process or a file may end meanwhile
            sizes = dict(line.split()[:2] for line in Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines())
            private += 1024 * (int(sizes["Pss:"]) - int(sizes["Pss_Shmem:"]))
            for link in Path(f"/proc/{each.pid}/fd").iterdir():
                if "memfd:" in os.readlink(link):
                    shared[link.stat().st_ino] = 512 * link.stat().st_blocks
    return private + sum(shared.values())


def _be_client(role: str, make_state: Callable[[int], State], homes: Path, pipe: Connection) -> None:
    states = [make_state(version) for version in range(2 if role == "trainer" else 1)]
    pipe.send("the model is loaded")
    step = pipe.recv()
    client = (
        p2psync.Publisher(homes / role, LOOPBACK, linger=0)
        if role == "trainer"
        else p2psync.Subscriber(homes / "trainer" / "invite", homes / role, LOOPBACK)
    )
    with client:
        while step is not None:
            if isinstance(client, p2psync.Publisher):
                client.publish(states[step % 2])
            else:
                client.wait(step + 1, PATIENCE)
                client.apply(states[0])
            pipe.send("done")
            step = pipe.recv()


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


def memory_row(label: str, model_bytes: int, peaks: dict[str, int]) -> list[str]:
    budget = 1.15 * model_bytes + 300e6
    return [label, size(model_bytes), *(f"{size(peak)} ({peak / budget:.2f})" for peak in peaks.values())]


MEMORY_TITLE = "Memory of a node and its client; in brackets, as a share of 1.15 models + 300 MB"
MEMORY_HEADINGS = ["Step", "Model", "Trainer's host", "Worker's host"]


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
    print(f"\n{cold_start(step.old, step.new)}")
    show_help = partial(subprocess.run, [sys.executable, "-m", "p2psync", "--help"], check=True, capture_output=True)
    bare = fastest(partial(subprocess.run, [sys.executable, "-c", ""], check=True))
    print(f"\n`p2psync --help` takes {milliseconds(fastest(show_help))}, and Python alone {milliseconds(bare)}.")


if __name__ == "__main__":
    main()
