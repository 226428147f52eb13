"""The demo's trainer, and its table."""

import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numba
import torch

import p2psync
from p2psync.cli.demo.digest import model_digest
from p2psync.cli.demo.grpo import ANSWER_TOKENS, Trainer
from p2psync.cli.demo.policies import Policy, ToyPolicy, TransformersPolicy, require_transformers
from p2psync.cli.demo.worker import LOOPBACK, PATIENCE_SECONDS, QUESTION, Applied, DemoWorker, WorkerSetup
from p2psync.cli.ui import output
from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.codec.warmup import warm_up
from p2psync.protocol.invite import Invite
from p2psync.protocol.rollouts import Rollout
from p2psync.units import parse_named, parse_share

_BATCH_SIZE = 4  # so that a step has work for every node
_COLUMNS = "{:>4} {:>6} {:>8} {:>8} {:>8} {:>7} {:>9} {:>6}  {:<4} {:<4} {:<4}"
_HEADINGS = ("step", "reward", "changed", "patch", "dense", "ratio", "last node", "resent", "A", "B", "C")


def run_demo(model: str | None, loss_text: str, steps: int) -> None:
    started = time.monotonic()
    loss = parse_named(parse_share, loss_text, "--loss")
    if loss > 0.5:
        raise p2psync.UsageError("--loss can be at most 50%")
    if model is not None:
        require_transformers()
    folder = None if model is None else locate(model)
    if folder is not None:
        open_checkpoint(folder)  # its errors are clearer than those of Transformers
    with ExitStack() as stack:
        homes = Path(stack.enter_context(TemporaryDirectory(prefix="p2psync-demo-")))
        workers = [stack.enter_context(closing(DemoWorker(name))) for name in "ABC"]
        with output.bar("Loading the model and compiling the kernels"):
            warm_up()
            torch.manual_seed(0)
            policy: Policy
            if folder is None:
                policy = ToyPolicy(torch.float32).pretrained()
            else:
                policy = TransformersPolicy(folder, torch.float32, with_weights=True)
        publisher = p2psync.Publisher(
            homes / "trainer", LOOPBACK, dtype="bfloat16", codec="small", files=folder, linger=0, chunk_loss=loss
        )
        demo = _Demo(policy, stack.enter_context(publisher), homes, loss)
        for worker in workers:  # again, to go before the trainer, which they would warn of
            stack.callback(worker.close)
        output.say(f"GRPO on {model or 'a toy model'}, with fp32 masters; patches by numba {numba.__version__} kernels")
        demo.run(workers, steps)
    output.say(f"Every node was identical to the trainer at every step. That took {time.monotonic() - started:.0f} s.")


class _Demo:
    """Trains, publishes each step, and prints a row that compares each worker's model with the trainer's."""

    def __init__(self, policy: Policy, publisher: p2psync.Publisher, homes: Path, loss: float) -> None:
        self._policy = policy
        self._publisher = publisher
        self._homes = homes
        self._loss = loss
        self._weights = sum(parameter.numel() for parameter in policy.model.parameters())
        self._joined: list[DemoWorker] = []
        self._results: list[Applied] = []
        self._names: dict[str, str] = {}  # by peer id
        self._rollouts = Counter[str]()

    def run(self, workers: list[DemoWorker], steps: int) -> None:
        *early, late = workers
        late_step = (steps + 1) // 2
        trainer = Trainer(self._policy, generate=self._generate)
        output.say("Nodes A, B and C each hold a live bf16 model, hashed against the trainer's, and make its rollouts.")
        output.say(f"C joins at step {late_step}, and is given only the address of A.")
        with output.bar("Starting the nodes") as progress:
            addresses_of_first, _ = self._join(early, self._publisher.invite, [])
            output.say(_COLUMNS.format(*_HEADINGS).rstrip())
            self._publish_and_compare(0, None)
            for step in range(1, steps + 1):
                progress.set(f"Training step {step}", step - 1, steps)
                reward = trainer.step()
                if step == late_step:
                    invite = Invite.decode(self._publisher.invite).with_addresses([]).encode()
                    self._join([late], invite, addresses_of_first)
                self._publish_and_compare(step, reward)
        shares = ", ".join(f"{node.name} {self._rollouts[node.name]}" for node in workers)
        output.say(f"Rollouts made, each with the newest version: {shares}")
        answers = ", ".join(
            f"{node.name} {result.answer!r}" for node, result in zip(workers, self._results, strict=True)
        )
        output.say(f"Asked {QUESTION[0]} + {QUESTION[1]}, the nodes answer: {answers}")
        if self._loss:
            counters = [self._publisher.status()["counters"], *(result.counters for result in self._results)]
            dropped, corrupted = (sum(node[name] for node in counters) for name in ("loss_dropped", "loss_corrupted"))
            output.say(
                f"The network dropped {dropped} chunks and corrupted {corrupted}: {self._resent()} retransmissions."
            )

    def _generate(self, prompts: list[list[int]], seed: int) -> list[Rollout]:
        rollouts = self._publisher.generate(
            prompts, seed=seed, batch_size=_BATCH_SIZE, timeout=PATIENCE_SECONDS, max_tokens=ANSWER_TOKENS
        )
        self._rollouts.update(self._names[rollout.node] for rollout in rollouts)
        return rollouts

    def _join(self, workers: list[DemoWorker], invite: str, peers: list[str]) -> list[list[str]]:
        """Has workers join, and returns their addresses once they hold what has been published so far."""
        is_toy = isinstance(self._policy, ToyPolicy)
        for worker in workers:
            worker.send(WorkerSetup(invite, str(self._homes / worker.name), peers, is_toy, self._loss))
        addresses = [worker.receive(list[str]) for worker in workers]
        self._joined += workers
        for worker, (address, *_) in zip(workers, addresses, strict=True):
            self._names[address.rpartition("/")[2]] = worker.name
        self._publisher.wait(nodes=len(self._joined), timeout=PATIENCE_SECONDS)
        return addresses

    def _publish_and_compare(self, step: int, reward: float | None) -> None:
        publisher = self._publisher
        resent_before = self._resent()
        started = time.monotonic()
        version = publisher.publish(self._policy.model, step=step)
        publisher.wait(version, nodes=len(self._joined), timeout=PATIENCE_SECONDS)
        seconds = time.monotonic() - started
        patch = publisher.status()["patch"]
        for worker in self._joined:
            worker.send(version)
        expected = model_digest(self._policy.model)
        self._results = [worker.receive(Applied) for worker in self._joined]
        verdicts = [
            "same" if (result.version, result.digest) == (version, expected) else "DIFF" for result in self._results
        ]
        row = (
            step,
            "-" if reward is None else f"{reward:.2f}",
            f"{patch['changed'] / self._weights:.2%}" if step else "all",
            output.size(patch["patch_bytes"]),
            output.size(patch["dense_bytes"]),
            f"{patch['dense_bytes'] / patch['patch_bytes']:.{0 if step else 1}f}x",
            f"{seconds:.2f} s",
            self._resent() - resent_before,
        )
        output.say(_COLUMNS.format(*row, *[*verdicts, "-"][:3]).rstrip())
        if "DIFF" in verdicts:
            raise p2psync.MismatchError(f"a node's model differs from the trainer's at step {step}")

    def _resent(self) -> int:
        return sum(result.counters["retransmissions"] for result in self._results)
