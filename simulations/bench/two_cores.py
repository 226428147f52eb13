"""`diff` and `apply` on two threads, beside two processes, which share only the machine. Part of `make bench-codec`."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

import p2psync
from simulations.bench.measuring import describe_machine, milliseconds, print_table, race
from simulations.bench.steps import Step, add_checkpoint_arguments, clone, copy_into, load_step

_OPERATIONS = ("diff", "apply")
_ROUNDS = 25
_TARGET = 0.95


class CodecWork:
    """The operations on one step, and the model that `apply` writes to. Each of the two processes has its own."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._patch = p2psync.diff(step.old, step.new)
        self._model = clone(step.old)

    def run(self, operation: str, threads: int = 1) -> None:
        """Runs "diff" or "apply", or "reset", which must come before each "apply"."""
        if operation == "diff":
            p2psync.diff(self._step.old, self._step.new, threads)
        elif operation == "apply":
            p2psync.apply(self._model, self._patch, threads)
        else:
            copy_into(self._model, self._step.old)


def print_report(step: Step, rounds: int = _ROUNDS) -> None:
    work = CodecWork(step)
    works = dict[str, Callable[[], object]]()
    with _second_process(step, work) as run_in_both:
        for operation in _OPERATIONS:
            works[f"{operation} on one"] = partial(work.run, operation)
            works[f"{operation} on two"] = partial(work.run, operation, threads=2)
            works[f"{operation} in both"] = partial(run_in_both, operation)
        best = race(works, partial(run_in_both, "reset"), rounds)
    rows = []
    for operation in _OPERATIONS:
        one_thread = best[f"{operation} on one"]
        two_threads = best[f"{operation} on two"]
        two_processes = best[f"{operation} in both"] / 2  # they did the work twice
        times = (f"{milliseconds(seconds)} ({one_thread / seconds:.2f})" for seconds in (two_threads, two_processes))
        rows.append((f"`{operation}`", milliseconds(one_thread), *times, f"{two_processes / two_threads:.2f}", _TARGET))
    headings = ["What", "One thread", "Two threads", "Two processes", "Threads as a share of processes", "Target"]
    print_table("Time for each call on two cores; in brackets, times as fast as one thread", headings, rows)


@contextmanager
def _second_process(step: Step, work: CodecWork) -> Iterator[Callable[[str], None]]:
    """Gives a function that runs an operation here and in another process at once."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_work_on_request, args=[theirs], daemon=True)
    process.start()
    theirs.close()  # so that its death is an error here, and not a hang
    for state in (step.old, step.new):
        # As arrays, since torch would move tensors into memory that both processes share.
        ours.send({name: tensor.view(torch.int16).numpy() for name, tensor in state.items()})

    def run_in_both(operation: str) -> None:
        ours.send(operation)
        work.run(operation)
        ours.recv()

    yield run_in_both
    ours.send(None)
    process.join()


def _work_on_request(pipe: Connection) -> None:
    torch.set_num_threads(1)
    old = {name: torch.tensor(array).view(torch.bfloat16) for name, array in pipe.recv().items()}
    new = {name: torch.tensor(array).view(torch.bfloat16) for name, array in pipe.recv().items()}
    work = CodecWork(Step("", old, new))
    while operation := pipe.recv():
        work.run(operation)
        pipe.send("done")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_arguments(parser)
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_machine())
    print_report(load_step(arguments.checkpoints), arguments.rounds)


if __name__ == "__main__":
    main()
