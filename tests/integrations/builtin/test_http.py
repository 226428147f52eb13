"""A real `p2psync serve`, asked by the `openai` client."""

import json
import os
import re
import shlex
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch

from tests.support.models import CONTEXT, nudge, save_tiny, tiny_model, tiny_tokenizer
from tests.support.processes import LOOPBACK, PATIENCE, read_until

pytestmark = pytest.mark.integrations

PAGE = (Path(__file__).parents[3] / "docs" / "integrations" / "server.md").read_text()
KEY = "a key"
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(module_nodes):
    nodes = module_nodes
    model = tiny_model()
    publisher = nodes.publisher(files=save_tiny(nodes.folder / "model", model))
    publisher.publish(model)
    (nodes.folder / "invite").write_text(publisher.invite)
    _, *words = shlex.split(re.search(r"^p2psync serve .*", PAGE, re.MULTILINE)[0])
    environment = os.environ | {"P2PSYNC_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    process = nodes.start(*words, "--http", "127.0.0.1:0", "--listen", LOOPBACK, env=environment)
    url = read_until(process, "Answering at").split()[2]
    publisher.wait(nodes=1, timeout=PATIENCE, serving=True)
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
        yield SimpleNamespace(publisher=publisher, model=model, url=url, client=client)
    process.terminate()
    assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0


def complete(server, **options):
    return server.client.completions.create(**{"model": "any", "prompt": "Hello", "seed": 1} | options)


def fetch(server, path, body=None, key=KEY):
    request = urllib.request.Request(server.url.removesuffix("/v1") + path, body, {"Authorization": f"Bearer {key}"})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


@torch.no_grad()
def logprobs_of(model, prompt, tokens):
    rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=1e-4)


def test_the_snippet_of_the_page(server, monkeypatch, capsys):
    monkeypatch.setenv("P2PSYNC_API_KEY", KEY)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1].replace("http://127.0.0.1:8000/v1", server.url), {})
    assert capsys.readouterr().out.startswith(f"{server.publisher.version} ")


