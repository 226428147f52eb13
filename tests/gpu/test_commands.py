"""The built-in server on the device, and the demo on a host that has one."""

import json
import urllib.request

import pytest
import torch

from tests.support.models import nudge, save_tiny, tiny_model
from tests.support.processes import LOOPBACK, PATIENCE, read_until

PROMPT = [5, 6, 7]


@pytest.fixture(autouse=True)
def one_thread_in_each_command(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin, and would starve the nodes


def complete(url):
    body = json.dumps({"model": "any", "prompt": PROMPT, "max_tokens": 8, "seed": 1, "logprobs": 1}).encode()
    request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
        return json.load(response)


@torch.no_grad()
def logprobs_of(model, tokens):
    rows = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    return rows[range(len(tokens)), tokens].tolist()


def test_the_built_in_server_answers_with_each_version(device, nodes):
    model = tiny_model()
    publisher = nodes.publisher(files=save_tiny(nodes.folder / "model", model))
    publisher.publish(model)
    (nodes.folder / "invite").write_text(publisher.invite)
    addresses = ["--http", "127.0.0.1:0", "--listen", LOOPBACK]
    server = nodes.start("serve", "invite", "--home", "worker", "--device", device.name, *addresses)
    url = read_until(server, "Answering at").split()[2]
    for seed in range(3):
        version = publisher.publish(nudge(model, seed))
        publisher.wait(nodes=1, timeout=PATIENCE, serving=True)
        reply = complete(url)
        (choice,) = reply["choices"]
        assert reply["weight_version"] == version
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs_of(model, choice["token_ids"]), abs=1e-3)
    server.terminate()
    _, errors = server.communicate(timeout=PATIENCE)
    assert server.returncode == 0, errors
    assert "Traceback" not in errors


def test_the_tiny_demo(device, nodes):
    steps = device.size(real=6, rehearsed=2)
    printed, _ = nodes.run("demo", "--tiny", "--steps", steps)
    assert "Every node was identical to the trainer" in printed
