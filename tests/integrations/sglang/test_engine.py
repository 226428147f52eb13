"""The engine in this process, with a real node and the stand-in for SGLang as its child."""

import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.engine import Overtaken, RestartNeeded, ServeContext
from p2psync.integrations.sglang import routes, updater
from p2psync.integrations.sglang.engine import SglangEngine
from p2psync.protocol.rollouts import Prompt, Request, Sampling
from tests.integrations.sglang import stand_in
from tests.integrations.sglang.stand_in import TinyModel, read
from tests.support.processes import PATIENCE, eventually, free_port

pytestmark = pytest.mark.integrations

CONFIG = {"config.json": b'{"vocab_size": 50}'}
ASK = {"input_ids": [[3]], "sampling_params": [{"sampling_seed": 5}]}


class Rig:
    """Makes a new engine for each start, as the supervisor does."""

    def __init__(self, publisher, subscriber):
        self.publisher = publisher
        self.subscriber = subscriber
        self.port = free_port()
        self.said = []
        self.engine = None
        self.context = ServeContext(subscriber._session, subscriber, None, True, self.said.append)

    def publish(self, weights=None, files=CONFIG):
        weights = TinyModel() if weights is None else weights
        self.publisher.files = files
        self.subscriber.wait(self.publisher.publish(weights), PATIENCE)
        return weights

    def start(self, *flags, api_key=None):
        self.close()
        command = [sys.executable, stand_in.__file__, "serve", "--model", "{model}", "--port", str(self.port)]
        self.engine = SglangEngine([*command, *flags], api_key)
        return self.engine.start(self.context)

    def fetch(self, path, key=None, body=None, method="POST", **headers):
        headers |= {} if key is None else {"Authorization": f"Bearer {key}"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, json.dumps(body or {}), headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def status(self, *arguments, **options):
        with suppress(ConnectionRefusedError):
            return self.fetch(*arguments, **options)[0]

    def assert_serves(self, model):
        (rollout,) = self.engine.generate(Request([Prompt(5, [3])], Sampling()), Asker())
        assert rollout.logprobs == [model.logprobs([3])[-1, 5].item()]
        assert rollout.version == self.publisher.version

    def close(self):
        if self.engine is not None:
            self.engine.close()


@pytest.fixture(scope="module")
def swarm(module_nodes):
    publisher = module_nodes.publisher()
    return publisher, module_nodes.subscriber(publisher.invite)


@pytest.fixture
def rig(swarm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Rig(*swarm)) as rig:
        yield rig


def test_nobody_is_answered_before_the_proof_and_the_latest_version(rig):
    rig.publish()
    Path("hold_probe").touch()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(rig.start)
        try:
            assert eventually(lambda: rig.status("/generate", body=ASK)) == 503
            assert rig.status("/health") == 503
            latest = rig.publish()
        finally:
            Path("hold_probe").unlink()
    assert starting.result() == rig.subscriber.position
    rig.assert_serves(latest)
    assert rig.status("/generate", body=ASK) == rig.status("/health") == 200
    assert rig.status("/pause_generation") == 401  # with no admin key, nobody but `serve` may


def test_an_overtaken_start_answers_nobody_unless_it_is_told_to(rig):
    first = rig.publish()
    loaded = rig.subscriber.position
    Path("hold_probe").touch()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(rig.start)
        try:
            eventually(lambda: rig.status("/health"))
            rig.publish(files=CONFIG | {"chat_template.jinja": b"new"})
        finally:
            Path("hold_probe").unlink()
    with pytest.raises(Overtaken, match=r"chat_template\.jinja is new") as overtaken:
        starting.result()
    assert rig.status("/generate", body=ASK) == 503
    overtaken.value.serve_loaded()
    (rollout,) = rig.engine.generate(Request([Prompt(5, [3])], Sampling()), Asker())
    assert rollout.logprobs == [first.logprobs([3])[-1, 5].item()]
    assert rollout.position == overtaken.value.loaded == loaded


def test_every_route_but_health_needs_a_key(rig):
    rig.publish()
    rig.start("--api", "own", "--admin-api-key=admin", api_key="serves")
    for path in ("/health_generate", "/ready", "/metrics", "/server_info", "/generate", "/nothing", "/flush_cache"):
        assert rig.status(path) == rig.status(path, "wrong") == rig.status(path, method="OPTIONS") == 401
    assert rig.status("/health") == 200
    assert rig.status("/metrics", "own") == rig.status("/generate", "serves", ASK) == 200
    assert rig.status("/flush_cache", "own") == rig.status("/generate", "admin", ASK) == 401
    assert rig.status("/flush_cache", "admin") == 200
    rig.fetch("/p2psync/gate/close", "own")
    assert rig.status("/health") == 200
    preflight = {"Origin": "http://page", "Access-Control-Request-Method": "POST"}
    assert rig.fetch("/metrics", method="OPTIONS", **preflight) == (200, b"OK")
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    assert rig.status("/v1/realtime", method="GET", **upgrade) in (401, 403)
    shown = json.loads(rig.fetch("/server_info", "own")[1])
    assert set(shown["api_key"] + shown["admin_api_key"]) == {"*"}
    assert not {"own", "serves", "--admin-api-key=admin", rig.engine._gate_setup.secret} & set(
        json.loads(read("starts"))
    )


def test_without_the_gate_nobody_gets_in(rig):
    rig.publish()
    Path("flaw").write_text("no plugins")
    with pytest.raises(UsageError, match="has not loaded p2psync's plugin"):
        rig.start()
    assert rig.status("/generate", body=ASK) == 401


def test_an_unknown_flag_is_a_fault_of_the_command(rig):
    rig.publish()
    with pytest.raises(UsageError, match="--no-such-flag"):
        rig.start("--no-such-flag")


@pytest.mark.parametrize(("flaw", "cause"), [("copies", "did not move"), ("packs", "off on average")])
def test_a_broken_update_path_gives_a_restart_for_each_version(rig, flaw, cause):
    Path("flaw").write_text(flaw)
    first = rig.publish()
    with pytest.raises(RestartNeeded, match=cause):
        rig.start()
    assert rig.status("/generate", body=ASK) == 503
    Path("calls").write_text("")
    rig.start()
    rig.assert_serves(first)
    second = rig.publish()
    with pytest.raises(RestartNeeded, match=cause):
        rig.engine.update()
    assert rig.status("/generate", body=ASK) == 503
    rig.start()
    rig.assert_serves(second)
    assert read("calls") == ""
    assert sum("restarted for each version" in line for line in rig.said) == 1


def test_a_version_that_sglang_skips_in_part_is_not_served_by_a_restart_either(rig):
    rig.publish({name.replace("up_proj", "fused"): value for name, value in TinyModel().state_dict().items()})
    for _ in range(2):
        with pytest.raises(EngineError, match=r"no tensor for the model's 'mlp\.up_proj\.weight'"):
            rig.start()
        assert rig.status("/generate", body=ASK) == 503


def test_a_refused_flush_is_tried_again_on_the_old_weights(rig, monkeypatch):
    first = rig.publish()
    rig.start()
    rig.assert_serves(first)  # which fills the cache
    second = rig.publish()
    Path("calls").write_text("")
    Path("compiling").touch()
    with ThreadPoolExecutor(2) as pool:
        updating = pool.submit(rig.engine.update)
        eventually(lambda: routes.RESUME[0] in read("calls"))
        newcomer = pool.submit(rig.fetch, "/generate", body=ASK)
        eventually(lambda: read("calls").count(routes.FLUSH) > 3)
        is_unwritten = routes.BEGIN[0] not in read("calls")
        Path("may_compile").touch()
    assert is_unwritten
    assert updating.result() == rig.subscriber.position
    rig.assert_serves(second)
    drawn = json.loads(newcomer.result()[1])[0]["meta_info"]["output_token_logprobs"]
    assert drawn == [[second.logprobs([3])[-1, 5].item(), 5, None]]  # it was held, though SGLang ran meanwhile

    Path("may_compile").unlink()
    Path("compiling").touch()
    monkeypatch.setattr(updater, "_FLUSH_SECONDS", 0.0)
    third = rig.publish()
    with pytest.raises(EngineError, match="refused to flush"):
        rig.engine.update()
    assert rig.status("/generate", body=ASK) == 503
    Path("compiling").unlink()
    rig.engine.reload()
    rig.assert_serves(third)


def test_a_tensor_that_sglang_holds_narrower_is_rounded_and_named_once(rig):
    def with_scale():
        model = TinyModel()
        return model, model.state_dict() | {"mlp.up_proj.weight_scale": torch.rand(2, 2)}

    rig.publish(with_scale()[1])
    rig.start()
    model, state = with_scale()
    rig.publish(state)
    rig.engine.update()
    rig.assert_serves(model)
    assert sum("SGLang holds 'mlp.up_proj.weight_scale' in bfloat16" in line for line in rig.said) == 1
