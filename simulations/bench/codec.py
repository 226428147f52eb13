"""p2psync's codec beside the other formats, on the same weights: `make bench-codec`."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import p2psync
from p2psync.cli.ui.output import size
from simulations.bench import gil, two_cores
from simulations.bench.entropy import entropy_floor
from simulations.bench.formats import Format, all_formats, changes_between, scatter_and_hash, size_of
from simulations.bench.measuring import describe_machine, extra_memory, milliseconds, print_table, race
from simulations.bench.steps import (
    BUILD,
    State,
    Step,
    add_checkpoint_arguments,
    clone,
    copy_into,
    is_identical,
    load_step,
)

LINKS = {"10 Mbit/s": 1e7, "100 Mbit/s": 1e8, "1 Gbit/s": 1e9, "10 Gbit/s": 1e10}


class Result(NamedTuple):
    """What one format costs for one step: the patch's bytes, the time at each end, and memory."""

    format: Format
    size: int
    encode_seconds: float
    apply_seconds: float
    memory: int | None

    def total_seconds(self, bits_per_second: float) -> float:
        return self.encode_seconds + 8 * self.size / bits_per_second + self.apply_seconds


def measure(formats: list[Format], step: Step) -> Iterator[Result]:
    target = clone(step.old)
    works = dict[str, Callable[[], object]]()
    patches = [format_.encode(step.old, step.new) for format_ in formats]
    for format_, patch in zip(formats, patches, strict=True):
        works[f"{format_.name} encode"] = partial(format_.encode, step.old, step.new)
        works[f"{format_.name} apply"] = partial(format_.apply, target, patch)
    best = race(works, lambda: copy_into(target, step.old), rounds=7)
    for format_, patch in zip(formats, patches, strict=True):
        copy_into(target, step.old)
        memory = extra_memory(partial(_round_trip, format_, step, target))
        if not is_identical(target, step.new):
            raise SystemExit(f"{format_.name} did not give back the new weights")
        yield Result(format_, size_of(patch), best[f"{format_.name} encode"], best[f"{format_.name} apply"], memory)


def _round_trip(format_: Format, step: Step, target: State) -> None:
    format_.apply(target, format_.encode(step.old, step.new))


def print_formats(step: Step, results: list[Result]) -> None:
    changed = step.count_changed()
    rows = [
        (
            result.format.name,
            size(result.size),
            f"{result.size / changed:.3f}",
            milliseconds(result.encode_seconds),
            milliseconds(result.apply_seconds),
            result.format.check,
            "-" if result.memory is None else f"{result.memory / 1e6:.0f} MB",
            *(f"{result.total_seconds(rate):.2f} s" for rate in LINKS.values()),
        )
        for result in results
    ]
    floor = entropy_floor(step)
    rows.append(("entropy floor", size(floor), f"{floor / changed:.3f}", *[""] * (4 + len(LINKS))))
    title = f"{step.label}: {changed:,} weights changed ({2 * changed / step.dense_bytes:.2%}). One thread."
    print_table(title, ["Format", "Patch", "Bytes a change", "Encode", "Apply", "Check", "Peak memory", *LINKS], rows)
    print("\nThe link columns are encode + transfer + apply.")
    print(
        "SparrowRL, PULSE, slime and NeMo-RL are written here from their descriptions; they are not the makers' code."
    )
    print("Fireworks' package, if it is installed, starts threads of its own.")


def print_ratios(step: Step, pulse: Format) -> None:
    target = clone(step.old)
    patch = p2psync.diff(step.old, step.new)
    ready = list(changes_between(step.old, step.new))
    works: dict[str, Callable[[], object]] = {
        "pulse": lambda: pulse.encode(step.old, step.new),
        "diff": lambda: p2psync.diff(step.old, step.new),
        "scatter": lambda: scatter_and_hash(target, ready),
        "apply": lambda: p2psync.apply(target, patch),
    }
    best = race(works, lambda: copy_into(target, step.old), rounds=25)
    comparisons = [
        ("`diff` against PULSE with SHA-256", best["diff"], best["pulse"]),
        ("`apply` against a ready scatter with SHA-256", best["apply"], best["scatter"]),
    ]
    rows = [(name, milliseconds(own), milliseconds(other), f"{other / own:.2f}") for name, own, other in comparisons]
    print_table("Speed of the small codec", ["What", "Time", "Baseline", "Times as fast"], rows)
    print(f"\nA snapshot is {len(p2psync.diff({}, step.new)) / step.dense_bytes:.3f} of the dense bytes.")


def plot(step: Step, results: list[Result], path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    sizes, times = figure.subplots(1, 2, width_ratios=[2, 3])
    changed = step.count_changed()
    rates = np.geomspace(min(LINKS.values()), max(LINKS.values()))
    for number, result in enumerate(results):
        name = result.format.name
        colour = f"C{number}"
        totals = [result.total_seconds(rate) for rate in rates]
        times.loglog(rates, totals, label=name, color=colour, linewidth=2.5 if name.startswith("p2psync") else 1)
        if name != "dense":
            sizes.bar_label(sizes.barh(name, result.size / changed, color=colour), fmt="%.2f", padding=3)
    sizes.axvline(entropy_floor(step) / changed, color="black", linestyle=":", linewidth=1, label="entropy floor")
    sizes.set(xlabel="bytes for each changed weight", xlim=(0, 7.5))
    sizes.legend(frameon=False)
    times.set_xticks(list(LINKS.values()), list(LINKS))
    times.set(ylabel="encode + transfer + apply, one thread (s)")
    times.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_arguments(parser)
    parser.add_argument("--plot", type=Path, default=BUILD / "codec.png")
    arguments = parser.parse_args()
    step = load_step(arguments.checkpoints)
    torch.set_num_threads(1)
    print(describe_machine())
    results = list(measure(all_formats(), step))
    print_formats(step, results)
    print_ratios(step, next(result.format for result in results if result.format.name == "PULSE"))
    two_cores.print_report(step)
    gil.print_report(step)
    plot(step, results, arguments.plot)
    print(f"The plot is {arguments.plot}")


if __name__ == "__main__":
    main()
