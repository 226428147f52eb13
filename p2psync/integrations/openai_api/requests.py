"""Parsing the bodies of OpenAI's requests, with vLLM's additions. A parameter that would have no effect is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from p2psync.client.rollouts.prompts import read_prompts, read_sampling
from p2psync.errors import UsageError
from p2psync.integrations.openai_api.tool_calls import schema_of_a_call
from p2psync.protocol.rollouts import MAX_SEED, MAX_TOKENS, Message, Request, Sampling, Token

MODEL = "p2psync"

_COMPLETION_TOKENS = 16  # OpenAI's default
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
# Clients send these unasked, and these values ask for nothing.
_NEUTRAL: dict[str, object] = {
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "length_penalty": 1,
    "logit_bias": {},
    "priority": 0,
    "service_tier": "auto",
    "spaces_between_special_tokens": True,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
}
# No value of these changes a reply. Engines drop their caches with each version, which is what a salt is for in RL.
_LABELS = {"cache_salt", "metadata", "prompt_cache_key", "request_id", "safety_identifier", "user"}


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


class _NamedSchema(msgspec.Struct):
    """The `json_schema` of a `response_format`."""

    schema: dict[str, Any]


class _ResponseFormat(_StrictBody):
    """OpenAI's way to ask for structured output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Function(msgspec.Struct):
    """The function that a `tool_choice` names."""

    name: str


class _NamedTool(msgspec.Struct):
    """A `tool_choice` that forces one function."""

    function: _Function


