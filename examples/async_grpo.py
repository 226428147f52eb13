"""Asynchronous GRPO with no framework: workers generate the next batches while the trainer takes a step.

One worker is killed on the way, and another joins. It needs the extra `serve`.

python examples/async_grpo.py --max-lag 2
"""

import argparse
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, deque
from contextlib import ExitStack
from pathlib import Path

import torch
from local_swarm import DIGITS, LOOPBACK, start_worker, stop_workers, tiny_policy

import p2psync

GROUP = 8  # rollouts of each prompt
LENGTH = 8  # of a completion, in tokens
LARGEST_WEIGHT = 2.0  # of a token, so that one unlikely draw cannot take over a step


def rewards_of(rollouts: list[p2psync.Rollout]) -> torch.Tensor:
    """The share of each completion that repeats its prompt's digit, as [prompts, GROUP]."""
    shares = [rollout.completion_ids.count(rollout.prompt_ids[0]) / LENGTH for rollout in rollouts]
    return torch.tensor(shares).view(-1, GROUP)


def grpo_loss(model: torch.nn.Module, rollouts: list[p2psync.Rollout]) -> torch.Tensor:
    rewards = rewards_of(rollouts)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    tokens = torch.tensor([rollout.prompt_ids + rollout.completion_ids for rollout in rollouts])
    logits = model(tokens[:, :-1]).logits[:, -LENGTH:]
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -LENGTH:, None])[..., 0]
    # Older weights drew these tokens. The importance weight corrects for that.
    drawn_with = torch.tensor([rollout.logprobs for rollout in rollouts])
    weights = (logprobs.detach() - drawn_with).exp().clamp(max=LARGEST_WEIGHT)
    return -(weights * advantages.view(-1, 1) * logprobs).mean()


def train(options: argparse.Namespace, folder: Path, cleanup: ExitStack) -> None:
    model, tokenizer = tiny_policy()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    prompts = [tokenizer.encode(digit) for digit in DIGITS]
    publisher = cleanup.enter_context(p2psync.Publisher(folder / "trainer", LOOPBACK, dtype="bfloat16", linger=0))
    workers: list[subprocess.Popen] = [start_worker(folder, name) for name in ("first", "second")]
    cleanup.callback(stop_workers, workers)
    publisher.wait(publisher.publish(model), nodes=len(workers), timeout=600, serving=True)

    batches = deque()
    rewards = []
    rollouts_by_node = Counter()
    for step in range(1, options.steps + 1):
        # A batch is asked for at most `max_lag` steps before it is used, which is what bounds its staleness.
        while len(batches) <= options.max_lag:
            batches.append(publisher.submit(prompts, n=GROUP, max_tokens=LENGTH, ignore_eos=True))
        if step == options.steps // 3:
            workers[0].kill()
            workers.append(start_worker(folder, "third"))
            print("Killed a worker, and started another", flush=True)
        if step == 2 * options.steps // 3:  # this model trains faster than a process starts
            publisher.wait(nodes=2, timeout=600, serving=True)
        rollouts = batches.popleft().result()
        lag = publisher.version - min(rollout.version for rollout in rollouts)

        grpo_loss(model, rollouts).backward()
        optimizer.step()
        optimizer.zero_grad()
        publisher.publish(model, step)

        rewards.append(rewards_of(rollouts).mean().item())
        rollouts_by_node.update(rollout.node for rollout in rollouts)
        print(f"step {step}: reward {rewards[-1]:.3f}, lag {lag}", flush=True)
    print(f"Reward: {statistics.fmean(rewards[:3]):.3f} at first, {statistics.fmean(rewards[-3:]):.3f} at last")
    print(f"Rollouts by worker: {list(rollouts_by_node.values())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=90)
    parser.add_argument("--max-lag", type=int, default=2, help="how many steps old a batch may be when it is used")
    options = parser.parse_args()
    if options.steps < 1 or options.max_lag < 0:
        parser.error("--steps must be 1 or more, and --max-lag 0 or more")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are stopped too
    with ExitStack() as cleanup:
        train(options, Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)


if __name__ == "__main__":
    main()
