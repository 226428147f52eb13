"""How long a trainer and a live model on a GPU are held, beside plain copies: `make bench-gpu`."""

import argparse
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from p2psync import Publisher, Subscriber
from p2psync.cli.ui.output import size
from simulations.bench.gpu_baselines import device_copy, nonzero_and_gather, pinned_copy
from simulations.bench.gpu_model import CHANGED_SHARE, random_weights, train_in_place
from simulations.bench.local_swarm import LOOPBACK, PATIENCE
from simulations.bench.measuring import describe_machine, milliseconds, print_table, timed
from simulations.bench.rehearsal import forced_device_path, why_no_gpu
from simulations.bench.steps import BUILD, State, clone, is_identical

_MODEL_GB = 14.0  # 7B weights in bf16
_REHEARSAL_MODEL_GB = 0.02
_TENSORS = 291  # as in Llama 2 7B
_STEPS = 5
_UNTIMED_STEPS = 2  # they fill the baseline, map memory and load kernels

# For the default model, on an H100.
_PUBLISH_TARGET_SECONDS = 0.050
_PUBLISH_TARGET_PINNED_COPIES = 1.3
_APPLY_TARGET_SECONDS = 0.030


class Baselines(NamedTuple):
    """The seconds that other ways of moving the same weights take."""

    device_copy: float
    pinned_copy: float
    nonzero_and_gather: float


class Holds(NamedTuple):
    """The seconds for which one version holds the trainer, and the live model."""

    publish: float
    apply: float


class GpuBench:
    """Times steps on one device. It owns the trainer's weights and the live model, and `run` makes one."""

    def __init__(self, device: torch.device, model_bytes: float, tensors: int, steps: int) -> None:
        self._device = device
        self._steps = steps
        self.weights: State = random_weights(model_bytes, tensors, device)
        self._model = clone(self.weights)
        self.model_bytes = sum(tensor.nbytes for tensor in self.weights.values())

    def baselines(self) -> Baselines:
        train_in_place(self.weights)
        return Baselines(
            self._median_time(device_copy(self.model_bytes, self._device)),
            self._median_time(pinned_copy(self.model_bytes, self._device)),
            self._median_time(partial(nonzero_and_gather, self._model, self.weights)),
        )

    def holds(self, publisher: Publisher, subscriber: Subscriber) -> Holds:
        versions = [self._one_version(publisher, subscriber) for _ in range(_UNTIMED_STEPS + self._steps)]
        return Holds(*map(statistics.median, zip(*versions[_UNTIMED_STEPS:], strict=True)))

    def _one_version(self, publisher: Publisher, subscriber: Subscriber) -> Holds:
        train_in_place(self.weights)
        publish = self._time(partial(publisher.publish, self.weights))
        subscriber.wait(publisher.version, PATIENCE)
        apply = self._time(partial(subscriber.apply, self._model))
        if not is_identical(self._model, self.weights):
            raise SystemExit("the live model differs from the trainer's")
        return Holds(publish, apply)

    def _median_time(self, work: Callable[[], object]) -> float:
        work()
        return statistics.median(self._time(work) for _ in range(self._steps))

    def _time(self, work: Callable[[], object]) -> float:
        """Counts what `work` leaves queued on the device, and nothing that was queued before it."""
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        return timed(work) + timed(synchronize)


def _hold_rows(bench: GpuBench, baselines: Baselines) -> Iterator[list[str]]:
    """The clients share one node. A second would double the memory and the disk, and change neither hold."""

    def row(name: str, seconds: float, target_seconds: float, target: str = "") -> list[str]:
        ratios = (f"{seconds / baseline:.2f}" for baseline in baselines)
        verdict = "met" if seconds <= target_seconds else "missed"
        return [name, milliseconds(seconds), *ratios, target or milliseconds(target_seconds), verdict]

    BUILD.mkdir(parents=True, exist_ok=True)
    logging.getLogger("p2psync").setLevel(logging.ERROR)  # the second publisher shares the node on purpose
    with (
        TemporaryDirectory(dir=BUILD) as folder,
        Publisher(Path(folder, "home"), LOOPBACK, codec="small", linger=0, baseline="host") as publisher,
        Subscriber(publisher.invite, Path(folder, "home"), LOOPBACK) as subscriber,
    ):
        holds = bench.holds(publisher, subscriber)
        copies = _PUBLISH_TARGET_PINNED_COPIES
        yield row("`publish`, host baseline", holds.publish, copies * baselines.pinned_copy, f"{copies} pinned copies")
        yield row("`Subscriber.apply`", holds.apply, _APPLY_TARGET_SECONDS)
        with Publisher(Path(folder, "home"), LOOPBACK, codec="small", linger=0, baseline="device") as second:
            yield row("`publish`, device baseline", bench.holds(second, subscriber).publish, _PUBLISH_TARGET_SECONDS)


def run(device: torch.device, model_bytes: float, tensors: int, steps: int) -> None:
    start = time.perf_counter()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "A rehearsal, whose figures mean nothing"
    print(f"{name}; {describe_machine()}", flush=True)
    bench = GpuBench(device, model_bytes, tensors, steps)
    baselines = bench.baselines()
    names = ["A plain copy on the device", "One pinned copy to the host", "`nonzero` and gather, to the host"]
    title = f"{size(bench.model_bytes)} of synthetic bf16 in {tensors:,} tensors, with {CHANGED_SHARE:.0%} changed"
    print_table(title, ["Baseline", "Time"], zip(names, map(milliseconds, baselines), strict=True))
    title = f"Medians of {steps} steps. The targets are for {_MODEL_GB:.0f} GB on an H100."
    headings = ["What", "Time", "Device copies", "Pinned copies", "Times `nonzero` and gather", "Target", "Result"]
    print_table(title, headings, _hold_rows(bench, baselines))
    print(f"\nThe live model was exact at every step. That took {time.perf_counter() - start:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-gb", type=float, help=f"default: {_MODEL_GB}, or {_REHEARSAL_MODEL_GB} in a rehearsal")
    parser.add_argument("--tensors", type=int, default=_TENSORS, help="of one size; default: %(default)s")
    parser.add_argument("--steps", type=int, default=_STEPS, help="timed for each figure; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU")
    arguments = parser.parse_args()
    gigabytes = arguments.model_gb
    if gigabytes is None:
        gigabytes = _REHEARSAL_MODEL_GB if arguments.rehearse else _MODEL_GB
    if not (gigabytes > 0 and arguments.tensors > 0 and arguments.steps > 0):
        parser.error("--model-gb, --tensors and --steps must be above 0")
    if arguments.rehearse:
        torch.set_num_threads(1)  # its threads spin, which makes many small operations crawl on a busy host
        with forced_device_path():
            run(torch.device("cpu"), 1e9 * gigabytes, arguments.tensors, arguments.steps)
    elif reason := why_no_gpu():
        print(reason)
    else:
        run(torch.device("cuda"), 1e9 * gigabytes, arguments.tensors, arguments.steps)


if __name__ == "__main__":
    main()