class ReplyOptions(_StrictBody, kw_only=True):
    """The parameters of both routes that are no sampling options."""

    model: Annotated[str, Meta(max_length=4096)] = MODEL
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    response_format: _ResponseFormat | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class _CompletionBody(ReplyOptions, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | list[str | Token | list[Token]]
    logprobs: _TopLogprobs | None = None
    add_special_tokens: bool = True


class _ChatMessage(_StrictBody, omit_defaults=True):
    """One turn of a conversation. `check_request` says which parts its content may have."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    name: str = ""
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    annotations: Annotated[list[None], Meta(max_length=0)] = []  # as in a reply that a client sends back


class _ChatBody(ReplyOptions, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[_ChatMessage], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class TokenizeBody(_StrictBody, kw_only=True):
    """The body of /tokenize, which has a prompt or messages."""

    model: str = MODEL
    prompt: str | None = None
    messages: list[_ChatMessage] | None = None
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class CompletionRequest(NamedTuple):
    """A checked request of either route."""

    is_chat: bool
    request: Request
    options: ReplyOptions
    has_logprobs: bool
    may_call_tools: bool = False


def parse_request(body: bytes, is_chat: bool, most_choices: int) -> CompletionRequest:
    kind = _ChatBody if is_chat else _CompletionBody
    with _as_usage_errors():
        given = _decoded(body)
        own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
        sampling = {name: given.pop(name) for name in Sampling.__struct_fields__ if name in given}
        for name, value in given.items():
            if name not in _LABELS and (name not in _NEUTRAL or value != _NEUTRAL[name]):
                raise ParameterError(name[:100], f"this server does not support the parameter {name[:100]!r}")
        if is_chat:
            parsed = _chat(msgspec.convert(own, _ChatBody), sampling)
        else:
            parsed = _completion(msgspec.convert(own, _CompletionBody), sampling, most_choices)
    _check_choices(parsed.request.sample_count, most_choices)
    return parsed


def parse_tokenize(body: bytes) -> tuple[TokenizeBody, Request]:
    with _as_usage_errors():
        given = msgspec.convert(_decoded(body), TokenizeBody)
    if (given.prompt is None) == (given.messages is None):
        raise UsageError("give either prompt or messages")
    options = {name: getattr(given, name) for name in ("add_generation_prompt", "continue_final_message")}
    sampling = read_sampling({"tools": given.tools, "chat_template_kwargs": options | given.chat_template_kwargs})
    prompts = [] if given.messages is None else read_prompts([list(map(_for_template, given.messages))], 0, 1)
    return given, Request(prompts, sampling)


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"the body is not a valid request: {str(error)[:300]}") from None


def _decoded(body: bytes) -> dict[str, Any]:
    """A null stands for a parameter's default. Deeper down, as in a tool's schema, it is a value."""
    given: dict[str, Any] = _without_nulls(msgspec.json.decode(body, type=dict[str, Any]))
    for name in given.keys() & {"stream_options", "response_format", "structured_outputs"}:
        given[name] = _without_nulls(given[name])
    if isinstance(given.get("messages"), list):
        given["messages"] = list(map(_without_nulls, given["messages"]))
    return given


def _without_nulls(value: Any) -> Any:
    return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


def _completion(body: _CompletionBody, sampling: dict[str, Any], most_choices: int) -> CompletionRequest:
    is_one = isinstance(body.prompt, str) or all(isinstance(each, int) for each in body.prompt)
    prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
    if any(isinstance(each, int) for each in prompts):
        raise ParameterError("prompt", "prompt must be text, token ids, or a list of either")
    for name in ("tools", "chat_template_kwargs", "top_logprobs"):
        if sampling.get(name):
            raise ParameterError(name, f"{name} is only for chat completions")
    if not body.add_special_tokens and any(isinstance(each, str) for each in prompts):
        raise ParameterError("add_special_tokens", "add_special_tokens cannot be turned off for text: send token ids")
    _check_choices(len(prompts), most_choices)
    options = {"max_tokens": _COMPLETION_TOKENS} | sampling | {"top_logprobs": body.logprobs}
    request = _request(body, prompts, options, continues_prompt=True)
    return CompletionRequest(False, request, body, body.logprobs is not None)


def _chat(body: _ChatBody, sampling: dict[str, Any]) -> CompletionRequest:
    if body.add_special_tokens:
        raise ParameterError("add_special_tokens", "add_special_tokens cannot be turned on for messages")
    if body.top_logprobs and not body.logprobs:
        raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    length = sampling.get("max_tokens", body.max_completion_tokens)
    if body.max_completion_tokens not in (None, length):
        raise ParameterError("max_tokens", "give max_tokens or max_completion_tokens, not both")
    sampling |= {"max_tokens": MAX_TOKENS if length is None else length, "top_logprobs": body.top_logprobs}
    sampling["chat_template_kwargs"] = _template_options(body) | msgspec.convert(
        sampling.get("chat_template_kwargs", {}), dict
    )
    tools = msgspec.convert(sampling.get("tools", []), list[dict[str, Any]])
    if body.tool_choice not in ("auto", "none"):
        only = None if isinstance(body.tool_choice, str) else body.tool_choice.function.name
        _constrain(sampling, schema_of_a_call(tools, only))
    is_auto = bool(tools) and body.tool_choice == "auto"
    messages = list(map(_for_template, body.messages))
    request = _request(body, [messages], sampling, ends_at_context=length is None, parses_message=is_auto)
    return CompletionRequest(True, request, body, body.logprobs, bool(tools) and body.tool_choice != "none")


def _template_options(body: _ChatBody) -> dict[str, Any]:
    """Returns the options of the chat template that are parameters of their own, where they are not its defaults."""
    options: dict[str, Any] = {} if body.add_generation_prompt else {"add_generation_prompt": False}
    if body.continue_final_message:
        options["continue_final_message"] = True
    if body.reasoning_effort is not None:
        options |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    return options


def _request(body: ReplyOptions, prompts: list[Any], options: dict[str, Any], **flags: bool) -> Request:
    form = body.response_format
    if form is not None and form.type == "json_object":
        _constrain(options, {"type": "object"})
    elif form is not None and form.type == "json_schema":
        if form.json_schema is None:
            raise ParameterError("response_format", "response_format lacks its json_schema")
        _constrain(options, form.json_schema.schema)
    sampling = read_sampling(options)
    seed = None if body.seed is None else body.seed % (MAX_SEED - sampling.n)
    return Request(read_prompts(prompts, seed, sampling.n), sampling, may_share_batch=seed is None, **flags)


def _constrain(options: dict[str, Any], schema: dict[str, Any]) -> None:
    if "structured_outputs" in options:
        raise UsageError("give only one of structured_outputs, response_format and a tool_choice that forces a call")
    options["structured_outputs"] = {"json": schema}


def _check_choices(choices: int, most: int) -> None:
    if choices > most:
        raise ParameterError("n", f"a request may have {most} choices in all")


def _for_template(message: _ChatMessage) -> Message:
    fields: Message = msgspec.to_builtins(message)
    if thought := message.reasoning or message.reasoning_content:  # templates know it by either name
        fields |= {"reasoning": thought, "reasoning_content": thought}
    return fields | {"role": "system" if message.role == "developer" else message.role, "content": message.content}
