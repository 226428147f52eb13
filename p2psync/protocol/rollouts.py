"""What a trainer asks an engine to generate, and what comes back."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from p2psync.codec.packing import Count
from p2psync.errors import EngineError, Error, UsageError
from p2psync.protocol.records import NOTHING, Position

MAX_SAMPLES = 4096  # in one request
MAX_SEED = 2**63 - 1
MAX_TOKENS = 1 << 24

Token: TypeAlias = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Message: TypeAlias = dict[str, Any]
FinishReason: TypeAlias = Literal["stop", "length"]
Alternatives: TypeAlias = list[tuple[Token, float]]  # the likeliest tokens at one place, with their logprobs

_Stop: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
_Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]


class Constraint(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The form that a completion must have. Exactly one field is set."""

    json: dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in msgspec.structs.astuple(self)) != 1:
            raise ValueError("it takes exactly one of json, regex, choice and grammar")


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How to sample. A model's own generation config plays no part, except for its end-of-sequence tokens."""

    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 256
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 1.0  # 0 is greedy
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0  # 0 for all
    stop_token_ids: tuple[Token, ...] = ()
    # Only an engine with `Ability.EXCHANGES` takes the rest.
    stop: Annotated[tuple[_Stop, ...], Meta(max_length=16)] = ()
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    min_tokens: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    structured_outputs: Constraint | None = None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is more than max_tokens")

    @property
    def truncates(self) -> bool:
        """Whether some tokens are ruled out before one is drawn."""
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))


class Prompt(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One prompt, given as exactly one of `tokens`, `text` and `messages`.

    Text gets the tokenizer's special tokens, and messages get its chat template.
    """

    seed: Annotated[int, Meta(ge=0, le=MAX_SEED)]  # of its first sample; the next ones count up from it
    tokens: list[Token] | None = None
    text: str | None = None
    messages: list[Message] | None = None


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What one engine is asked for: `sampling.n` rollouts of each prompt."""

    prompts: list[Prompt]
    sampling: Sampling
    may_share_batch: bool = False  # its seeds are random, so nobody needs the same bits again
    ends_at_context: bool = False  # `max_tokens` is lowered to what the context has room for
    continues_prompt: bool = False  # the text is decoded after the prompt's, and so keeps a space at its start
    parses_message: bool = False  # the engine should look for tool calls, if it has a parser of its own

    @property
    def sample_count(self) -> int:
        return len(self.prompts) * self.sampling.n

    def samples(self) -> Iterator[tuple[Prompt, int]]:
        """The prompt and the seed of each rollout, in order."""
        return ((prompt, prompt.seed + number) for prompt in self.prompts for number in range(self.sampling.n))


class ToolCall(msgspec.Struct, frozen=True):
    """A function that a completion calls."""

    name: str
    arguments: str  # JSON


class ParsedMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A completion, taken apart."""

    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []


class Rollout(msgspec.Struct, frozen=True, omit_defaults=True):
    """One completion, with its token ids, its logprobs and the versions that made it."""

    prompt_ids: list[Token]
    completion_ids: list[Token]  # with the token that stopped it
    logprobs: list[float]  # of each, in the distribution that it was drawn from; the model's own if it was greedy
    text: str
    finish_reason: FinishReason
    position: Position  # of the weights that made its first token, which are the oldest that made any
    node: str = ""
    last_position: Position = NOTHING  # of those that made its last token. An engine may leave it out if it is the same
    prompt_logprobs: list[float] | None = None  # the model's own, of each token of the prompt but the first
    top_logprobs: list[Alternatives] | None = None
    message: ParsedMessage | None = None

    @property
    def version(self) -> int:
        return self.position.version

    @property
    def last_version(self) -> int:
        return max(self.position, self.last_position).version


class Delta(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a streamed rollout has gained. Its whole `Rollout` still follows at the end."""

    sample: Count  # its index among the request's rollouts
    completion_ids: list[Token]
    logprobs: list[float]
    text: str
    position: Position  # of the weights that made these tokens
    finish_reason: FinishReason | None = None
    top_logprobs: list[Alternatives] = []
    prompt_ids: list[Token] = []  # in its first delta only

    def then(self, later: "Delta") -> "Delta":
        """Returns the two as one. They must be of the same sample and position."""
        return msgspec.structs.replace(
            self,
            completion_ids=self.completion_ids + later.completion_ids,
            logprobs=self.logprobs + later.logprobs,
            text=self.text + later.text,
            finish_reason=later.finish_reason,
            top_logprobs=self.top_logprobs + later.top_logprobs,
        )


class PromptError(UsageError):
    """An engine refuses a request for one of its prompts, which has the index `prompt`."""

    def __init__(self, prompt: int, cause: object) -> None:
        super().__init__(str(cause))
        self.prompt = prompt


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request's rollouts, or why there are none."""

    rollouts: list[Rollout] = []
    error: str | None = None
    is_request_at_fault: bool = False  # so this node would refuse it again
    bad_prompt: Count | None = None  # its index, if one prompt is the cause

    @classmethod
    def of_error(cls, error: Exception) -> "Reply":
        return cls(
            error=str(error) if isinstance(error, Error) else repr(error),
            is_request_at_fault=isinstance(error, UsageError),
            bad_prompt=error.prompt if isinstance(error, PromptError) else None,
        )

    def opened(self) -> list[Rollout]:
        """Returns the rollouts, or raises the error."""
        if self.error is None:
            return self.rollouts
        if not self.is_request_at_fault:
            raise EngineError(self.error)
        raise UsageError(self.error) if self.bad_prompt is None else PromptError(self.bad_prompt, self.error)
