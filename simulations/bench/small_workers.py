"""Workers with less memory than the model: one with a quarter of the tensors, and one with its weights on disk."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

import p2psync
from p2psync.cli.ui.output import size
from simulations.bench.host_memory import memory_of
from simulations.bench.local_swarm import LOOPBACK, PATIENCE
from simulations.bench.memory_limits import enter, memory_limit
from simulations.bench.steps import BUILD
from simulations.bench.synthetic import LargeModel

_STEPS = 3
_FIXED_BYTES = 300e6


def worker_rows(model_bytes: float) -> Iterator[list[str]]:
    model = LargeModel(model_bytes)
    quarter = model.names[: len(model.names) // 4]
    kinds = {
        "whole": ([], None),
        "quarter": ([f"--only={name}" for name in quarter], 0.3 * model.size + _FIXED_BYTES),
        "on-disk": (["--weights-on-disk"], model.size / 2),
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=BUILD)))
        publisher = stack.enter_context(p2psync.Publisher(folder / "trainer", LOOPBACK, linger=0))
        publisher.wait(publisher.publish(model.overlapping_state(0)), nodes=0, timeout=PATIENCE)
        workers = {}
        is_limited = True
        for name, (flags, most) in kinds.items():
            limit = None if most is None else stack.enter_context(memory_limit(most))
            is_limited &= most is None or limit is not None
            words = ["join", str(folder / "trainer/invite"), "--home", str(folder / name), "--listen", LOOPBACK, *flags]
            command = [sys.executable, "-m", "p2psync", *words]
            workers[name] = psutil.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=partial(enter, limit))
            stack.callback(workers[name].wait)
            stack.callback(workers[name].terminate)
        peaks = dict.fromkeys(workers, 0)

        def wait_for_all() -> None:
            while sum(node["version"] == publisher.version for node in publisher.status()["nodes"]) < len(workers):
                for name, worker in workers.items():
                    if worker.poll() is not None:
                        raise SystemExit(f"the worker {name!r} has ended")
                    peaks[name] = max(peaks[name], memory_of(worker.pid))
                time.sleep(0.25)

        wait_for_all()
        clients = {name: stack.enter_context(p2psync.Subscriber(publisher.invite, folder / name)) for name in workers}
        first = {name: client.status()["bytes_received"] for name, client in clients.items()}
        written = {name: _bytes_written(client) for name, client in clients.items()}
        for version in range(1, _STEPS + 1):
            publisher.publish(model.overlapping_state(version))
            wait_for_all()
        later = {name: (client.status()["bytes_received"] - first[name]) / _STEPS for name, client in clients.items()}
        each_step = {name: (_bytes_written(client) - written[name]) / _STEPS for name, client in clients.items()}
        for name, names in (("quarter", quarter), ("on-disk", model.names)):
            _check_exact(clients[name], {it: model.overlapping_state(_STEPS)[it] for it in names})
    limited = "under a limit" if is_limited else "with no limit"
    for label, figures in [
        (f"Memory of a worker with a quarter of {size(model.size)}, {limited}", peaks),
        ("Bytes that it receives for its first version", first),
        ("Bytes that it receives in a step", later),
    ]:
        yield [label, size(figures["quarter"]), size(figures["whole"]), f"{figures['quarter'] / figures['whole']:.2f}"]
    label = f"Disk writes in a step of an exact worker with its weights on disk, {limited} of half the model"
    on_disk = each_step["on-disk"]
    yield [label, size(on_disk), size(each_step["whole"]), f"{on_disk / model.size:.2f} models"]


def _bytes_written(client: p2psync.Subscriber) -> int:
    return int(psutil.Process(client.status()["pid"]).io_counters().write_bytes)


def _check_exact(client: p2psync.Subscriber, expected: dict[str, torch.Tensor]) -> None:
    held = client.state_dict()
    if held.keys() != expected.keys() or not all(torch.equal(held[name], expected[name]) for name in held):
        raise SystemExit("a worker's weights differ from the trainer's")
