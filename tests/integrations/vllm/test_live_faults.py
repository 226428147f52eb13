"""Real vLLM on a CPU, where it could serve wrong weights or strangers: experts, the proof, bad versions, the key."""

import http.client
import json
import re
import shutil
import socket

import psutil
import pytest
import torch

from tests.integrations.vllm import test_live as live
from tests.integrations.vllm.test_live import MODULE, START_SECONDS, Served, fresh_answers, save, step, tiny_llama

pytestmark = live.pytestmark

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}


def tiny_mixture(expert_width):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": expert_width}
    torch.manual_seed(0)
    config = Qwen3MoeConfig(vocab_size=live.VOCABULARY, head_dim=32, initializer_range=0.1, **SIZES, **experts)
    return Qwen3MoeForCausalLM(config).to(torch.bfloat16)


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    """Four versions, and what a fresh vLLM answers with each. Packing pads experts of this width."""
    model = tiny_mixture(80)
    folder = tmp_path_factory.mktemp("mixtures")
    paths = []
    for number, (part, share) in enumerate([("", 0.0), ("experts", 0.1), ("", 0.02), ("", 1.0)]):
        step(model, part, share)
        paths.append(save(model, folder / str(number)))
    return paths, fresh_answers(folder, paths)


def status_of(served, method, path, headers={}):  # noqa: B006
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    body = json.dumps({"model": "p2psync", "prompt": [7, 8], "max_tokens": 1})
    connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
    with connection.getresponse() as reply:
        return reply.status


def check_the_key(served):
    routes = re.findall(r"Route: (\S+), Methods: ([A-Z, ]+)", served.said())
    calls = {(method, re.sub("{.*?}", "x", path)) for path, methods in routes for method in methods.split(", ")}
    assert {("POST", "/invocations"), ("POST", "/tokenize"), ("GET", "/health")} <= calls
    calls |= {("GET", "/metrics"), ("GET", "/health/../version"), ("OPTIONS", "/invocations")}
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert {call for call in calls if status_of(served, *call, headers) != 401} == {("GET", "/health")}
    assert status_of(served, "GET", "/health") == status_of(served, "POST", "/invocations", served.headers) == 200
    print(f"{len(calls)} routes were tried")


def test_a_mixture_of_experts_behind_a_key(nodes, mixtures):
    paths, fresh = mixtures
    served = Served(nodes, paths[0], MODULE, key="a key")
    served.wait_for(served.is_listening)
    assert served.answer() == fresh[0]
    for path, expected in zip(paths[1:], fresh[1:], strict=True):
        served.publish(path)
        assert served.answer() == expected
    assert "Updates are dense" in served.said() and served.said().count("Starting vLLM 0") == 1
    check_the_key(served)
    processes = psutil.Process(served.process.pid).children(recursive=True)
    ends = {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}
    assert {end.ip for end in ends if end.port == served.port} == {"127.0.0.1"}
    print(ends)


def test_when_no_path_passes_each_version_is_a_restart(nodes):
    """With experts that need no padding, vLLM's own reload raises nothing, and is wrong."""
    model = tiny_mixture(64)
    paths = [save(model, nodes.folder / "0")]
    step(model, "experts", 0.1)
    paths.append(save(model, nodes.folder / "1"))
    fresh = fresh_answers(nodes.folder, paths)
    served = Served(nodes, paths[0], MODULE, broken="packing")
    served.wait_for(served.is_listening)
    assert served.answer() == fresh[0]
    print(re.search(r"vLLM is restarted for each version, .* were written back.*", served.said())[0])
    with served.restarting("must load version 2 by itself"):
        served.publish(paths[1])
    assert served.answer() == fresh[1] and served.said().count("Starting vLLM 0") == 3


def test_a_trainer_that_outruns_every_start_is_served_what_vllm_loaded(nodes):
    """Each version has another stop token, and comes while vLLM loads the one before."""
    model = tiny_llama()
    paths = []
    for number in range(3):
        step(model, "", 0.1)
        model.generation_config.eos_token_id = [2, 10 + number]
        paths.append(save(model, nodes.folder / str(number)))
    fresh = fresh_answers(nodes.folder, paths[1:2])
    served = Served(nodes, paths[0], MODULE)
    served.publisher.publish(paths[1])
    served.wait_for(lambda: served.said().count("Starting vLLM 0") == 2)
    served.publisher.publish(paths[2])
    served.wait_for(served.is_listening)
    (rollout,) = served.publisher.generate([live.PROMPT], max_lag=1, temperature=0, max_tokens=8)
    assert [rollout.completion_ids, rollout.logprobs, rollout.version] == [*fresh[0], 2]
    served.wait_for(lambda: "on version 3" in served.said())
    assert "The engine serves nothing" not in served.said()


