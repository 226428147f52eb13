"""The share of `diff`, `apply` and a node's encoding that holds the GIL. Part of `make bench-codec`.

No number of threads can run that share at once, so it bounds what many cores give.
"""

import argparse
import math
from collections.abc import Callable, Iterator

import numba
import torch

import p2psync
from simulations.bench.gil_sampler import GilSampler
from simulations.bench.measuring import describe_machine, print_table
from simulations.bench.node_encoding import node_encoding
from simulations.bench.steps import Step, add_checkpoint_arguments, clone, copy_into, load_step

_SAMPLES = 10_000  # a share of 2% is then within 0.3 points, 19 times in 20
_CHECK_SAMPLES = 1_000
_CHECK_TOLERANCE = 0.01
_TARGET = "2%"


def sample(work: Callable[[], object], samples: int, prepare: Callable[[], object] = lambda: None) -> GilSampler:
    """Runs `work` until there are enough samples, after one run that loads its kernels."""
    sampler = GilSampler()
    prepare()
    work()
    while sampler.samples < samples:
        prepare()
        with sampler.sampling():
            work()
    return sampler


def _sum_of_roots(count: int) -> float:
    total = 0.0
    for number in range(count):
        total += math.sqrt(number)
    return total


def _check_rows() -> Iterator[list[str]]:
    """Samples one loop as Python and as a kernel, for which the answers are known."""
    kernel = numba.njit(nogil=True)(_sum_of_roots)
    checks: list[tuple[str, Callable[[], object], float]] = [
        ("Check: a loop in Python", lambda: _sum_of_roots(1_000_000), 1.0),
        ("Check: that loop as a kernel that releases the GIL", lambda: kernel(50_000_000), 0.0),
    ]
    for name, work, expected in checks:
        sampler = sample(work, _CHECK_SAMPLES)
        if abs(sampler.share_held - expected) > _CHECK_TOLERANCE:
            raise SystemExit(f"sampling the GIL does not work here. {name} gave {sampler.share_held:.1%}")
        yield _row(name, sampler, f"{expected:.0%}")


def _rows(step: Step, samples: int) -> Iterator[list[str]]:
    yield from _check_rows()
    yield _row("`diff`", sample(lambda: p2psync.diff(step.old, step.new), samples), _TARGET)
    patch = p2psync.diff(step.old, step.new)
    model = clone(step.old)
    applying = sample(lambda: p2psync.apply(model, patch), samples, lambda: copy_into(model, step.old))
    yield _row("`apply`", applying, _TARGET)
    with node_encoding(step) as encode:
        yield _row("A node's encoding", sample(encode, samples), _TARGET)


def _row(name: str, sampler: GilSampler, target: str) -> list[str]:
    return [name, f"{sampler.share_held:.1%}", target, f"{sampler.samples:,}"]


def print_report(step: Step, samples: int = _SAMPLES) -> None:
    title = "The share of the time that holds the GIL, on one thread"
    print_table(title, ["What", "Holds the GIL", "Target", "Samples"], _rows(step, samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_arguments(parser)
    parser.add_argument("--samples", type=int, default=_SAMPLES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_machine())
    print_report(load_step(arguments.checkpoints), arguments.samples)


if __name__ == "__main__":
    main()
