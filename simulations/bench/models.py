"""Quantised publishing on a step of SmolLM2-135M, and a mixture of experts: `make bench-models`."""

import argparse
import copy
import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
import transformers

from p2psync.cli.commands.evaluation import DEMO_MODEL
from p2psync.cli.ui.output import size
from p2psync.client.checkpoints import locate
from p2psync.tensors.quantising.formats import QuantizeName
from simulations.bench import mixtures
from simulations.bench.local_swarm import local_swarm, settle
from simulations.bench.measuring import describe_machine, milliseconds, print_table, timed
from simulations.bench.steps import Step, add_checkpoint_arguments, clone, copy_into, load_step, step_paths

_STEPS = 11
_QUESTIONS = [
    "What is 347 + 589? Think step by step.",
    "Write a Python function that reverses a list.",
    "Why is the sky blue?",
    "Tell a short story about a lighthouse.",
]
_SAMPLES = 8
_TOKENS = 64


def patch_row(paths: list[Path], base: Path, quantize: QuantizeName) -> list[str]:
    flags = ["--quantize", quantize, "--files", str(base), "--json"]
    command = [sys.executable, "-m", "p2psync", "profile", *map(str, paths), *flags]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    found = report["quantize"]
    return [
        f"`{quantize}`",
        size(report["steps"][0]["dense_bytes"]),
        size(found["layer_patch_bytes"]),
        f"{found['plain_layer_patch_bytes'] / found['layer_patch_bytes']:.1f}",
        size(found["patch_bytes"]),
        f"{found['plain_patch_bytes'] / found['patch_bytes']:.1f}",
        f"{found['error']:.1%}",
    ]


def live_row(step: Step, base: Path, quantize: QuantizeName | None) -> list[str]:
    """Goes back and forth between the two states, and then samples from the worker's model."""
    trained = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    served = copy.deepcopy(trained)
    spare = clone(step.old)
    times = []
    with local_swarm(threads=1) as (publisher, subscriber):
        publisher.quantize = quantize
        for number in range(_STEPS + 2):
            trained.load_state_dict(step.old if number % 2 else step.new, strict=False)
            plain_copy = timed(partial(copy_into, spare, step.new))
            times.append((plain_copy, timed(partial(publisher.publish, trained))))
            settle(publisher)
        subscriber.apply(served)
    plain_copy, publish = map(statistics.median, zip(*times[2:], strict=True))
    gaps = logprob_gaps(trained, served, transformers.AutoTokenizer.from_pretrained(base))
    figures = gaps.abs().mean(), gaps.abs().quantile(0.99), gaps.mean()
    name = f"`{quantize}`" if quantize else "None"
    return [name, milliseconds(publish), f"{publish / plain_copy:.1f}", *(f"{each:.3f}" for each in figures)]


@torch.no_grad()
def logprob_gaps(trained: Any, served: Any, tokenizer: Any) -> torch.Tensor:
    """For each token that the worker samples, returns its logprob there less that in the trainer's forward pass."""
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": _SAMPLES}
    outputs = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": _TOKENS}
    gaps = []
    for question in _QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        sampled = served.generate(**prompt, **sampling, **outputs)
        length = len(sampled.logits)
        tokens = sampled.sequences[:, -length:]
        both = torch.stack(sampled.logits, 1), trained(sampled.sequences).logits[:, -length - 1 : -1]
        theirs, own = (logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0] for logits in both)
        is_end = tokens == tokenizer.eos_token_id
        gaps.append((theirs - own)[is_end.cumsum(1) - is_end.long() == 0])
    return torch.cat(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_arguments(parser)
    paths = step_paths(parser.parse_args().checkpoints)
    step = load_step(paths)
    base = locate(DEMO_MODEL)
    torch.set_num_threads(1)
    print(describe_machine())
    formats = get_args(QuantizeName)
    headings = ["Format", "Model", "Patch of the layers", "Times smaller", "Whole patch", "Times smaller", "Error"]
    print_table(f"Patches of {step.label}, against bf16", headings, (patch_row(paths, base, each) for each in formats))
    headings = ["`quantize`", "`publish`", "In plain copies", "Mean gap", "99th percentile", "KL divergence"]
    print_table("A live model, and its logprobs", headings, (live_row(step, base, each) for each in (None, *formats)))
    mixtures.print_report()


if __name__ == "__main__":
    main()