def test_completions_of_several_prompts(server):
    prompts = [[5, 6, 7], [8]]
    version = server.publisher.version
    raw = server.client.completions.with_raw_response.create(model="m", prompt=prompts, n=2, seed=1, logprobs=3)
    reply = raw.parse()
    assert (reply.weight_version, raw.headers["x-weight-version"]) == (version, str(version))
    assert reply.system_fingerprint == f"p2psync-version-{version}"
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    for choice in reply.choices:
        assert choice.logprobs.token_logprobs == logprobs_of(server.model, prompts[choice.index // 2], choice.token_ids)
        assert choice.text == tiny_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    written = sum(len(choice.token_ids) for choice in reply.choices)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (4, 4 + written)
    rollouts = server.publisher.generate(prompts, seed=1, n=2, max_tokens=16, batch_size=2)
    assert [each.logprobs for each in rollouts] == [choice.logprobs.token_logprobs for choice in reply.choices]


def test_a_streamed_chat_is_the_whole_one_in_pieces(server):
    options = {"model": "m", "messages": CHAT, "n": 2, "seed": 2, "max_completion_tokens": 30}
    options |= {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0, "stop": None}
    whole = server.client.chat.completions.create(**options)
    *chunks, last = server.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage
    assert {chunk.weight_version for chunk in chunks} == {whole.weight_version}
    prompt = tiny_tokenizer().encode("<s>user: Hello</s><s>assistant: ")
    for choice in whole.choices:
        opening, *pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert (opening.delta.role, pieces[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert [piece.logprobs.content[0] for piece in pieces] == choice.logprobs.content
        assert [each.logprob for each in choice.logprobs.content] == logprobs_of(server.model, prompt, choice.token_ids)
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}


def test_a_stop_string_ends_the_text_before_it(server):
    text = complete(server, max_tokens=60).choices[0].text
    stop = re.search("[ -~]{2}", text[3:])[0]
    choice = complete(server, max_tokens=60, stop=["never", stop]).choices[0]
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert (
        "".join(each.choices[0].text for each in complete(server, max_tokens=60, stop=stop, stream=True)) == choice.text
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"extra_body": {"min_p": 2}}, "min_p"),
        ({"extra_body": {"structured_outputs": {"regex": "a"}}}, "no structured output"),
        ({"n": 129}, "128 choices"),
        ({"prompt": ["a", "b"], "n": 65}, "128 choices"),
        ({"prompt": [1, "a"]}, "prompt must be"),
        ({"prompt": []}, "empty"),
        ({"prompt": [9999]}, "the token 9999"),
        ({"max_tokens": CONTEXT, "stream": True}, "context of 512"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_parameters_are_refused(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        complete(server, **options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400),
        ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400),
        ("/v1/completions", b" " * ((4 << 20) + 1), 413),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=range(8),
)
def test_bad_bodies_and_paths_are_refused(server, path, body, status):
    found, content = fetch(server, path, body)
    assert found == status and content["error"]["message"]


def test_what_rl_clients_send_is_taken(server):
    neutral = {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0.0, "cache_salt": "v1", "skip_special_tokens": True}
    asked = {"return_token_ids": True, "return_tokens_as_token_ids": True, "prompt_logprobs": 0}
    (choice,) = complete(server, prompt=[5, 6, 7], logprobs=0, extra_body=neutral | asked).choices
    assert choice.token_ids == complete(server, prompt=[5, 6, 7]).choices[0].token_ids
    assert choice.prompt_token_ids == [5, 6, 7]
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    first, second, third = choice.prompt_logprobs
    assert first is None and [second["6"]["logprob"], third["7"]["logprob"]] == logprobs_of(server.model, [5], [6, 7])


def test_a_seed_gives_the_same_bits_among_other_requests(server):
    def logprobs(**options):
        return complete(server, max_tokens=30, logprobs=0, **options).choices[0].logprobs.token_logprobs

    alone = logprobs()
    with ThreadPoolExecutor(16) as pool:
        others = [pool.submit(logprobs, prompt="a" * length, seed=None) for length in range(1, 13)]
        seeded = [pool.submit(logprobs) for _ in range(4)]
    assert all(each.result() for each in others) and [each.result() for each in seeded] == [alone] * 4


def test_only_health_needs_no_key(server):
    assert fetch(server, "/health", key="") == (200, {"status": "ok", "weight_version": server.publisher.version})
    assert [model.id for model in server.client.models.list()] == ["p2psync"]
    for key in ("", "a ke", "a key2", "é"):
        assert fetch(server, "/v1/models", key=key)[0] == fetch(server, "/v1/completions", b"{}", key)[0] == 401


def test_updates_get_through_a_flood_and_no_reply_mixes_versions(server):
    publisher = server.publisher
    is_over = threading.Event()
    replies = []
    models = {publisher.version: tiny_model()}
    models[publisher.version].load_state_dict(server.model.state_dict())

    def flood():
        while not is_over.is_set():
            replies.append(complete(server, prompt=[5, 6], max_tokens=40, logprobs=0))

    with complete(server, n=128, max_tokens=500, stream=True) as abandoned:
        next(abandoned)
    with ThreadPoolExecutor(4) as pool:
        floods = [pool.submit(flood) for _ in range(4)]
        try:
            for seed in range(4):
                models[publisher.version + 1] = model = tiny_model()
                model.load_state_dict(nudge(server.model, seed).state_dict())
                publisher.wait(publisher.publish(server.model), nodes=1, timeout=PATIENCE, serving=True)
                replies.append(complete(server, prompt=[5, 6], max_tokens=40, logprobs=0))
        finally:
            is_over.set()
    assert not any(each.exception() for each in floods)
    assert len({reply.weight_version for reply in replies}) >= 4
    for reply in replies:
        choice = reply.choices[0]
        assert choice.logprobs.token_logprobs == logprobs_of(models[reply.weight_version], [5, 6], choice.token_ids)
