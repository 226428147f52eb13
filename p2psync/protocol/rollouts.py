"""What a trainer asks an engine to generate, and what comes back: the payloads of a call and of its answer."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from p2psync.protocol.records import Position

MAX_SAMPLES = 4096  # in one request
MAX_SEED = 2**63 - 1

Token: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Message: TypeAlias = dict[str, Any]


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How to sample. A model's own generation config plays no part, except for its end-of-sequence tokens."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_SAMPLES)] = 1
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] = 256
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1000)] = 1.0  # 0 is greedy
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)] = 0  # 0 for all
    stop_token_ids: tuple[Token, ...] = ()


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    """One prompt, given as exactly one of `tokens`, `text` and `messages`.

    Text gets the tokenizer's special tokens, and messages get its chat template.
    """

    seed: Annotated[int, msgspec.Meta(ge=0, le=MAX_SEED)]  # of its first sample; the next ones count up from it
    tokens: list[Token] | None = None
    text: str | None = None
    messages: list[Message] | None = None


class Request(msgspec.Struct, frozen=True):
    """The payload of a call: `sampling.n` rollouts are wanted for each prompt."""

    prompts: list[Prompt]
    sampling: Sampling

    def samples(self) -> Iterator[tuple[Prompt, int]]:
        """The prompt and the seed of each rollout, in order."""
        return ((prompt, prompt.seed + number) for prompt in self.prompts for number in range(self.sampling.n))


class Rollout(msgspec.Struct, frozen=True):
    """One completion, with its token ids, its logprobs and the version that made it."""

    prompt_ids: list[Token]
    completion_ids: list[Token]  # with the token that stopped it
    logprobs: list[float]  # of each, after temperature, top_k and top_p; the model's own if it was greedy
    text: str
    finish_reason: Literal["stop", "length"]
    position: Position  # of the oldest weights that made any of its tokens
    node: str = ""

    @property
    def version(self) -> int:
        return self.position.version


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """The payload of an answer: the rollouts, or why there are none."""

    rollouts: list[Rollout] = []
    error: str | None = None
    is_request_at_fault: bool = False  # so this node would refuse it again
