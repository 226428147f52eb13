"""TRL trains, and two swarm workers on this machine generate. It needs the extras `trl` and `serve`.

python examples/grpo_swarm.py --plot reward.png
python examples/grpo_swarm.py --kill-at 20
torchrun --standalone --nproc-per-node 2 examples/grpo_swarm.py
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from local_swarm import DIGITS, LOOPBACK, Policy, start_worker, stop_workers, tiny_policy
from matplotlib.figure import Figure
from trl import GRPOConfig, GRPOTrainer

import p2psync
from p2psync.integrations.trl import PublishCallback, rollout_func

LENGTH = 8  # of a completion, in tokens
ROLLOUTS = 80  # in a step, over all ranks
WORKERS = 2


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder; by default a tiny random model")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--learning-rate", type=float, help="by default 1e-3 for the tiny model, and else 3e-6")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill a worker as this step begins")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the reward here")
    options = parser.parse_args()
    if options.steps < 1 or not (options.kill_at is None or 1 <= options.kill_at <= options.steps):
        parser.error("--steps must be 1 or more, and --kill-at one of those steps")
    return options


def pretrained_policy(name: str) -> Policy:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


class Reward:
    """Scores a completion by its share of the digit that was asked for, and counts each worker's rollouts."""

    __name__ = "repeats"  # TRL names the reward's metrics after this

    def __init__(self) -> None:
        self.rollouts_by_node: Counter[str] = Counter()

    def __call__(self, completions: list[str], digit: list[str], p2psync_node: list[str], **_) -> list[float]:
        self.rollouts_by_node.update(p2psync_node)
        return [min(text.count(wanted) / LENGTH, 1) for text, wanted in zip(completions, digit, strict=True)]


class Workers(transformers.TrainerCallback):
    """Waits for the `p2psync serve` processes, kills one if asked to, and prints each step's reward.

    Only rank 0 starts processes. Every rank has this callback, because all must make the same calls to the publisher.
    """

    def __init__(self, publisher: p2psync.Publisher, kill_at: int | None) -> None:
        self.publisher = publisher
        self.kill_at = kill_at
        self.processes: list[subprocess.Popen] = []

    def on_train_begin(self, args, state, control, **_) -> None:
        self.publisher.wait(nodes=WORKERS, timeout=600, serving=True)

    def on_step_begin(self, args, state, control, **_) -> None:
        if self.processes and state.global_step + 1 == self.kill_at:
            self.processes[0].kill()
            print(f"Killed a worker in step {self.kill_at}", flush=True)

    def on_log(self, args, state, control, logs, **_) -> None:
        if state.is_world_process_zero and "reward" in logs:
            patch = f"version {logs['p2psync/version']} took {logs['p2psync/patch_bytes']:,} bytes"
            print(f"step {state.global_step}: reward {logs['reward']:.3f}, {patch}", flush=True)


def plot(rewards: list[float], kill_at: int | None, path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(rewards) + 1), rewards)
    if kill_at is not None:
        axes.axvline(kill_at, color="grey", linestyle="--", label="one of the two workers is killed")
        axes.legend(loc="lower right", frameon=False)
    axes.set(xlabel="Step", ylabel="Mean reward", ylim=(0, 1.03), title="GRPO on rollouts from the swarm")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def train(options: argparse.Namespace, folder: Path, cleanup: ExitStack) -> None:
    config = GRPOConfig(
        output_dir=str(folder / "output"),
        max_steps=options.steps,
        learning_rate=options.learning_rate or (3e-6 if options.model else 1e-3),
        lr_scheduler_type="constant",
        per_device_train_batch_size=ROLLOUTS // (dist.get_world_size() if dist.is_initialized() else 1),
        num_generations=8,
        max_completion_length=LENGTH,
        use_cpu=dist.is_initialized() or not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    is_first = config.process_index == 0
    publisher = cleanup.enter_context(p2psync.Publisher(folder / "trainer", listen=LOOPBACK, linger=0))
    workers = Workers(publisher, options.kill_at)
    reward = Reward()
    cleanup.callback(stop_workers, workers.processes)
    if is_first:
        workers.processes += [start_worker(folder, f"worker-{number}") for number in range(WORKERS)]

    model, tokenizer = pretrained_policy(options.model) if options.model else tiny_policy()
    tasks = [{"prompt": f"Write this digit again and again: {digit}", "digit": digit} for digit in DIGITS]
    trainer = GRPOTrainer(
        model,
        reward,
        config,
        Dataset.from_list(tasks),
        processing_class=tokenizer,
        callbacks=[PublishCallback(publisher), workers],  # publishes the weights after each step
        rollout_func=rollout_func(publisher),  # has the workers generate
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

    serving = publisher.wait(nodes=WORKERS - (options.kill_at is not None), timeout=600, serving=True)
    if is_first:
        rewards = [logs["reward"] for logs in trainer.state.log_history if "reward" in logs]
        print(f"Reward: {statistics.fmean(rewards[:3]):.3f} at first, {statistics.fmean(rewards[-3:]):.3f} at last")
        print(f"Rollouts by worker, for rank 0: {sorted(reward.rollouts_by_node.values())}")
        print(f"Workers that serve version {publisher.version}: {serving}")
        if options.plot:
            plot(rewards, options.kill_at, options.plot)


def main() -> None:
    options = read_options()
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are stopped too
    with ExitStack() as cleanup:
        if dist.is_torchelastic_launched():
            dist.init_process_group("gloo")
            cleanup.callback(dist.destroy_process_group)
        train(options, Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)


if __name__ == "__main__":
    main()
