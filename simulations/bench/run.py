"""The demo's GRPO on a larger model, published step by step: `make bench-run`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import p2psync
from p2psync.cli.demo.digest import model_digest
from p2psync.cli.demo.grpo import Trainer
from p2psync.cli.demo.policies import Policy, TransformersPolicy
from p2psync.cli.ui.output import size
from p2psync.client.checkpoints import locate
from simulations.bench.local_swarm import LOOPBACK, PATIENCE
from simulations.bench.measuring import describe_machine, print_table
from simulations.bench.steps import BUILD

_SLICE = 1 << 20


class LeanAdam:
    """Adam that updates each weight as soon as its gradient is known, and stores its moments in bf16.

    With the fp32 masters that is 8 bytes a weight, where torch's AdamW and its gradients need 16.
    """

    def __init__(self, model: torch.nn.Module, learning_rate: float) -> None:
        self._learning_rate = learning_rate
        self.steps = 0
        self._moments: dict[torch.Tensor, torch.Tensor] = {
            weight: torch.zeros(2, weight.numel(), dtype=torch.bfloat16) for weight in model.parameters()
        }
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(self._update)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def _update(self, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        rows = weight.view(-1), weight.grad.reshape(-1), *self._moments[weight]
        for values, gradient, first, second in zip(*(torch.split(row, _SLICE) for row in rows), strict=True):
            mean = first.float().lerp_(gradient, 0.1)
            square = second.float().lerp_(gradient.square(), 0.001)
            first.copy_(mean)
            second.copy_(square)
            scale = square.div_(1 - 0.999**self.steps).sqrt_().add_(1e-8)
            values.addcdiv_(mean, scale, value=-self._learning_rate / (1 - 0.9**self.steps))
        weight.grad = None


def train(policy: Policy, publisher: p2psync.Publisher, steps: int) -> Iterator[list[object]]:
    optimizer = LeanAdam(policy.model, policy.learning_rate)
    trainer = Trainer(policy, digits=4)
    weights = sum(weight.numel() for weight in policy.model.parameters())
    for step in range(steps + 1):
        optimizer.steps = step
        reward = f"{trainer.learn(1):.2f}" if step else "-"
        publisher.wait(publisher.publish(policy.model), nodes=0, timeout=PATIENCE)
        patch = publisher.status()["patch"]
        changed = patch["changed"]
        patch_bytes = patch["patch_bytes"]
        ratio = f"{patch['dense_bytes'] / patch_bytes:,.{0 if step else 1}f}"
        yield [
            step,
            reward,
            f"{changed / weights:.2%}",
            size(patch_bytes),
            f"{patch_bytes / max(changed, 1):.2f}",
            ratio,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    print(describe_machine())
    torch.manual_seed(0)
    policy = TransformersPolicy(locate(arguments.model), torch.float32, with_weights=True)
    BUILD.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=BUILD) as homes:
        with p2psync.Publisher(Path(homes, "trainer"), LOOPBACK, dtype="bfloat16", codec="small") as publisher:
            headings = ["Step", "Reward", "Changed", "Patch", "Bytes a change", "Times smaller than dense"]
            print_table(arguments.model, headings, train(policy, publisher, arguments.steps))
            invite = publisher.invite
        expected = model_digest(policy.model)
        # There is no memory for a worker beside the trainer, so a new node rebuilds the last version from the log.
        for weight in policy.model.parameters():
            weight.data = torch.zeros(weight.shape, dtype=torch.bfloat16)
        with p2psync.Subscriber(invite, Path(homes, "trainer"), listen=[]) as subscriber:
            subscriber.apply(policy.model)
    if model_digest(policy.model) != expected:
        raise SystemExit("the weights rebuilt from the patches differ from the trainer's")
    print("\nThe weights rebuilt from the patches are identical to the trainer's.")


if __name__ == "__main__":
    main()
