"""Finding the tool calls in a completion, and the constraint that forces one."""

import json
import logging
import re
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from p2psync.errors import UsageError
from p2psync.protocol.rollouts import ParsedMessage, Rollout, ToolCall

Tools = list[dict[str, Any]]

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_END_OF_THOUGHT = "</think>"


class _OfferedFunction(msgspec.Struct):
    """What is needed of a tool's description."""

    name: str
    parameters: dict[str, Any] | None = None


def functions_of(tools: Tools) -> dict[str, dict[str, Any]]:
    """Returns the schema of each function's arguments, by its name."""
    try:
        functions = msgspec.convert([tool.get("function", tool) for tool in tools], list[_OfferedFunction])
    except msgspec.ValidationError as error:
        raise UsageError(f"each of tools must describe a function: {error}") from None
    return {function.name: function.parameters or {"type": "object"} for function in functions}


def schema_of_a_call(tools: Tools, only: str | None) -> dict[str, Any]:
    """Returns the JSON schema of one call, of that function or of any."""
    functions = {name: schema for name, schema in functions_of(tools).items() if only in (None, name)}
    if not functions:
        raise UsageError("tool_choice asks for a function that is not among the tools")
    calls = []
    definitions: dict[str, Any] = {}  # references to these are from the root
    for name, schema in functions.items():
        own = msgspec.convert(schema.get("$defs", {}), dict[str, Any])
        if any(definitions.setdefault(key, value) != value for key, value in own.items()):
            raise UsageError("two tools have different $defs of one name, so no call can be forced: rename one")
        properties = {"name": {"enum": [name]}, "arguments": schema}
        calls.append({"type": "object", "properties": properties, "required": [*properties]})
    return {"anyOf": calls} | ({"$defs": definitions} if definitions else {})


def parse_message(rollout: Rollout, tools: Tools, tokenizer: Any) -> ParsedMessage:
    """Asks the engine's parser, then the tokenizer's, and then looks for the common formats. Else it is all text."""
    if rollout.message is not None:
        return rollout.message
    if "tools" not in str(getattr(tokenizer, "chat_template", "tools")):
        _warn_of_unused_tools()
    with suppress(Exception):  # a tokenizer's parser raises anything at text that is out of form
        if getattr(tokenizer, "response_template", None) and (parsed := _by_template(rollout, tools, tokenizer)):
            return parsed
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return _in_a_common_format(rollout.text, functions_of(tools))
    return ParsedMessage(rollout.text)


@cache
def _warn_of_unused_tools() -> None:
    logging.getLogger("p2psync").warning("The version's chat template takes no tools, so the model is not told of them")


def _by_template(rollout: Rollout, tools: Tools, tokenizer: Any) -> ParsedMessage | None:
    parsed = tokenizer.parse_response(rollout.completion_ids, prefix=rollout.prompt_ids, tools=tools)
    calls = [_call_in(call.get("function", call)) for call in parsed.get("tool_calls") or []]
    thought = parsed.get("reasoning_content") or parsed.get("thinking")
    return ParsedMessage(parsed.get("content") or None, thought or None, calls) if calls else None


def _in_a_common_format(text: str, functions: dict[str, dict[str, Any]]) -> ParsedMessage:
    """These are JSON or XML between tags, as Hermes and Qwen write it, and bare JSON, as Llama and Mistral do."""
    *thought, answer = text.rpartition(_END_OF_THOUGHT)
    content, *blocks = answer.split(_OPENING)
    if blocks:
        calls = [_tagged_call(block.partition(_CLOSING)[0], functions) for block in blocks]
        return ParsedMessage(("".join(thought) + content).strip() or None, None, calls)
    found = json.loads(answer)
    calls = list(map(_call_in, found if isinstance(found, list) else [found]))
    if not calls or any(call.name not in functions for call in calls):
        return ParsedMessage(text)
    return ParsedMessage("".join(thought) or None, None, calls)


def _tagged_call(block: str, functions: dict[str, dict[str, Any]]) -> ToolCall:
    function = _FUNCTION.match(block)
    if function is None:
        return _call_in(json.loads(block))
    schemas = functions.get(function[1], {}).get("properties", {})
    parameters = filter(None, map(_PARAMETER.match, block.split("<parameter=")[1:]))
    arguments = {each[1]: _typed(each[2], schemas.get(each[1], {})) for each in parameters}
    return _call_in({"name": function[1], "arguments": arguments})


def _typed(text: str, schema: dict[str, Any]) -> Any:
    with suppress(ValueError):
        return text if schema.get("type") == "string" else json.loads(text)
    return text


def _call_in(found: Any) -> ToolCall:
    arguments = found["arguments"] if "arguments" in found else found.get("parameters", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    name = msgspec.convert(found["name"], str)
    (name + text).encode()  # JSON can spell half a character, which no reply could carry
    return ToolCall(name, text)
