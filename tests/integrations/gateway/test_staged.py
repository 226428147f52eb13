"""The gateway in front of real nodes, whose engines only echo, so that each case can be staged."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import requests

import p2psync
from p2psync.integrations.gateway import Gateway
from p2psync.integrations.gateway.swarm_backend import SwarmBackend
from p2psync.integrations.openai_api import server
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.rollouts import Delta
from tests.support.engines import EchoSwarm
from tests.support.processes import PATIENCE, eventually, read_until

pytestmark = pytest.mark.integrations

FREE_PORT = "127.0.0.1:0"
CHAT = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"default": None}}}}}


@pytest.fixture(scope="module")
def shared(module_nodes):
    return EchoSwarm(module_nodes)


@pytest.fixture
def swarm(shared):
    return shared.reset()


@pytest.fixture(scope="module")
def gateway(shared):
    with Gateway(shared.nodes.folder / "trainer", FREE_PORT) as gateway:
        yield gateway


@pytest.fixture
def client(swarm, gateway):
    with client_of(gateway) as client:
        yield client


def client_of(gateway):
    return openai.OpenAI(base_url=gateway.url, api_key="none", max_retries=0, timeout=PATIENCE)


def post(gateway, path, body):
    return requests.post(gateway.root_url + path, json=body, timeout=PATIENCE)


def asked(swarm):
    return [request for worker in swarm.workers for request in worker.requests]


def test_requests_are_shared_and_name_their_version(swarm, client):
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda seed: client.completions.create(model="any", prompt="x", seed=seed), range(64)))
    assert [reply.choices[0].token_ids for reply in replies] == [[seed] for seed in range(64)]
    assert {(reply.model, reply.weight_version) for reply in replies} == {("any", swarm.publisher.version)}
    assert all(worker.requests for worker in swarm.workers)


def test_a_request_waits_for_the_last_version_unless_lag_is_allowed(swarm, client):
    version = swarm.publisher.publish(swarm.run.step())
    with Gateway(swarm.nodes.folder / "trainer", FREE_PORT, max_lag=1) as lagging, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.completions.create, model="m", prompt="x")
        assert post(lagging, "/v1/completions", {"prompt": "x"}).json()["weight_version"] == version - 1
        swarm.workers[0].serve(version)
        assert waiting.result(PATIENCE).weight_version == version


def test_a_stream_arrives_while_the_engine_still_works(swarm, client):
    release = threading.Event()

    def begin(request, asker):
        asker.stream(Delta(0, [7], [-1.0], "ab", swarm.workers[0].position, prompt_ids=[0]))
        release.wait(PATIENCE)

    swarm.stage(begin)
    with client.completions.create(model="m", prompt="abcd", seed=7, stream=True) as stream:
        first = next(stream).choices[0]
        release.set()
        (last,) = (chunk.choices[0] for chunk in stream)
    assert [(it.text, it.token_ids, it.finish_reason) for it in (first, last)] == [
        ("ab", [7], None),
        ("cd", [], "stop"),
    ]


def test_a_failed_request_goes_to_another_engine_unless_it_has_streamed(swarm, client):
    def fail_once(request, asker):
        if len(asked(swarm)) == 1:
            if request.prompts[0].text == "begun":
                asker.stream(Delta(0, [7], [-1.0], "b", swarm.workers[0].position))
            raise RuntimeError("out of memory")

    swarm.stage(fail_once)
    assert [chunk.choices[0].text for chunk in client.completions.create(model="m", prompt="x", stream=True)] == ["x"]
    swarm.reset().stage(fail_once)
    with pytest.raises(openai.APIError, match="after a part of its reply had been sent"):
        list(client.completions.create(model="m", prompt="begun", stream=True))
    assert len(asked(swarm)) == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_hangs_up_ends_the_work(swarm, gateway, is_streamed):
    askers = []
    swarm.stage(lambda request, asker: (askers.append(asker), eventually(lambda: asker.is_cancelled)))
    body = json.dumps({"prompt": "x", "stream": is_streamed}).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        eventually(lambda: askers)
    eventually(lambda: all(asker.is_cancelled for asker in askers))
    eventually(lambda: 'running{model_name="p2psync"} 0' in requests.get(gateway.root_url + "/metrics").text)


def test_images_and_structured_output_go_to_the_engine_that_takes_them(swarm, client):
    plain, able = swarm.workers
    with pytest.raises(openai.BadRequestError, match="none of the swarm's engines takes images"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": [IMAGE]}])
    swarm.offer(plain.offer, Offer(Ability.EXCHANGES | Ability.IMAGES | Ability.CONSTRAINTS, 1))
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": [IMAGE]}])
    client.chat.completions.create(model="m", messages=CHAT, response_format={"type": "json_object"})
    client.chat.completions.create(model="m", messages=CHAT, tools=[TOOL], tool_choice="required")
    with_image, structured, forced = able.requests
    assert not plain.requests and with_image.prompts[0].messages[0]["content"] == [IMAGE]
    assert structured.sampling.structured_outputs.json == {"type": "object"}
    assert forced.sampling.tools == [TOOL] and "anyOf" in forced.sampling.structured_outputs.json


@pytest.mark.parametrize(
    "extra",
    [
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"prompt_embeds": "AAAA"},
        {"mm_processor_kwargs": {"a": 1}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": "AAAA"}]}]},
        {"structured_outputs": {"json": {"$ref": "file:///a.json"}}},
        {"tools": "none", "tool_choice": "required"},
    ],
    ids=range(8),
)
def test_what_no_engine_may_get_is_refused(swarm, gateway, extra):
    assert post(gateway, "/v1/chat/completions", {"messages": CHAT} | extra).status_code == 400
    assert post(gateway, "/v1/load_lora_adapter", {}).status_code == 404
    assert not asked(swarm)


def test_the_limits(swarm, monkeypatch):
    monkeypatch.setattr(SwarmBackend, "limits", SwarmBackend.limits._replace(body_bytes=1 << 20, requests=1))
    release = threading.Event()
    swarm.stage(lambda request, asker: release.wait(PATIENCE))
    with Gateway(swarm.nodes.folder / "trainer", FREE_PORT) as gateway, ThreadPoolExecutor(1) as pool:
        assert post(gateway, "/v1/completions", {"prompt": "x" * (1 << 20)}).status_code == 413
        first = pool.submit(post, gateway, "/v1/completions", {"prompt": "x"})
        eventually(lambda: asked(swarm))
        assert post(gateway, "/v1/completions", {"prompt": "x"}).status_code == 429
        release.set()
        assert first.result().status_code == post(gateway, "/v1/completions", {"prompt": "x"}).status_code == 200


def test_closing_ends_a_stream_with_an_error_and_stops_its_work(swarm):
    askers = []

    def begin(request, asker):
        askers.append(asker)
        asker.stream(Delta(0, [7], [-1.0], "a", swarm.workers[0].position))
        eventually(lambda: asker.is_cancelled)

    swarm.stage(begin)
    with Gateway(swarm.nodes.folder / "trainer", FREE_PORT) as gateway:
        client = client_of(gateway)
        stream = client.completions.create(model="m", prompt="x", stream=True)
    with client, pytest.raises(openai.APIError, match="the gateway is stopping"):
        list(stream)
    eventually(lambda: askers[0].is_cancelled)


def test_beyond_loopback_it_needs_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_listen", lambda *_, **__: pytest.fail("it opened a port"))
    with pytest.raises(p2psync.UsageError, match="P2PSYNC_API_KEY"):
        Gateway(tmp_path, "0.0.0.0:0")


def test_a_workers_home_is_named_as_the_cause(swarm):
    with Gateway(swarm.workers[0].home.path, FREE_PORT) as gateway:
        reply = requests.get(gateway.root_url + "/health")
    assert reply.status_code == 503 and "has no key to publish" in reply.json()["error"]["message"]


def test_the_command_waits_for_the_trainer_outlives_it_and_asks_for_its_key(nodes):
    process = nodes.start("gateway", "--home", "trainer", "--http", FREE_PORT, "--api-key", "secret")
    root = read_until(process, "Answering at").split()[2].removesuffix("/v1")

    def status(path="/health", **headers):
        return requests.get(root + path, headers=headers).status_code

    assert status() == 503 and not (nodes.folder / "trainer").exists()
    for _ in range(2):
        with nodes.publisher():
            eventually(lambda: status() == 200)
            assert (status("/v1/models"), status("/v1/models", Authorization="Bearer secret")) == (401, 200)
        eventually(lambda: status() == 503)
    process.terminate()
    assert process.communicate(timeout=PATIENCE)[1] == "" and process.returncode == 0


def test_a_request_whose_worker_is_killed_goes_to_another(nodes):
    swarm = EchoSwarm(nodes)
    swarm.step()
    doomed, other = swarm.workers
    pid = doomed.subscriber.status()["pid"]
    is_killed = threading.Event()
    doomed.before = lambda request, asker: (os.kill(pid, signal.SIGKILL), is_killed.set())
    other.before = lambda request, asker: is_killed.wait(PATIENCE)
    with Gateway(nodes.folder / "trainer", FREE_PORT) as gateway:
        reply = post(gateway, "/v1/completions", {"prompt": ["a", "b"]}).json()
    assert [choice["text"] for choice in reply["choices"]] == ["a", "b"] and doomed.requests
