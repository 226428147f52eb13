"""The built-in server must serve the version that it names, or nothing, and only to those who may ask."""

import json
import socket
import sys
import urllib.error
import urllib.request
import weakref
from contextlib import closing

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from p2psync.checkpoint.side_files import side_files
from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, NotReadyError, UsageError
from p2psync.integrations.builtin.engine import BuiltInEngine
from p2psync.integrations.builtin.live_model import LiveModel
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.openai_api import server
from p2psync.integrations.serving import api_keys
from p2psync.integrations.serving.engine import ServeContext
from p2psync.protocol.rollouts import Prompt, Request, Sampling
from p2psync.tensors.capturing import version_checks
from tests.integrations.builtin.test_engine import (
    MIXTRAL,
    REQUEST,
    TOKENS,
    assert_same,
    rig,  # noqa: F401
    swarm,  # noqa: F401
)
from tests.support.models import nudge, save_tiny, tiny_model, tiny_tokenizer
from tests.support.processes import PATIENCE, eventually, without_addresses

# ruff: noqa: F811
pytestmark = pytest.mark.integrations

load = transformers.AutoModelForCausalLM.from_pretrained


def status_of(engine, path, method="GET", key=None):
    headers = {} if key is None else {"Authorization": f"Bearer {key}"}
    request = urllib.request.Request(engine.http_server.url.removesuffix("/v1") + path, None, headers, method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "192.0.2.1:8000", "worker.example:8000"])
def test_beyond_loopback_it_needs_a_key_before_it_listens(address, monkeypatch):
    monkeypatch.setattr(server, "_listen", lambda *_, **__: pytest.fail("it opened a port"))
    with pytest.raises(UsageError, match=r"P2PSYNC_API_KEY.*--no-api-key"):
        BuiltInEngine(address, None, "cpu")


@pytest.mark.parametrize(("key", "is_open_allowed"), [("key", False), (None, True)])
def test_a_key_or_the_opt_out_allows_any_host(key, is_open_allowed, monkeypatch):
    monkeypatch.setattr(api_keys, "is_loopback", lambda _: False)  # the socket itself stays on loopback
    engine = BuiltInEngine("127.0.0.1:0", key, "cpu", is_open_allowed)
    try:
        assert status_of(engine, "/v1/models", key=key) == 503
    finally:
        engine.close()


def test_the_key_is_asked_for_before_routing():
    engine = BuiltInEngine("127.0.0.1:0", "key", "cpu")
    try:
        for path, method in [("/v1/completions", "GET"), ("/v1/models/", "GET"), ("/healthz", "GET"), ("/", "OPTIONS")]:
            assert status_of(engine, path, method) == 401
        assert status_of(engine, "/healthz", key="key") == 404
        assert status_of(engine, "/health") == 503
    finally:
        engine.close()


def test_a_restarted_server_takes_the_free_port_that_it_had(monkeypatch):
    def url_of(address):
        engine = BuiltInEngine(address, None, "cpu")
        assert status_of(engine, "/health") == 503  # which leaves a connection in TIME_WAIT
        engine.close()
        return engine.http_server.url

    assert url_of("127.0.0.1:0") == url_of("127.0.0.1:0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_ADDRESS", taken.getsockname())
        first = url_of(None)
    assert url_of(None) == first


def test_closing_frees_the_model(rig):
    rig.publish(tiny_model())
    rig.start()
    model = rig.model()
    model.cycle = [model]
    model = weakref.ref(model)
    rig.engine.close()
    assert model() is None


def test_a_model_that_rescales_its_weights_is_loaded_in_full(rig, tmp_path):
    """RWKV divides some weights in place at its first call, so a write of the published values is wrong."""
    trained = tiny_model(kind="rwkv", rescale_every=1, attention_hidden_size=32).train()
    for step in range(3):
        nudge(trained, step).save_pretrained(folder := tmp_path / f"step-{step}")
        rig.publish(folder)
        rig.engine.update() if step else rig.start()
        assert_same(rig, load(folder))
    assert sum("give wrong results" in line for line in rig.said) == 1


