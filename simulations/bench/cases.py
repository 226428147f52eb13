"""Beyond the usual step: other rates of change, dtypes and shapes, all synthetic. `make bench-cases`."""

from collections.abc import Iterator

import torch

import p2psync
from p2psync.cli.ui.output import size
from simulations.bench.measuring import describe_machine, fastest, milliseconds, print_table
from simulations.bench.steps import Step, clone, copy_into, is_identical
from simulations.bench.synthetic import USUAL_SHARE, float_step, fp8_step, noise_for, packed_step

_SHAPES: list[tuple[int, ...]] = [(2048, 2048)] * 8


def cases() -> Iterator[Step]:
    usual = noise_for(USUAL_SHARE)
    yield float_step("bf16, no change", _SHAPES, 0.0, torch.bfloat16)
    for share in (0.0001, 0.001, 0.01, 0.1, 0.5, 0.9):
        yield float_step("bf16", _SHAPES, noise_for(share), torch.bfloat16)
    unrelated = float_step("", _SHAPES, 0.0, torch.bfloat16).old
    yield Step("bf16, unrelated weights", unrelated, {name: tensor.flip(0) for name, tensor in unrelated.items()})
    yield float_step("fp16", _SHAPES, usual, torch.float16)
    yield float_step("fp32", _SHAPES, usual, torch.float32)
    yield fp8_step("fp8 with block scales", _SHAPES, 10 * usual)
    yield packed_step("int4 packed in int32", _SHAPES, 30 * usual)
    yield float_step("30,000 tensors, 1 in 20 trained", [(64, 64)] * 30_000, usual, torch.bfloat16, every=20)
    yield float_step("4,000 weights", [(50, 40)] * 2, usual, torch.bfloat16)


def measure(step: Step) -> list[str]:
    patch = p2psync.diff(step.old, step.new)
    target = clone(step.old)
    changed = step.count_changed()
    diff_seconds = fastest(lambda: p2psync.diff(step.old, step.new), budget=1)
    apply_seconds = fastest(lambda: p2psync.apply(target, patch), lambda: copy_into(target, step.old), budget=1)
    if not is_identical(target, step.new):
        raise SystemExit(f"{step.label}: the weights did not come back")
    return [
        step.label,
        size(step.dense_bytes),
        f"{changed / sum(tensor.numel() for tensor in step.new.values()):.2%}",
        size(len(patch)),
        f"{len(patch) / changed:.2f}" if changed else "-",
        f"{len(patch) / len(p2psync.diff({}, step.new)):.4f}",
        milliseconds(diff_seconds),
        milliseconds(apply_seconds),
    ]


if __name__ == "__main__":
    print(describe_machine())
    headings = ["Case", "Dense", "Changed", "Patch", "Bytes a change", "Of the snapshot", "`diff`", "`apply`"]
    print_table("Synthetic steps, one thread", headings, map(measure, cases()))
