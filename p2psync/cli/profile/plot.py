"""A picture of a run: each step's patch beside the dense weights, and each layer's share of changes."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from p2psync.cli.profile.report import ProfileReport, rate
from p2psync.cli.ui.output import printable, size

_MAX_LABELS = 16
_MAX_LABEL_LENGTH = 32


def plot(path: Path, report: ProfileReport) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    by_step, by_layer = figure.subplots(1, 2)
    _draw_sizes(by_step, report)
    shares = [
        [100 * step.layers[name].share_changed if name in step.layers else math.nan for step in report.steps]
        for name in report.layers
    ]
    image = by_layer.imshow(np.array(shares or [[0.0]]), aspect="auto", vmin=0, interpolation="nearest")
    figure.colorbar(image, label="Values changed, %")
    by_layer.set_title("Change by layer", loc="left")
    by_layer.set_yticks(*_thinned(list(report.layers)), parse_math=False, fontsize=8)
    for axes in (by_step, by_layer):
        axes.set_xticks(*_thinned(report.names[1:]), parse_math=False, rotation=30, ha="right", fontsize=8)
    figure.savefig(path, dpi=110)


def _draw_sizes(axes: Axes, report: ProfileReport) -> None:
    axes.plot([max(step.whole.dense_bytes, 1) for step in report.steps], "s--", color="grey", label="dense weights")
    axes.plot([step.whole.patch_bytes for step in report.steps], "o-", label="patch")
    axes.set(yscale="log", xlim=(-0.5, len(report.steps) - 0.5))
    axes.set_title(f"Size, and bandwidth for a step of {report.step_seconds:g} s", loc="left")
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda count, _: f"{size(count)}\n{rate(report.bits_per_second(count))}")
    )
    axes.yaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_ylim()
    axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def _thinned(names: list[str]) -> tuple[range, list[str]]:
    places = range(0, len(names), max(math.ceil(len(names) / _MAX_LABELS), 1))
    return places, [printable(names[place])[-_MAX_LABEL_LENGTH:] for place in places]
