"""The models that the demo trains: any chat model from Transformers, or a toy that needs only torch."""

import importlib.util
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import torch
from msgspec.structs import replace
from torch import nn

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import CheckpointError, UsageError
from p2psync.integrations.builtin.drawing import Sample, extend
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Request, Rollout


class Policy(ABC):
    """A model on the CPU that can be asked for a sum, trained and sampled."""

    model: nn.Module
    learning_rate: float

    @abstractmethod
    def prompt(self, left: int, right: int) -> list[int]:
        """Tokens that ask for the sum of two numbers."""

    @abstractmethod
    def logits(self, tokens: torch.Tensor, last: int) -> torch.Tensor:
        """From int64 tokens of shape (rows, length), the logits at the end of each row: (rows, last, vocabulary)."""

    @abstractmethod
    def rollouts(self, request: Request, position: Position = NOTHING) -> list[Rollout]:
        """Samples completions. `position` is that of the model's weights."""


class TransformersPolicy(Policy):
    """A causal language model from a Hugging Face folder, with its tokenizer."""

    learning_rate = 3e-6

    def __init__(self, folder: Path, dtype: torch.dtype, with_weights: bool) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        models: Any = transformers.AutoModelForCausalLM
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
            if with_weights:
                self.model = models.from_pretrained(folder, dtype=dtype)
            else:
                self.model = models.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"Transformers cannot load {folder} as a causal language model: {cause}") from error
        self.model.eval()
        self._sampler = Sampler(self.model, self._tokenizer)

    def prompt(self, left: int, right: int) -> list[int]:
        text = f"{left} + {right} ="
        if self._tokenizer.chat_template:
            chat = [{"role": "user", "content": f"What is {left} + {right}?"}]
            text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + text
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def logits(self, tokens: torch.Tensor, last: int) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens, use_cache=False).logits
        return logits[:, -last:]

    def rollouts(self, request: Request, position: Position = NOTHING) -> list[Rollout]:
        return self._sampler.rollouts(request, position)


class _ToyModel(nn.Module):
    """A small causal transformer with tied embeddings."""

    def __init__(self, symbols: int, width: int = 256, layers: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(symbols, width)
        self.place = nn.Embedding(32, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True, bias=False)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, symbols, bias=False)
        self.head.weight = self.embed.weight
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.01 if weight is self.embed.weight else 0.04)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        hidden = self.embed(tokens) + self.place.weight[:length]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        logits: torch.Tensor = self.head(self.norm(hidden))
        return logits


class ToyPolicy(Policy):
    """Three million weights that read and write single characters."""

    _SYMBOLS = "0123456789+=."
    learning_rate = 1e-6

    def __init__(self, dtype: torch.dtype) -> None:
        self.model = _ToyModel(len(self._SYMBOLS)).to(dtype)

    def pretrained(self) -> Self:
        """A few supervised steps, after which it answers with numbers of about the right size."""
        optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        for _ in range(40):
            texts = [f"{a}+{b}={a + b}.."[:10] for a, b in torch.randint(10, 100, (16, 2)).tolist()]
            tokens = torch.tensor([[self._SYMBOLS.index(symbol) for symbol in text] for text in texts])
            torch.autograd.backward(nn.functional.cross_entropy(self.logits(tokens[:, :-1], 4).mT, tokens[:, -4:]))
            optimizer.step()
            optimizer.zero_grad()
        return self

    def prompt(self, left: int, right: int) -> list[int]:
        return [self._SYMBOLS.index(symbol) for symbol in f"{left}+{right}="]

    def logits(self, tokens: torch.Tensor, last: int) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens)
        return logits[:, -last:]

    @torch.no_grad()
    def rollouts(self, request: Request, position: Position = NOTHING) -> list[Rollout]:
        """The demo's prompts are all of one length, so they need no padding."""
        seeded = enumerate(request.samples())
        samples = [Sample(index, prompt.tokens or [], request, None, Asker(), seed) for index, (prompt, seed) in seeded]
        while active := [sample for sample in samples if sample.finish_reason is None]:
            logits = self.logits(torch.tensor([sample.prompt + sample.tokens for sample in active]), 1)
            extend(active, logits[:, 0].float(), {self._SYMBOLS.index(".")}, position)
        texts = ("".join(self._SYMBOLS[token] for token in sample.tokens).removesuffix(".") for sample in samples)
        return [replace(sample.rollout(), text=text) for sample, text in zip(samples, texts, strict=True)]


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the demo needs Transformers for a real model: run 'pip install transformers', or use --tiny")
