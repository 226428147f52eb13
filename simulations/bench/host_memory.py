"""The memory of a node and its client, on the trainer's host and on a worker's. Needs Linux."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import p2psync
from p2psync.cli.ui.output import size
from simulations.bench.local_swarm import LOOPBACK, PATIENCE
from simulations.bench.measuring import release_free_memory
from simulations.bench.steps import BUILD, State

MEMORY_TITLE = "Memory of a node and its client; in brackets, as a share of 1.15 models + 300 MB"
MEMORY_HEADINGS = ["Step", "Model", "Trainer's host", "Worker's host"]


def memory_row(label: str, model_bytes: int, peaks: dict[str, int]) -> list[str]:
    budget = 1.15 * model_bytes + 300e6
    return [label, size(model_bytes), *(f"{size(peak)} ({peak / budget:.2f})" for peak in peaks.values())]


def host_memory(make_state: Callable[[int], State], steps: int) -> dict[str, int]:
    """For each role, the highest memory of its node and its client, less the client's before p2psync."""
    context = multiprocessing.get_context("spawn")
    peaks = {}
    BUILD.mkdir(parents=True, exist_ok=True)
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
        before = {role: memory_of(process.pid) for role, process in processes.items()}
        peaks = dict.fromkeys(pipes, 0)
        for step in range(steps + 1):
            for pipe in pipes.values():
                pipe.send(step)
                while not pipe.poll(0.02):
                    for role, process in processes.items():
                        peaks[role] = max(peaks[role], memory_of(process.pid) - before[role])
                pipe.recv()
        for role, process in processes.items():
            peaks[role] = max(peaks[role], memory_of(process.pid) - before[role])
        for role in ("worker", "trainer"):
            pipes[role].send(None)
            processes[role].join()
    return peaks


def memory_of(pid: int | None) -> int:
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
    release_free_memory()  # or what loading freed would hide what p2psync takes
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
