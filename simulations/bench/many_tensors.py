"""The same weights with the same changes, as 30,000 tensors and as 30. Part of `make bench-live`."""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import psutil
import torch

from p2psync import Publisher, Subscriber
from simulations.bench.host_memory import MEMORY_HEADINGS, MEMORY_TITLE, host_memory, memory_row
from simulations.bench.local_swarm import PATIENCE, local_swarm, settle
from simulations.bench.measuring import describe_machine, milliseconds, print_table, release_free_memory, timed
from simulations.bench.steps import State, clone, is_identical
from simulations.bench.synthetic import USUAL_SHARE, master_pair, noise_for

_LAYERS = 30
_EXPERTS = 1000  # in each layer
_EXPERT_SHAPE = (64, 64)
_MODEL_BYTES = _LAYERS * _EXPERTS * 2 * _EXPERT_SHAPE[0] * _EXPERT_SHAPE[1]
_MANY = f"{_LAYERS * _EXPERTS:,}"

_CASES = {"every expert trained": 1, "1 expert in 20 trained": 20}
_UNTIMED_STEPS = 2  # they map memory and load kernels
_TIMED_STEPS = 7
_TARGET = 4


class Stages(NamedTuple):
    """The seconds that one version takes to reach a live model."""

    total: float
    publish: float
    nodes: float  # from the end of `publish` until the worker's node has verified the version
    apply: float
    trainer_node: float  # processor time, on all its threads
    worker_node: float


_HEADINGS = ["In all", "`publish`", "The nodes", "`apply`", "Trainer's node, CPU", "Worker's node, CPU"]


def fused_layers(trained_every: int, version: int) -> Iterator[torch.Tensor]:
    """Yields each layer's experts as one bf16 tensor, in version 0 or 1."""
    noise = noise_for(USUAL_SHARE)
    for layer in range(_LAYERS):
        masters, trained = master_pair((_EXPERTS, *_EXPERT_SHAPE), noise, layer)
        if version:
            masters[::trained_every] = trained[::trained_every]
        yield masters.bfloat16()


def few_tensors(trained_every: int, version: int) -> State:
    layers = enumerate(fused_layers(trained_every, version))
    return {f"model.layers.{layer}.experts.weight": experts for layer, experts in layers}


def many_tensors(trained_every: int, version: int) -> State:
    """Each expert has memory of its own, as in a real model."""
    state = {}
    for layer, experts in enumerate(fused_layers(trained_every, version)):
        for number, expert in enumerate(experts):
            state[f"model.layers.{layer}.experts.{number}.weight"] = expert.clone()
    release_free_memory()
    return state


def time_versions(publisher: Publisher, subscriber: Subscriber, states: list[State]) -> Iterator[Stages]:
    """Goes back and forth between two states for ever, and yields the stages of each version."""
    model = clone(states[0])
    nodes = [psutil.Process(client.status()["pid"]) for client in (publisher, subscriber)]
    while True:
        state = states[publisher.version % 2]
        used_before = [_processor_seconds(node) for node in nodes]
        start = time.perf_counter()
        publish = timed(partial(publisher.publish, state))
        spread = timed(partial(subscriber.wait, publisher.version, PATIENCE))
        apply = timed(partial(subscriber.apply, model))
        total = time.perf_counter() - start
        used = [_processor_seconds(node) - before for node, before in zip(nodes, used_before, strict=True)]
        if not is_identical(model, state):
            raise SystemExit("the live model differs from the trainer's")
        settle(publisher)
        yield Stages(total, publish, spread, apply, *used)


def _processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def comparison_rows(label: str, trained_every: int, steps: int) -> Iterator[list[str]]:
    """Two swarms take turns, so that a noisy spell on a shared machine cannot favour one."""
    with local_swarm(threads=None) as first, local_swarm(threads=None) as second:
        few_versions = time_versions(*first, [few_tensors(trained_every, version) for version in range(2)])
        many_versions = time_versions(*second, [many_tensors(trained_every, version) for version in range(2)])
        turns = [(next(few_versions), next(many_versions)) for _ in range(_UNTIMED_STEPS + steps)]
    few = _medians([stages for stages, _ in turns[_UNTIMED_STEPS:]])
    many = _medians([stages for _, stages in turns[_UNTIMED_STEPS:]])
    ratios = (f"{own / baseline:.1f}" if baseline else "-" for own, baseline in zip(many, few, strict=True))
    yield [label, str(_LAYERS), *map(milliseconds, few)]
    yield [label, _MANY, *map(milliseconds, many)]
    yield [label, "ratio", *ratios]


def _medians(versions: list[Stages]) -> Stages:
    return Stages(*map(statistics.median, zip(*versions, strict=True)))


def print_times(steps: int) -> None:
    title = (
        f"{_MODEL_BYTES / 1e6:.0f} MB, from `publish` to the end of the worker's `apply`."
        f" {USUAL_SHARE:.1%} of a trained expert changes. The target for the ratio in all is {_TARGET}."
    )
    rows = (row for label, every in _CASES.items() for row in comparison_rows(label, every, steps))
    print_table(title, ["Step", "Tensors", *_HEADINGS], rows)


def print_memory(steps: int) -> None:
    peaks = host_memory(partial(many_tensors, 1), steps)
    print_table(MEMORY_TITLE, MEMORY_HEADINGS, [memory_row(f"{_MANY} tensors, all trained", _MODEL_BYTES, peaks)])


def print_report(steps: int = _TIMED_STEPS) -> None:
    print_times(steps)
    print_memory(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=_TIMED_STEPS)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    print(describe_machine())
    print_report(steps)


if __name__ == "__main__":
    main()