def test_a_model_that_computes_with_a_copy_of_its_weights_is_loaded_in_full(rig, monkeypatch):
    def frozen(self, hidden):
        weights = self.__dict__.setdefault("packed", [each.clone() for each in self.parameters()])
        gate, up, down = (lambda x, weight=weight: torch.nn.functional.linear(x, weight) for weight in weights)
        return down(self.act_fn(gate(hidden)) * up(hidden))

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", frozen)
    for seed in range(2):
        rig.publish(tiny_model(seed))
        rig.engine.update() if seed else rig.start()
        assert_same(rig, tiny_model(seed))
    assert sum("feed-forward layers did not move" in line for line in rig.said) == 1


def test_nobody_is_answered_during_the_proof(rig, monkeypatch):
    statuses = []
    logprobs_of = Sampler.logprobs_of

    def probe(self, tokens):
        statuses.append(status_of(rig.engine, "/health"))
        return logprobs_of(self, tokens)

    monkeypatch.setattr(Sampler, "logprobs_of", probe)
    rig.publish(tiny_model())
    rig.start()
    assert set(statuses) == {503}
    assert status_of(rig.engine, "/health") == 200
    assert_same(rig, tiny_model())


def test_side_files_that_change_no_answer_do_not_rebuild_the_model(rig):
    trained = tiny_model()
    tokenizer = tiny_tokenizer()
    models = []
    for step in range(2):
        tokenizer(["a", "bc"], padding=True, truncation=True, max_length=8 + step)
        trained.config.use_cache = not step
        files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(), "notes.txt": b"step %d" % step}
        rig.publish(nudge(trained, step), files=files)
        rig.engine.update() if step else rig.start()
        models.append(rig.model())
    assert models[0] is models[1]
    with torch.no_grad():
        assert torch.equal(models[1](TOKENS).logits, trained(TOKENS).logits)


def test_what_was_loaded_under_a_key_that_is_replaced_meanwhile_is_not_served(nodes, monkeypatch):
    nodes.run("init", "--home", "trainer", "--address", "127.0.0.1:1")
    nodes.run("key", "delegate", "--home", "trainer")
    with nodes.publisher() as first:
        worker = nodes.subscriber(without_addresses(first.invite), peers=first.addresses)
        worker.wait(first.publish(tiny_model()), PATIENCE)
    nodes.run("key", "replace", "--home", "trainer")
    bind = LiveModel.bind

    def replace_the_key_and_bind(replica, proof):
        monkeypatch.setattr(LiveModel, "bind", bind)
        nodes.publisher(peers=worker.addresses, dtype="bfloat16").publish(tiny_model(seed=1))
        eventually(lambda: worker.position.generation > replica.position.generation and worker.version == 2)
        return bind(replica, proof)

    monkeypatch.setattr(LiveModel, "bind", replace_the_key_and_bind)
    with closing(BuiltInEngine("none", None, "cpu")) as engine:
        assert engine.start(ServeContext(worker._session, worker, None, False, print)) == worker.position


def test_a_new_stop_token_template_or_vocabulary_reaches_the_running_server(rig, tmp_path):
    chat = Request([Prompt(0, messages=[{"role": "user", "content": "a"}])], Sampling(max_tokens=4, temperature=0))
    model = tiny_model()
    tokenizer = tiny_tokenizer()

    def rollout(**files):
        tokenizer.save_pretrained(tmp_path)
        rig.publish(model, files=side_files(tmp_path) | files)
        rig.engine.update()
        return rig.engine.generate(chat, Asker())[0]

    rig.publish(model)
    rig.start()
    first = rollout()
    assert len(first.completion_ids) == 4
    stops = json.dumps({"eos_token_id": [2, first.completion_ids[0]]}).encode()
    assert rollout(**{"generation_config.json": stops}).completion_ids == first.completion_ids[:1]
    tokenizer.chat_template = "{{ messages[0].content }}"
    assert rollout().prompt_ids == tokenizer.encode("a")
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(rollout().completion_ids[0])
    assert len(rollout().completion_ids) == 1


@pytest.mark.parametrize("lost", ["layers.1.", "0.self_attn.k_proj", "model.norm", "experts.1.", "experts.0.w1"])
def test_a_version_that_lacks_tensors_is_served_to_nobody(rig, tmp_path, lost):
    folder = save_tiny(tmp_path, tiny_model(**MIXTRAL))
    state = load_file(folder / "model.safetensors")
    files = {"config.json": (folder / "config.json").read_bytes()}
    rig.publish(state, files=files)
    rig.start()
    rig.publish({name: tensor for name, tensor in state.items() if lost not in name}, files=files)
    for attempt in (rig.engine.update, rig.engine.reload):
        with pytest.raises(EngineError):
            attempt()
        with pytest.raises(NotReadyError):
            rig.engine.generate(REQUEST, Asker())
    rig.publish(state, files=files)
    rig.engine.reload()
    assert_same(rig, load(folder))


