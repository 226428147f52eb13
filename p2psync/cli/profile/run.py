"""Finding the checkpoints, measuring each step, and showing the result."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from p2psync.checkpoint.file_names import is_shard, may_hold_weights
from p2psync.checkpoint.side_files import side_files
from p2psync.checkpoint.trainer_layouts import step_of
from p2psync.checkpoint.weight_files import weight_files
from p2psync.cli.profile.measure import StepSizes, Tally, measure_step, total_of
from p2psync.cli.profile.quantisation import QuantisationReport, measure_error
from p2psync.cli.profile.report import ProfileReport, rate
from p2psync.cli.ui import output
from p2psync.cli.ui.ordering import natural_order
from p2psync.cli.ui.plots import check_plot_path
from p2psync.client.checkpoints import locate
from p2psync.client.published_checkpoint import PublishedForm, open_as_published
from p2psync.codec.dtypes import float_dtype
from p2psync.codec.pool import available_threads
from p2psync.errors import CheckpointError, UsageError
from p2psync.tensors.casting.cast_plan import describe_doubt, describe_unused_globs
from p2psync.tensors.huggingface.config_json import CONFIG, config_of
from p2psync.tensors.quantising.formats import QuantizeName, check_quantize

_MAX_LAYER_ROWS = 100


def run_profile(
    given: list[str],
    dtype: str | None,
    step_seconds: float,
    as_json: bool,
    plot_path: Path | None,
    threads: int | None,
    keep_dtype: Sequence[str] = (),
    quantize: QuantizeName | None = None,
    files: Path | None = None,
) -> None:
    if not 0 < step_seconds < math.inf:
        raise UsageError(f"--step-s must be a number of seconds above 0, not {step_seconds:g}")
    if plot_path is not None:
        check_plot_path(plot_path)
    target = None if dtype is None else float_dtype(dtype)
    check_quantize(quantize)
    config = None if files is None else side_files(files).get(CONFIG)
    names, paths = _checkpoints(given)
    doubts: set[str] = set()

    def opened(path: Path) -> PublishedForm:
        form = open_as_published(path, target, quantize, keep_dtype, config)
        if form.cast is not None and form.cast.doubt is not None:
            doubts.add(describe_doubt(form.cast.doubt))
        if form.quantised is not None:
            doubts.update(form.quantised.plan.warnings())
        if target or quantize:
            doubts.update(describe_unused_globs(keep_dtype, form.source.table, config_of(form.source) or config))
        return form

    sizes = [_bytes_compared(opened(path)) for path in paths]  # so that a fault in the last is found at once
    with output.bar("Comparing", sum(sizes[1:]), is_hidden=as_json) as progress:
        steps, quantisation = _measure(map(opened, paths), threads or available_threads(), progress.advance)
    report = ProfileReport(names, steps, step_seconds, quantisation)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        _show(report)
    for advice in [*sorted(doubts), *_advice(names, steps)]:
        output.complain(advice)
    if plot_path is not None:
        from p2psync.cli.profile.plot import plot

        plot(plot_path, report)


def _bytes_compared(form: PublishedForm) -> int:
    return form.source.table.size + (0 if form.quantised is None else form.quantised.source.table.size)


def _measure(
    forms: Iterable[PublishedForm], threads: int, progress: Callable[[int], object]
) -> tuple[list[StepSizes], QuantisationReport | None]:
    """Measures each step. One that is quantised is also measured as it would be otherwise."""
    steps = []
    plain_steps = []
    for old, new in pairwise(forms):
        layers = [] if new.quantised is None else new.quantised.layers
        stored = {entry.name for layer in layers for entry in layer.entries}
        steps.append(measure_step(old.source, new.source, threads, progress, stored))
        if old.quantised is not None and new.quantised is not None:
            weights = {layer.name for layer in layers}
            plain_steps.append(measure_step(old.quantised.source, new.quantised.source, threads, progress, weights))
    if new.quantised is None:
        return steps, None
    return steps, QuantisationReport(
        format=new.quantised.plan.format,
        steps=len(steps),
        whole=total_of(step.whole for step in steps),
        plain_whole=total_of(step.whole for step in plain_steps),
        layers=total_of(step.chosen for step in steps),
        plain_layers=total_of(step.chosen for step in plain_steps),
        error=measure_error(new.quantised),
    )


def _checkpoints(given: list[str]) -> tuple[list[str], list[Path]]:
    """Returns the names and paths. A lone argument is a training folder, and stands for its numbered checkpoints."""
    paths = list(map(locate, given))
    if len(paths) > 1:
        names = [Path(os.path.abspath(text)).name for text in given]
        are_distinct = len(set(names)) == len(names)
        return (names if are_distinct else given), paths
    inside = [path for path in paths[0].iterdir() if _is_numbered_checkpoint(path)] if paths[0].is_dir() else []
    if len(inside) < 2:
        raise UsageError("name two or more checkpoints in order, or a folder with several, like checkpoint-1 and -2")
    inside.sort(key=lambda path: natural_order(path.name))
    return [path.name for path in inside], inside


def _is_numbered_checkpoint(path: Path) -> bool:
    is_whole_file = may_hold_weights(path.name) and not is_shard(path.name)
    if not (re.search("[0-9]", path.name) and (path.is_dir() or is_whole_file)):
        return False
    try:
        return bool(weight_files(path))
    except CheckpointError as error:
        output.complain(f"skipped {path}: {error}")
        return False


def _show(report: ProfileReport) -> None:
    count = len(report.steps)
    total = report.total
    layers = list(report.layers.items())
    if len(layers) > _MAX_LAYER_ROWS:
        layers = sorted(layers, key=lambda layer: -layer[1].patch_bytes)[:_MAX_LAYER_ROWS]
    heading = "layer" if len(layers) == len(report.layers) else f"the {len(layers)} largest layers"
    rows = [(name, *_cells(tally, count)) for name, tally in layers]
    output.show(output.table_of([f"{heading}, a step on average", "changed", "patch", "dense", "smaller"], rows))
    output.say("")
    rows = [
        (name, *_cells(step.whole, 1), rate(report.bits_per_second(step.whole.patch_bytes)))
        for name, step in zip(report.names[1:], report.steps, strict=True)
    ]
    output.show(output.table_of(["step to", "changed", "patch", "dense", "smaller", "bandwidth"], rows))
    largest = max((step.whole for step in report.steps), key=lambda tally: tally.patch_bytes)
    output.say("")
    for line in [] if report.quantisation is None else report.quantisation.lines():
        output.say(line)
    output.say(f"Patches are {_times(total)} smaller than the dense weights, with the small codec.")
    output.say(
        f"To keep up with a step every {report.step_seconds:g} s, a node needs "
        f"{rate(report.bits_per_second(largest.patch_bytes))} for the largest patch, "
        f"and would need {rate(report.bits_per_second(largest.dense_bytes))} for dense weights."
    )
    patch_mb = max(largest.patch_bytes, 1) / 1e6
    model_gb = max(largest.dense_bytes, largest.patch_bytes) / 1e9
    flags = f"--patch-mb {patch_mb:.3g} --model-gb {model_gb:.3g} --step-s {report.step_seconds:g}"
    output.say(f"For a swarm on your links, add their rates to: p2psync simulate {flags}")


def _cells(tally: Tally, steps: int) -> tuple[str, ...]:
    sizes = output.size(tally.patch_bytes / steps), output.size(tally.dense_bytes / steps)
    return f"{tally.share_changed:.2%}", *sizes, _times(tally) if tally.changed else "-"


def _times(tally: Tally) -> str:
    times = tally.dense_bytes / max(tally.patch_bytes, 1)
    return f"{times:,.0f}x" if times >= 10 else f"{times:.1f}x"


def _advice(names: list[str], steps: list[StepSizes]) -> list[str]:
    advice = []
    if any(step.wide.share_changed > 0.5 and 2 * step.wide.patch_bytes > step.whole.patch_bytes for step in steps):
        advice.append("most fp32 weights change. If the workers run in bf16, add --dtype bfloat16")
    unmatched = [(name, step.unmatched) for name, step in zip(names[1:], steps, strict=True) if step.unmatched]
    if unmatched:
        name, count = unmatched[0]
        advice.append(f"{count} tensors of {name} differ in name, dtype or shape from those before, and count in full")
    numbers = [step for name in names if (step := step_of(Path(name))) is not None]
    gap = max((later - earlier for earlier, later in pairwise(numbers)), default=1)
    if gap > 1:
        advice.append(f"by their names, these are up to {gap} steps apart. The patch of one step is usually smaller")
    return advice
