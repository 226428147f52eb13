"""The gateway in front of a real `p2psync serve`, whose tiny model has learnt one episode with a tool by heart."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import requests
import torch

from p2psync.integrations.gateway import Gateway
from p2psync.integrations.openai_api.tool_calls import parse_message
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import ParsedMessage, Rollout, ToolCall
from tests.support.models import CONTEXT, tiny_model, tiny_tokenizer
from tests.support.processes import LOOPBACK, PATIENCE

pytestmark = pytest.mark.integrations

ROOT = Path(__file__).parents[3]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for message in messages %}"
    "<s>{{ message.role }}: {{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson(sort_keys=true) }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "multiply"}}]
EPISODE = [
    {"role": "user", "content": "What is 19 times 23?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": {"a": 19, "b": 23}}}]},
    {"role": "tool", "content": "437"},
    {"role": "assistant", "content": "It is 437."},
]


def taught(tokenizer):
    model = tiny_model(hidden_size=64)
    tokens = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(EPISODE, tools=TOOLS, tokenize=False))])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(250):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def served(module_nodes):
    nodes = module_nodes
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(nodes.folder / "tokenizer")
    publisher = nodes.publisher(files=nodes.folder / "tokenizer")
    flags = "--home", "worker", "--rollouts", "--http", "none", "--listen", LOOPBACK
    nodes.start("serve", "trainer/invite", *flags, env=os.environ | {"OMP_NUM_THREADS": "1"})
    publisher.wait(publisher.publish(taught(tokenizer)), nodes=1, timeout=PATIENCE, serving=True)
    with (
        Gateway(nodes.folder / "trainer", "127.0.0.1:0") as gateway,
        openai.OpenAI(base_url=gateway.url, api_key="none", max_retries=0) as client,
    ):
        yield SimpleNamespace(nodes=nodes, publisher=publisher, gateway=gateway, client=client, tokenizer=tokenizer)


def test_the_example_of_a_tool_episode(served):
    out, _ = served.nodes.run("--url", served.gateway.url, program=[ROOT / "examples/tool_episode.py"])
    assert re.fullmatch(r'Version 1 wrote \d+ tokens: \nmultiply\({"a": 19, "b": 23}\) = 437\n.*: It is 437\.\n', out)


def test_the_snippet_of_the_page(served, capsys):
    snippet = re.findall(r"```python\n(.*?)```", (ROOT / "docs/integrations/gateway.md").read_text(), re.DOTALL)[0]
    exec(snippet.replace("http://127.0.0.1:8000/v1", served.gateway.url), {})
    assert capsys.readouterr().out.startswith("1 ")


def test_a_tool_call_in_a_stream(served):
    options = {"model": "m", "messages": EPISODE[:1], "tools": TOOLS, "temperature": 0}
    with served.client.chat.completions.stream(**options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "multiply")
    assert (
        "<tool_call>" in served.client.chat.completions.create(**options, tool_choice="none").choices[0].message.content
    )


def test_a_tokenizers_own_template_finds_calls_and_the_thought():
    from trl.chat_template_utils import qwen3_template

    tokenizer = tiny_tokenizer()
    tokenizer.response_template = qwen3_template
    text = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "multiply", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    rollout = Rollout(tokenizer.encode("<|im_start|>assistant\n"), tokenizer.encode(text), [], "", "stop", NOTHING)
    assert parse_message(rollout, TOOLS, tokenizer) == ParsedMessage(None, "Hm.", [ToolCall("multiply", '{"a": 1}')])


def test_defaults_and_logprobs_are_those_of_generate_whole_or_streamed(served):
    options = {"model": "m", "prompt": [5, 6], "max_tokens": 40, "seed": 3, "logprobs": 2}
    (rollout,) = served.publisher.generate([[5, 6]], max_tokens=40, seed=3)
    (whole,) = served.client.completions.create(**options).choices
    assert (whole.token_ids, whole.logprobs.token_logprobs) == (rollout.completion_ids, rollout.logprobs)
    pieces = [chunk.choices[0] for chunk in served.client.completions.create(**options, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text == rollout.text
    for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [each for piece in pieces for each in getattr(piece.logprobs, name)] == getattr(whole.logprobs, name)


def test_the_clients_helper_assembles_many_choices(served):
    options = {"model": "m", "messages": EPISODE[:1], "n": 3, "max_tokens": 200, "seed": 1, "logprobs": True}
    with served.client.chat.completions.stream(**options, stop=list("aeiout")) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    whole = served.client.chat.completions.create(**options, stop=list("aeiout")).choices
    summaries = [
        [(it.message.role, it.message.content, it.logprobs.content) for it in each] for each in (streamed, whole)
    ]
    assert summaries[0] == summaries[1]


def test_the_model_and_its_tokens(served):
    assert [model.max_model_len for model in served.client.models.list()] == [CONTEXT]
    url = served.gateway.root_url + "/tokenize"
    assert requests.post(url, json={"prompt": "é"}).json()["tokens"] == served.tokenizer.encode("é")
    chat = {"messages": EPISODE[:1], "tools": TOOLS}
    reply = served.client.chat.completions.create(
        model="m", max_tokens=1, extra_body={"return_token_ids": True}, **chat
    )
    assert requests.post(url, json=chat).json()["tokens"] == reply.prompt_token_ids
    with pytest.raises(openai.BadRequestError, match=r"refused prompt 1: .*context of 512"):
        served.client.completions.create(model="m", prompt=[[5], [5] * CONTEXT])
