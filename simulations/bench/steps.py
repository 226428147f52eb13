"""A training step to measure on: two checkpoints that the user gives, or the demo's own training."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch

from p2psync.checkpoint.writer import write_checkpoint
from p2psync.cli.commands.evaluation import DEMO_MODEL
from p2psync.cli.demo.grpo import Trainer
from p2psync.cli.demo.policies import TransformersPolicy
from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.tensors import views
from p2psync.tensors.capturing.items import HostItem, source_items
from p2psync.tensors.tensor_source import TensorSource

State = dict[str, torch.Tensor]

BUILD = Path("build", "bench")
_RECORDED_STEPS = 16


class Step(NamedTuple):
    """A model's weights before and after one training step."""

    label: str
    old: State
    new: State

    @property
    def dense_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.new.values())

    def count_changed(self) -> int:
        as_integers = views.as_integers
        return sum(int((as_integers(self.old[name]) != as_integers(new)).sum()) for name, new in self.new.items())


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "bf16 checkpoints in order, of which the last two are used; default: record the demo's training"
    parser.add_argument("checkpoints", nargs="*", type=Path, help=help_text)


def step_paths(checkpoints: list[Path]) -> list[Path]:
    if len(checkpoints) == 1:
        raise SystemExit("give at least two checkpoints, or none")
    return (checkpoints or _recorded())[-2:]


def load_step(checkpoints: list[Path]) -> Step:
    old, new = step_paths(checkpoints)
    step = Step(f"{old.name} to {new.name}", load(old), load(new))
    layouts = [{name: (tensor.dtype, tensor.shape) for name, tensor in state.items()} for state in step[1:]]
    if layouts[0] != layouts[1] or {dtype for dtype, _ in layouts[0].values()} != {torch.bfloat16}:
        raise SystemExit("the other formats need two checkpoints with the same tensors, all in bf16")
    if not step.count_changed():
        raise SystemExit("the two checkpoints hold the same weights")
    return step


def load(path: Path) -> State:
    state = {}
    for piece in source_items(open_checkpoint(path)):
        if isinstance(piece, HostItem) and not piece.entry.is_file:
            state[piece.entry.name] = views.empty_for(piece.entry)
            piece.read_into(views.bytes_of(state[piece.entry.name]))
    return state


def clone(state: State) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def copy_into(target: State, source: State) -> None:
    """The plain copy that hold times are compared with: one thread, into memory that is already there."""
    for name, tensor in source.items():
        views.bytes_of(target[name])[:] = views.bytes_of(tensor)


def is_identical(left: State, right: State) -> bool:
    return all(torch.equal(views.as_integers(left[name]), views.as_integers(right[name])) for name in right)


def _recorded() -> list[Path]:
    paths = [BUILD / f"step-{step}.safetensors" for step in (_RECORDED_STEPS - 1, _RECORDED_STEPS)]
    if not all(path.exists() for path in paths):
        torch.manual_seed(0)
        policy = TransformersPolicy(locate(DEMO_MODEL), torch.float32, with_weights=True)
        trainer = Trainer(policy)
        for step in range(1, _RECORDED_STEPS + 1):
            print(f"Recording step {step} of {_RECORDED_STEPS}: reward {trainer.step():.2f}", flush=True)
            if (path := BUILD / f"step-{step}.safetensors") in paths:
                state = {name: weight.detach().bfloat16() for name, weight in policy.model.named_parameters()}
                write_checkpoint(path, TensorSource(state))
    return paths
