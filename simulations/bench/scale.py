"""Time and memory as models grow, on synthetic steps: `make bench-scale`."""

import argparse
import filecmp
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from p2psync.checkpoint.writer import writing_checkpoint
from p2psync.cli.ui.output import size
from p2psync.codec.table import Entry, Table
from p2psync.tensors.views import bytes_of
from simulations.bench import live
from simulations.bench.host_memory import MEMORY_HEADINGS, MEMORY_TITLE, host_memory, memory_row
from simulations.bench.measuring import describe_machine, milliseconds, print_table
from simulations.bench.small_workers import worker_rows
from simulations.bench.steps import BUILD
from simulations.bench.synthetic import LargeModel
from simulations.bench.trainer_hosts import trainer_rows

_HIGHEST_USUAL_SHARE = 0.02


def through_a_swarm(model_bytes: float) -> list[str]:
    model = LargeModel(model_bytes)
    timings = live.time_steps(model.state(0), model.state(1), 3)
    return [size(model.size), *(milliseconds(seconds) for seconds in timings)]


def memory_in_a_swarm(model_bytes: float) -> list[str]:
    peaks = host_memory(partial(live.synthetic_state, model_bytes, _HIGHEST_USUAL_SHARE), 6)
    return memory_row(f"{_HIGHEST_USUAL_SHARE:.0%} changed", LargeModel(model_bytes).size, peaks)


def offline(sizes: list[float]) -> Iterator[list[str]]:
    for model in map(LargeModel, sizes):
        if shutil.disk_usage(BUILD).free < 3.3 * model.size:
            yield [size(model.size), "skipped: the disk has no room for three copies", *[""] * 5]
            continue
        with TemporaryDirectory(dir=BUILD) as folder:
            old, new, result, patch = (
                Path(folder, f"{name}.safetensors") for name in ("old", "new", "result", "patch")
            )
            for version, path in enumerate((old, new)):
                _write(model, version, path)
            runs = [_run("diff", old, new, "-o", patch), _run("apply", old, patch, "-o", result)]
            start = time.perf_counter()
            if not filecmp.cmp(new, result, shallow=False):
                raise SystemExit("apply did not give back the new checkpoint")
            compare = f"{time.perf_counter() - start:.1f} s"
            yield [size(model.size), size(patch.stat().st_size), *(cell for run in runs for cell in run), compare]


def _write(model: LargeModel, version: int, path: Path) -> None:
    table = Table(Entry(name, "BF16", tuple(model.shape)) for name in model.names)
    with writing_checkpoint(path, table) as sink:
        for entry, span in table.spans.items():
            content = bytes_of(model.tensor(entry.name, version))
            for index in span:
                segment = table.segments[index]
                sink(index, content[segment.start : segment.start + segment.size])


def _run(*arguments: object) -> tuple[str, str]:
    """The time of a command, and its highest resident memory."""
    start = time.perf_counter()
    peak = 0
    with psutil.Popen([sys.executable, "-m", "p2psync", *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(process.returncode)
    return f"{time.perf_counter() - start:.1f} s", size(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swarm-gb", type=float, nargs="*", default=[0.27, 2.7])
    parser.add_argument("--offline-gb", type=float, nargs="*", default=[0.27, 2.7, 14])
    parser.add_argument("--trainer-gb", type=float, nargs="*", default=[8])
    parser.add_argument("--worker-gb", type=float, nargs="*", default=[4.3])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    BUILD.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    in_swarm = [1e9 * gigabytes for gigabytes in arguments.swarm_gb]
    headings = ["Model", "Plain copy", "`publish`", "To a verified worker", "`Subscriber.apply`"]
    print_table("Synthetic steps through a swarm on loopback", headings, map(through_a_swarm, in_swarm))
    print_table(MEMORY_TITLE, MEMORY_HEADINGS, map(memory_in_a_swarm, in_swarm))
    headings = ["Model", "Patch", "`diff`", "Its memory", "`apply`", "Its memory", "Comparing two files"]
    print_table("Synthetic steps on disk", headings, offline([1e9 * gigabytes for gigabytes in arguments.offline_gb]))
    rows = [trainer_rows(1e9 * gigabytes) for gigabytes in arguments.trainer_gb]
    rows += [worker_rows(1e9 * gigabytes) for gigabytes in arguments.worker_gb]
    print_table("Nodes that hold a part", ["Measure", "With parts", "Baseline", "Ratio"], chain.from_iterable(rows))


if __name__ == "__main__":
    main()
