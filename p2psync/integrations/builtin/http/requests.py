"""Parsing the bodies of OpenAI's requests. A parameter that would have no effect is refused."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from p2psync.errors import UsageError
from p2psync.protocol.rollouts import MAX_SEED, Prompt, Token

MODEL = "p2psync"
MAX_CHOICES = 128

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Length = Annotated[int, Meta(ge=1, le=1 << 24)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
# Clients send these unasked, and these values ask for nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
}


class ParameterError(UsageError):
    """A bad request, which the reply blames on one parameter."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class _StrictBody(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A JSON object in which unknown fields are refused."""


class _StreamOptions(_StrictBody):
    """OpenAI's `stream_options`."""

    include_usage: bool = False


class CompletionOptions(_StrictBody, kw_only=True):
    """The parameters that both completion routes take."""

    model: Annotated[str, Meta(max_length=256)] = MODEL
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Length | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stop_token_ids: tuple[Token, ...] = ()
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    user: str = ""  # a label, which asks for nothing


class _CompletionBody(CompletionOptions, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | list[str | Token | list[Token]]
    logprobs: _TopLogprobs | None = None


class _TextPart(_StrictBody):
    """One piece of a message whose content is a list."""

    type: Literal["text"]
    text: str


class _ChatMessage(_StrictBody):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    name: str = ""


class _ChatBody(CompletionOptions, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[_ChatMessage], Meta(min_length=1)]
    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


@dataclass(frozen=True)
class CompletionRequest:
    """A checked request of either route."""

    is_chat: bool
    prompts: list[Prompt]
    options: CompletionOptions
    max_tokens: int | None  # None for the rest of the context
    top_logprobs: int | None  # how many of the likeliest tokens to give; None for no logprobs at all

    @property
    def stops(self) -> list[str]:
        return [self.options.stop] if isinstance(self.options.stop, str) else self.options.stop


def parse_request(body: bytes, is_chat: bool) -> CompletionRequest:
    try:
        given = _without_nulls(msgspec.json.decode(body, type=dict[str, Any]))
        for name, value in given.items():
            is_known = name in (_ChatBody if is_chat else _CompletionBody).__struct_fields__
            if not is_known and (name not in _NEUTRAL or value != _NEUTRAL[name]):
                raise ParameterError(name[:100], f"this server does not support the parameter {name[:100]!r}")
        given = {name: value for name, value in given.items() if name not in _NEUTRAL}
        if is_chat:
            return _chat(msgspec.convert(given, _ChatBody))
        return _completion(msgspec.convert(given, _CompletionBody))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"the body is not a valid request: {str(error)[:300]}") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return value


def _completion(body: _CompletionBody) -> CompletionRequest:
    is_one = isinstance(body.prompt, str) or all(isinstance(each, int) for each in body.prompt)
    given: list[Any] = [body.prompt] if is_one else list(body.prompt)
    if any(isinstance(each, int) for each in given):
        raise ParameterError("prompt", "prompt must be text, token ids, or a list of either")
    if len(given) * body.n > MAX_CHOICES:
        raise ParameterError("prompt", f"a request may have {MAX_CHOICES} choices in all")
    first_seed = _seed(body)
    prompts = []
    for number, each in enumerate(given):
        seed = first_seed + number * body.n
        prompts.append(Prompt(seed, text=each) if isinstance(each, str) else Prompt(seed, each))
    return CompletionRequest(False, prompts, body, body.max_tokens or 16, body.logprobs)


def _chat(body: _ChatBody) -> CompletionRequest:
    if body.top_logprobs and not body.logprobs:
        raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    if body.max_tokens and body.max_completion_tokens:
        raise ParameterError("max_tokens", "give max_tokens or max_completion_tokens, not both")
    prompt = Prompt(_seed(body), messages=list(map(_for_template, body.messages)))
    top_logprobs = body.top_logprobs if body.logprobs else None
    return CompletionRequest(True, [prompt], body, body.max_completion_tokens or body.max_tokens, top_logprobs)


def _for_template(message: _ChatMessage) -> dict[str, str]:
    content = message.content if isinstance(message.content, str) else "".join(part.text for part in message.content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def _seed(options: CompletionOptions) -> int:
    return secrets.randbits(62) if options.seed is None else options.seed % MAX_SEED
