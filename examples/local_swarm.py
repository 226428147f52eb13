"""What the examples share: a tiny model, and workers on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

LOOPBACK = "127.0.0.1:0"
DIGITS = "0123456789"

Policy = tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]


def tiny_policy() -> Policy:
    """A random Llama that reads and writes digits, and nothing else."""
    words = {word: number for number, word in enumerate(["<pad>", "<end>", *DIGITS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    core.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\D"), " ")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(initializer_range=0.1, **sizes, **tokens)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config), tokenizer


def start_worker(folder: Path, name: str) -> subprocess.Popen:
    """Starts `p2psync serve` in the swarm of the trainer whose home is `folder/trainer`."""
    command = ["serve", folder / "trainer" / "invite", "--home", folder / name]
    command += ["--rollouts", "--http", "none", "--listen", LOOPBACK]
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)
    return subprocess.Popen([sys.executable, "-m", "p2psync", *command], stdout=subprocess.DEVNULL, env=environment)


def stop_workers(workers: list[subprocess.Popen]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.wait()
