"""Turning a prompt into token ids, whether it is text or a chat."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from p2psync.errors import UsageError
from p2psync.protocol.request_checks import parts_of
from p2psync.protocol.rollouts import Message, Prompt, PromptError, Sampling


@contextmanager
def blaming_prompt(index: int) -> Iterator[None]:
    """Turns a `UsageError` in the block into one that names this prompt of the request."""
    try:
        yield
    except UsageError as error:
        raise PromptError(index, error) from error


def tokens_of(prompt: Prompt, sampling: Sampling, tokenizer: Any) -> list[int]:
    if prompt.tokens is not None:
        return prompt.tokens
    if tokenizer is None:
        raise UsageError("the version has no tokenizer, so prompts must be token ids: publish one with files=")
    if prompt.messages is None:
        return list(tokenizer.encode(prompt.text or "", add_special_tokens=True))
    return list(tokenizer.encode(_rendered(prompt.messages, sampling, tokenizer), add_special_tokens=False))


def check_tokens(tokens: list[int], vocabulary: int | None) -> None:
    if not tokens:
        raise UsageError("a prompt is empty")
    if vocabulary is not None and max(tokens) >= vocabulary:  # on a GPU that would end the engine
        raise UsageError(f"a prompt has the token {max(tokens)}, and the model has only {vocabulary:,}")


def template_options(sampling: Sampling) -> dict[str, Any]:
    return {"add_generation_prompt": True, "tools": sampling.tools or None} | sampling.chat_template_kwargs


def _rendered(messages: list[Message], sampling: Sampling, tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", True):
        raise UsageError("the version's tokenizer has no chat template, so prompts must be text or token ids")

    def render(given: list[Message]) -> str:
        return str(tokenizer.apply_chat_template(given, tokenize=False, **template_options(sampling)))

    # Most templates take only text, and would print a list of parts as Python does. A few take only parts.
    messages = list(map(_with_parsed_arguments, messages))
    try:
        return render(list(map(with_joined_parts, messages)))
    except Exception as error:  # a template can raise anything
        with suppress(Exception):
            if any(parts_of(messages)):
                return render(messages)
        raise UsageError(f"the chat template refuses the messages: {error}") from error


def with_joined_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": "".join(part["text"] for part in content)} if isinstance(content, list) else message


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's clients give a call's arguments as JSON, and templates expect a mapping."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_parsed_call, calls))} if isinstance(calls, list) else message


def _parsed_call(call: Any) -> Any:
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
    except (TypeError, KeyError, ValueError, RecursionError):  # it is a mapping already, or is as a model wrote it
        return call
