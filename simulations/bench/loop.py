"""Training steps an hour when every step waits for its weights to reach the workers: `make bench-loop`. Needs root.

One trainer takes each step once, and gets the same rollouts from two swarms in turn, one on shaped links and one on
links with no limit. So both figures share the training time, and a noisy spell cannot favour one.
It then runs `overlap` and `gateway`.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import p2psync
from p2psync.cli.commands.evaluation import DEMO_MODEL
from p2psync.cli.demo.grpo import ANSWER_TOKENS, Trainer
from p2psync.cli.demo.policies import TransformersPolicy
from p2psync.client.checkpoints import locate
from p2psync.protocol.rollouts import Rollout
from simulations.bench import gateway, overlap
from simulations.bench.measuring import describe_machine, print_table, timed
from simulations.netlab.host import Host
from simulations.netlab.lab import Lab, open_lab
from simulations.netlab.link import Link
from simulations.netlab.probes import tcp_connection

SHAPED = Link(uplink_mbit=20, downlink_mbit=20, delay_ms=20)
WORKERS = 2
PATIENCE = 600.0

_WARM_UP_STEPS = 1


class Arm:
    """A trainer's node and its workers, which start from the same base model."""

    def __init__(self, stack: ExitStack, lab: Lab, link: Link, folder: Path, model: Path) -> None:
        self.hosts = [lab.add_host(link, ip=[4]) for _ in range(1 + WORKERS)]
        with self.hosts[0].entered():
            publisher = p2psync.Publisher(folder / "trainer", self.hosts[0].endpoint(4001), dtype="bf16", files=model)
        self.publisher = stack.enter_context(publisher)
        for host in self.hosts[1:]:
            home = folder / host.dns_name
            flags = ["--rollouts", "--http", "none", "--base", str(model)]
            serve = ["-m", "p2psync", "serve", str(folder / "trainer" / "invite"), "--home", str(home), *flags]
            host.start([sys.executable, *serve], folder / f"{host.dns_name}.log")
        self.syncs: list[float] = []
        self.generations: list[float] = []

    def generate(self, model: torch.nn.Module, prompts: list[list[int]], seed: int) -> list[Rollout]:
        started = time.perf_counter()
        self.publisher.wait(self.publisher.publish(model), WORKERS, PATIENCE, serving=True)
        served = time.perf_counter()
        size = len(prompts) // WORKERS
        rollouts = self.publisher.generate(prompts, 0, seed=seed, batch_size=size, max_tokens=ANSWER_TOKENS)
        self.syncs.append(served - started)
        self.generations.append(time.perf_counter() - served)
        return rollouts


def send_plainly(sender: Host, receiver: Host, size: int) -> None:
    with tcp_connection(sender, receiver) as (near, far), ThreadPoolExecutor(1) as pool:
        near.settimeout(None)
        pool.submit(near.sendall, bytes(size))
        while size > 0:
            size -= len(far.recv(1 << 20))


def measure(model: Path, steps: int) -> None:
    policy = TransformersPolicy(model, torch.float32, with_weights=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        lab = stack.enter_context(open_lab())
        shaped, free = (Arm(stack, lab, link, folder / name, model) for name, link in [("a", SHAPED), ("b", Link())])
        patches: list[int] = []

        def generate(prompts: list[list[int]], seed: int) -> list[Rollout]:
            arms = (shaped, free) if len(patches) % 2 else (free, shaped)
            first, second = (arm.generate(policy.model, prompts, seed) for arm in arms)
            if [it.logprobs for it in first] != [it.logprobs for it in second]:
                raise p2psync.MismatchError("the two swarms made different rollouts")
            patches.append(shaped.publisher.status()["patch"]["patch_bytes"])
            return first

        trainer = Trainer(policy, generate=generate)
        totals = [timed(trainer.step) for _ in range(_WARM_UP_STEPS + steps)]
        # In its favour: compressed, and sent once, as if the second worker got it from the first at no cost.
        dense = timed(lambda: send_plainly(shaped.hosts[0], shaped.hosts[1], patches[0]))

    def mean(seconds: list[float]) -> float:
        return statistics.mean(seconds[_WARM_UP_STEPS:])

    training = mean(totals) - sum(mean(arm.syncs) + mean(arm.generations) for arm in (shaped, free))
    cases = {
        "Patches, 20 Mbit/s": (mean(shaped.syncs), mean(shaped.generations)),
        "Dense, 20 Mbit/s": (dense + mean(free.syncs), mean(shaped.generations)),
        "Patches, no limit": (mean(free.syncs), mean(free.generations)),
    }
    best = training + sum(cases["Patches, no limit"])
    rows = [
        [
            name,
            f"{sync:.2f}",
            f"{rollouts:.2f}",
            f"{(step := training + sync + rollouts):.2f}",
            f"{3600 / step:.0f}",
            f"{best / step:.1%}",
        ]
        for name, (sync, rollouts) in cases.items()
    ]
    sizes = f"a patch of {statistics.mean(patches[1:]):,.0f} bytes, or {patches[0]:,} dense"
    print_table(
        f"{steps} steps, each with {training:.2f} s of training and {sizes}",
        ["Weights", "To serving, s", "Rollouts, s", "Step, s", "Steps an hour", "Of no limit"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--only", choices=["links", "overlap", "gateway"])
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, which share the machine
    print(describe_machine())
    if arguments.only in (None, "links"):
        measure(locate(arguments.model), arguments.steps)
    if arguments.only in (None, "overlap"):
        overlap.measure(arguments.steps)
    if arguments.only in (None, "gateway"):
        gateway.measure()


if __name__ == "__main__":
    main()
