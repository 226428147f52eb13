"""Finding tool calls in what models write."""

import json

import pytest

from p2psync.integrations.openai_api.tool_calls import parse_message
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import Rollout

TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}}]
CALL = '{"name": "f", "arguments": {"a": 1, "b": "2"}}'
XML = "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"


def parsed(text):
    return parse_message(Rollout([1], [2], [-1.0], text, "stop", NOTHING), TOOLS, None)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me see.", 2),
        (f"<tool_call>\n{XML}\n</tool_call>", None, 1),
        (CALL.replace("arguments", "parameters"), None, 1),
        (f"[{CALL}, {CALL}]", None, 2),
        (f"<think><tool_call>no</think><tool_call>{CALL}</tool_call>", "<think><tool_call>no</think>", 1),
    ],
    ids=["hermes", "xml", "llama", "mistral", "after a thought"],
)
def test_the_common_formats(text, content, calls):
    message = parsed(text)
    assert message.content == content
    assert [(call.name, json.loads(call.arguments)) for call in message.tool_calls] == [
        ("f", {"a": 1, "b": "2"})
    ] * calls


@pytest.mark.parametrize(
    "text",
    [
        "",
        "42",
        "[]",
        '{"name": "Ada"}',
        '<tool_call>{"name": "f", "argum',
        "[" * 10_000,
        r'<tool_call>{"name": "\ud800"}',
    ],
    ids=range(7),
)
def test_anything_else_stays_text(text):
    assert (parsed(text).content, parsed(text).tool_calls) == (text, [])
