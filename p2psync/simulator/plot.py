"""A picture of a run: the share of nodes that hold the version, over time."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from p2psync.simulator.compare import Scheme


def plot(path: Path, title: str, schemes: list[Scheme]) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    bound = schemes[0].spread.bound
    end = max([bound, *(seconds for scheme in schemes for seconds in scheme.spread.seconds[-1:])])
    is_wide = end > 20 * bound
    start = bound / 2 if is_wide else 0
    end *= 2 if is_wide else 1.1
    for number, scheme in enumerate(schemes):
        spread = scheme.spread
        last = scheme.spread.to_share(1)
        shares = [count / max(spread.nodes, 1) for count in range(len(spread.seconds) + 1)]
        outcome = "did not reach every node" if last is None else _in_seconds(last)
        label = f"{scheme.name}: {outcome}"
        width = 2.5 if number == 0 else 1.5
        axes.step([start, *spread.seconds, end], [*shares, shares[-1]], where="post", label=label, lw=width)
    axes.axvline(bound, color="grey", linestyle=":", label=f"the bound: {_in_seconds(bound)}")
    axes.set(xscale="log" if is_wide else "linear", xlim=(start, end), ylim=(-0.02, 1.02))
    axes.set(xlabel="Seconds since publication", ylabel="Nodes that hold the version")
    axes.set_title(title, parse_math=False, loc="left")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:,g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _in_seconds(seconds: float) -> str:
    decimals = 1 if seconds >= 1 else 3
    return f"{seconds:,.{decimals}f} s"