def test_when_the_sparse_path_fails_updates_are_dense(nodes):
    model = tiny_llama()
    first = save(model, nodes.folder / "0")
    step(model, "mlp", 0.1)
    second = save(model, nodes.folder / "1")
    fresh = fresh_answers(nodes.folder, [second], worker_extension_cls="simulations.bench.plain_gemm.PlainGemm")
    served = Served(nodes, first, MODULE, is_plain=True, broken="scatter")
    served.wait_for(served.is_listening)
    assert re.search("Updates are dense, because sparse ones failed .* feed-forward layers did not move", served.said())
    served.publish(second)
    assert [served.answer()] == fresh and served.said().count("Starting vLLM 0") == 1


def test_fp32_routers_arrive_exactly(nodes):
    from transformers import AutoModelForCausalLM, Ernie4_5_MoeConfig

    experts = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64, "moe_layer_start_index": 0}
    config = Ernie4_5_MoeConfig(vocab_size=live.VOCABULARY, initializer_range=0.1, **SIZES, **experts)
    torch.manual_seed(0)
    made = save(AutoModelForCausalLM.from_config(config), nodes.folder / "made")
    model = AutoModelForCausalLM.from_pretrained(made, dtype=torch.bfloat16)
    assert {weight.dtype for name, weight in model.named_parameters() if ".gate." in name} == {torch.float32}
    paths = []
    for number, part in enumerate(["", "gate.weight", ""]):
        step(model, part, 1.0)
        paths.append(save(model, nodes.folder / str(number)))
    fresh = fresh_answers(nodes.folder, paths[1:])
    served = Served(nodes, paths[0], MODULE)
    served.wait_for(served.is_listening)
    for path, expected in zip(paths[1:], fresh, strict=True):
        served.publish(path)
        assert served.answer() == expected
    assert "Updates are dense" in served.said() and "they are rounded" not in served.said()


def test_only_a_tensor_that_a_cast_spares_is_taken_rounded(nodes):
    from transformers import ApertusConfig, ApertusForCausalLM

    torch.manual_seed(0)
    config = ApertusConfig(vocab_size=live.VOCABULARY, intermediate_size=256, initializer_range=0.1, **SIZES)
    model = ApertusForCausalLM(config).to(torch.bfloat16)
    model.model.layers[0].mlp.act_fn.beta = torch.tensor(0.5001)  # a buffer, in fp32
    first = save(model, nodes.folder / "0")
    step(model, "", 0.1)
    second = save(model, nodes.folder / "1")
    fresh = fresh_answers(nodes.folder, [second])
    served = Served(nodes, first, MODULE)
    served.wait_for(served.is_listening)
    served.publish(second)
    assert [served.answer()] == fresh and "Updates are dense" in served.said()
    assert served.said().count("vLLM holds 'model.layers.0.mlp.act_fn.beta' in bfloat16") == 1
    model.model.norm.float()
    served.publisher.publish(save(model, nodes.folder / "2"))
    served.wait_for(lambda: "it would round 'model.norm.weight' from float32 to bfloat16" in served.said())
    assert not served.is_listening()


def test_an_embedding_model_is_proved_by_its_output(nodes):
    model = tiny_llama().model
    served = Served(nodes, save(model, nodes.folder / "0"), MODULE, "--runner=pooling")
    served.wait_for(served.is_listening)
    assert "Updates are dense" in served.said() and served.said().count("Starting vLLM 0") == 1


def edited(source, target, name, **changes):
    shutil.copytree(source, target)
    (target / name).write_text(json.dumps(json.loads((target / name).read_text()) | changes))
    return target


def test_a_bad_version_is_explained_and_new_side_files_arrive(nodes):
    good = save(tiny_llama(), nodes.folder / "good")
    served = Served(nodes, edited(good, nodes.folder / "bad", "config.json", hidden_act="none"), MODULE)
    served.wait_for(lambda: "The engine serves nothing" in served.said())
    assert "next version: ValueError: Unsupported activation: none" in served.said() and not served.is_listening()
    served.publish(good)
    tokens = served.answer()[0]
    starts = served.said().count("Starting vLLM 0")
    served.publish(edited(good, nodes.folder / "idle", "config.json", use_cache=False, transformers_version="9"))
    assert served.said().count("Starting vLLM 0") == starts
    with served.restarting("'eos_token_id' in generation_config.json"):
        served.publish(edited(good, nodes.folder / "stops", "generation_config.json", eos_token_id=[2, tokens[0]]))
    assert served.answer(ignore_eos=False)[0] == tokens[:1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-such-flag"], "vLLM refuses its command: unrecognized arguments: --no-such-flag"),
        (["--enable-auto-tool-choice"], "vLLM refuses its command: TypeError"),
        (["--port", "{taken}"], "vLLM cannot listen where its command says"),
    ],
)
def test_a_fault_in_the_command_ends_serve(nodes, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        served = Served(nodes, save(tiny_llama(), nodes.folder / "0"), MODULE, *flags)
        assert served.process.wait(START_SECONDS) != 0
    assert message in " ".join(served.said().split())
