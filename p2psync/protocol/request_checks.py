"""Which abilities a request needs, and what no request may bring to an engine: a template, embeddings or a URL."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import astuple

from p2psync.errors import UsageError
from p2psync.protocol.offers import Ability
from p2psync.protocol.rollouts import Message, PromptError, Request, Sampling

_MOST_DEPTH = 100
_FIRST_OPTIONS = 6  # the fields of `Sampling` that release 0.1.0 knows
# These would go to `apply_chat_template` itself, and not to the template.
_NOT_FOR_THE_TEMPLATE = {"chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer_kwargs"}
_NOT_FOR_THE_TEMPLATE |= {"padding", "truncation", "max_length", "sanitize_control_tokens", "self", "tokenizer"}


def check_request(request: Request) -> None:
    """Raises `UsageError` for anything but text, token ids, inline images and the listed options."""
    sampling = request.sampling
    _containers_in([sampling.tools, sampling.chat_template_kwargs, *(each.messages for each in request.prompts)])
    for name in sampling.chat_template_kwargs:
        if name in _NOT_FOR_THE_TEMPLATE or name.startswith("return_"):
            raise UsageError(f"chat_template_kwargs may not have {name[:100]!r}, which is no variable of a template")
    if sampling.structured_outputs is not None and _refers_elsewhere(sampling.structured_outputs.json):
        raise UsageError("a JSON schema's $ref must start with '#', since an engine fetches nothing")
    for number, prompt in enumerate(request.prompts):
        if [prompt.tokens, prompt.text, prompt.messages].count(None) != 2:
            raise PromptError(number, "a prompt must be exactly one of text, token ids and chat messages")
        if not all(_is_text(part) or _is_inline_image(part) for part in parts_of(prompt.messages)):
            raise PromptError(number, "a message's content must be text, or parts that are text or a data: image_url")


def needs_of(request: Request) -> Ability:
    """Returns what an engine must be able to do, to take a request that has passed `check_request`."""
    sampling = request.sampling
    parts = [part for prompt in request.prompts for part in parts_of(prompt.messages)]
    has_later_options = astuple(sampling)[_FIRST_OPTIONS:] != _DEFAULTS[_FIRST_OPTIONS:]
    is_needed = {
        Ability.EXCHANGES: has_later_options or request.ends_at_context or parts,
        Ability.TRUNCATION: sampling.truncates,
        Ability.CONSTRAINTS: sampling.structured_outputs,
        Ability.IMAGES: not all(map(_is_text, parts)),
    }
    return Ability(sum(ability for ability, reason in is_needed.items() if reason))


_DEFAULTS = astuple(Sampling())


def in_first_form(request: Request) -> Request:
    """Leaves out the fields that release 0.1.0 lacks, and would refuse even with a value that asks for nothing."""
    return Request(request.prompts, Sampling(*astuple(request.sampling)[:_FIRST_OPTIONS]))


def parts_of(messages: list[Message] | None) -> Iterator[Any]:
    """Yields the parts of each message whose content is not plain text."""
    for message in messages or []:
        content = message.get("content")
        if not isinstance(content, str | None):
            yield from content if isinstance(content, list) else [None]


def has_images(messages: list[Message] | None) -> bool:
    return not all(map(_is_text, parts_of(messages)))


def _is_text(part: Any) -> bool:
    return _has_only(part, "text") and isinstance(part["text"], str)


def _is_inline_image(part: Any) -> bool:
    if not (_has_only(part, "image_url") and isinstance(part["image_url"], dict)):
        return False
    url = part["image_url"].get("url")
    return part["image_url"].keys() <= {"url", "detail"} and isinstance(url, str) and url.startswith("data:image/")


def _has_only(part: Any, kind: str) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", kind} and part["type"] == kind


def _refers_elsewhere(schema: Any) -> bool:
    mappings = (value for value in _containers_in(schema) if isinstance(value, dict))
    references = (each.get(key) for each in mappings for key in ("$ref", "$dynamicRef", "$recursiveRef"))
    return any(isinstance(each, str) and not each.startswith("#") for each in references)


def _containers_in(value: Any) -> list[dict[str, Any] | list[Any]]:
    """Returns all dicts and lists at any depth. Raises for a depth at which a decoder could run out of stack."""
    found: list[Any] = []
    level = [value]
    for _ in range(_MOST_DEPTH):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return found
        found += level
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    raise UsageError(f"messages, tools and schemas may be nested only {_MOST_DEPTH} deep")