def publish_adapter(rig, folder, **settings):
    base = save_tiny(folder / "base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], **settings)
    peft.get_peft_model(load(base), config).save_pretrained(folder / "adapter")
    state = load_file(folder / "adapter/adapter_model.safetensors")
    rig.publish(state, files={"adapter_config.json": (folder / "adapter/adapter_config.json").read_bytes()})


def test_a_missing_package_for_one_version_is_no_fault_of_the_command(rig, tmp_path, monkeypatch):
    publish_adapter(rig, tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(EngineError, match="peft"):
        rig.start()


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_whose_start_altered_its_base_is_refused(rig, tmp_path, monkeypatch, start):
    with monkeypatch.context() as patch:  # a trainer of release 0.1.0 does not check
        patch.setattr(version_checks, "check_adapter_config", lambda _: None)
        publish_adapter(rig, tmp_path, init_lora_weights=start)
    with pytest.raises(EngineError, match=r"altered its base.*merged weights"):
        rig.start()


def test_an_adapter_for_one_revision_of_its_base_is_put_on_no_other(rig, tmp_path):
    publish_adapter(rig, tmp_path, revision="step-100")
    base = (tmp_path / "base").rename(tmp_path / "fetched")
    with pytest.raises(EngineError, match=r"revision 'step-100'.*--base"):
        rig.start()
    rig.start(str(base))
    assert len(rig.engine.generate(REQUEST, Asker())) == 4


def test_a_fresh_adapter_passes_the_proof(rig, tmp_path):
    """Half of its tensors are zeros, so that the others do not show in its logprobs."""
    publish_adapter(rig, tmp_path)
    rig.start()
    assert not [line for line in rig.said if "in full" in line]


@pytest.mark.parametrize("kind", ["deepseek_v3", "minimax_m2"])
@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16])
def test_routers_in_fp32_are_served_exactly(rig, tmp_path, kind, bias_dtype):
    """MiniMax-M2's bias is renamed, and Transformers rounds it. Release 0.1.0 has cast any such bias to bf16."""
    settings = {"num_experts_per_tok": 1, "num_local_experts": 4, "head_dim": 8, "num_key_value_heads": 4}
    if kind == "deepseek_v3":
        settings = {"num_experts_per_tok": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
        settings |= {"first_k_dense_replace": 0, "moe_intermediate_size": 8, "num_key_value_heads": 4}
        settings |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    tiny_model(kind=kind, dtype=torch.bfloat16, **settings).save_pretrained(tmp_path / "saved")
    state = load_file(tmp_path / "saved/model.safetensors")
    biases = [name for name in state if "e_score_correction_bias" in name]
    assert biases
    for step in range(2):
        state |= {name: (8 + torch.rand(4) / 4).to(bias_dtype) for name in biases}
        rig.publish(state, files={"config.json": (tmp_path / "saved/config.json").read_bytes()})
        rig.engine.update() if step else rig.start()
        rig.subscriber.save(tmp_path / f"step-{step}")
        fresh = load(tmp_path / f"step-{step}", dtype=torch.bfloat16)
        routers = [layer for layer in fresh.modules() if "e_score_correction_bias" in layer.state_dict(keep_vars=True)]
        for router, name in zip(routers, sorted(biases), strict=True):
            router.e_score_correction_bias.data = state[name]
        torch.testing.assert_close(rig.model().state_dict(), fresh.state_dict(), rtol=0, atol=0, check_dtype=False)
        with torch.no_grad():
            assert torch.equal(rig.model()(TOKENS).logits, fresh(TOKENS).logits)
    assert not any("rounded" in line for line in rig.said)


def test_no_other_tensor_is_rounded(rig, tmp_path):
    state = load_file(save_tiny(tmp_path, tiny_model(dtype=torch.bfloat16, **MIXTRAL)) / "model.safetensors")
    name = "model.layers.0.block_sparse_moe.gate.weight"
    router = torch.rand(2, 32)
    rig.publish(state | {name: router}, files={"config.json": (tmp_path / "config.json").read_bytes()})
    rig.start()
    assert torch.equal(rig.model().model.layers[0].mlp.gate.weight, router)
