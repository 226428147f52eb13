"""The engine in this process, beside a real node, with versions of every kind."""

import json
import socket
from types import SimpleNamespace

import openai
import peft
import pytest
import torch
import transformers

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, NotReadyError, UsageError
from p2psync.integrations.builtin.engine import BuiltInEngine
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.openai_api import server
from p2psync.integrations.serving.engine import ServeContext
from p2psync.protocol.rollouts import Prompt, Request, Sampling
from p2psync.tensors.writing.model_writer import ModelWriter
from tests.integrations.models.test_quantised import plain_twin
from tests.support import zoo
from tests.support.models import SIZES, nudge, save_tiny, tiny_model
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.integrations

TOKENS = torch.tensor([[5, 6, 7, 8]])
REQUEST = Request([Prompt(1, [5, 6]), Prompt(9, [7])], Sampling(n=2, max_tokens=5))
MIXTRAL = {"kind": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.fixture(scope="module")
def swarm(module_nodes):
    publisher = module_nodes.publisher()
    return publisher, module_nodes.subscriber(publisher.invite)


@pytest.fixture
def rig(swarm):
    publisher, subscriber = swarm
    engine = BuiltInEngine("127.0.0.1:0", None, "cpu")
    said = []

    def publish(weights, dtype=None, files=None, quantize=None):
        publisher.dtype = dtype
        publisher.quantize = quantize
        publisher.files = files or {}
        subscriber.wait(publisher.publish(weights), PATIENCE)

    def start(base=None):
        return engine.start(ServeContext(subscriber._session, subscriber, base, True, said.append))

    def model():
        with engine.shared_model.borrow() as replica:
            return replica.sampler.model

    yield SimpleNamespace(engine=engine, subscriber=subscriber, said=said, publish=publish, start=start, model=model)
    engine.close()


def assert_same(rig, fresh):
    with torch.no_grad():
        assert torch.equal(rig.model()(TOKENS).logits, fresh(TOKENS).logits)
    assert rig.engine.generate(REQUEST, Asker()) == Sampler(fresh).rollouts(REQUEST, rig.subscriber.position)


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, MIXTRAL, {"kind": "gpt_neox"}])
def test_each_version_equals_a_fresh_load(rig, tmp_path, settings, is_folder):
    trained = tiny_model(**settings)
    served = []
    for step in range(3):
        nudge(trained, step).save_pretrained(tmp_path / f"step-{step}")
        rig.publish(tmp_path / f"step-{step}" if is_folder else trained, "bfloat16")
        assert (rig.engine.update() if step else rig.start()) == rig.subscriber.position
        rig.subscriber.save(saved := tmp_path / f"saved-{step}")
        assert_same(rig, transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16))
        served.append(rig.model())
    assert served[0] is served[2] and not any("loaded in full" in line for line in rig.said)


@pytest.mark.parametrize("architecture", zoo.SETTINGS)
def test_every_architecture_is_updated_in_place(rig, tmp_path, architecture):
    trained = zoo.model_of(architecture)
    rig.publish(trained, "bfloat16")
    rig.start()
    first = rig.model()
    nudge(trained, 1).save_pretrained(tmp_path / "step")
    rig.publish(trained, "bfloat16")
    rig.engine.update()
    assert rig.model() is first
    assert_same(rig, zoo.loaded_like(trained, tmp_path / "step", dtype=torch.bfloat16))


@pytest.mark.filterwarnings("ignore:.*its last blocks are partial")
@pytest.mark.parametrize("quantize", ["fp8", "fp8-block", "int4"])
@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "MixtralForCausalLM"])
def test_quantised_versions_are_served_dequantised_and_updated_in_place(rig, tmp_path, architecture, quantize):
    trained = zoo.model_of(architecture, dtype=torch.bfloat16)
    served = []
    for step in range(2):
        rig.publish(nudge(trained, step), quantize=quantize)
        rig.engine.update() if step else rig.start()
        assert_same(rig, plain_twin(trained, rig.subscriber.state_dict(), tmp_path / str(step)))
        served.append(rig.model())
    assert served[0] is served[1]


def test_mixed_dtypes_are_kept(rig):
    trained = tiny_model(dtype=torch.bfloat16)
    nudge(trained.model.norm.float(), 0)
    rig.publish(trained)
    rig.start()
    torch.testing.assert_close(rig.model().state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert len(rig.engine.generate(REQUEST, Asker())) == 4


def test_a_new_config_table_or_tokenizer_rebuilds_the_model(rig, tmp_path):
    rig.publish(tiny_model())
    rig.start()
    for trained in (tiny_model(rms_norm_eps=2e-6), tiny_model(num_hidden_layers=1)):
        rig.publish(trained)
        rig.engine.update()
        assert_same(rig, trained)
    text = Request([Prompt(0, text="ab")], Sampling(max_tokens=1))
    with pytest.raises(UsageError, match="no tokenizer"):
        rig.engine.generate(text, Asker())
    rig.publish(save_tiny(tmp_path, trained))
    rig.engine.update()
    assert len(rig.engine.generate(text, Asker())[0].prompt_ids) == 2


@pytest.mark.parametrize(
    ("settings", "is_named"),
    [({}, True), ({"use_dora": True, "modules_to_save": ["lm_head"], "target_modules": ["q_proj"]}, False)],
)
def test_an_adapter_loads_onto_its_base_and_updates_in_place(rig, tmp_path, settings, is_named):
    base = save_tiny(tmp_path / "base", tiny_model(dtype=torch.bfloat16))
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | settings)
    trained = peft.get_peft_model(load(base), config)
    served = []
    if not is_named:
        base = base.rename(tmp_path / "moved")
    for step in range(3):
        nudge(trained, step).save_pretrained(folder := tmp_path / f"step-{step}", save_embedding_layers=False)
        rig.publish(folder)
        if not is_named and not step:
            with pytest.raises(EngineError, match="give it with --base"):
                rig.start()
            with pytest.raises(EngineError, match="does not fit the base"):
                rig.start(str(save_tiny(tmp_path / "other", tiny_model(num_hidden_layers=1))))
        rig.engine.update() if step else rig.start(None if is_named else str(base))
        fresh = peft.PeftModel.from_pretrained(load(base), folder)
        with torch.no_grad():
            assert torch.equal(rig.model()(TOKENS).logits, fresh(TOKENS).logits)
        served.append(rig.model())
    assert served[0] is served[2]
    assert rig.engine.generate(Request([Prompt(0, text="ab")], Sampling(max_tokens=3)), Asker())[0].text


def test_versions_that_it_cannot_run_are_clear_errors(rig, tmp_path):
    state = tiny_model().state_dict()
    config = json.loads(tiny_model().config.to_json_string())

    def files(**changes):
        return {"config.json": json.dumps(config | changes).encode()}

    code = {"mine.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()}
    packed = {"lm_head.qweight": torch.ones(8, 8, dtype=torch.int32)}
    eight_bits = {"lm_head.weight": state["lm_head.weight"].to(torch.float8_e4m3fn)}
    for weights, side_files, cause in [
        (state, {}, "no config.json"),
        (state | packed, files(quantization_config={"quant_method": "gptq"}), "quantised"),
        (state | eight_bits, files(), "quantised"),
        (transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), {}, "not a causal"),
        (transformers.LlamaForSequenceClassification(tiny_model().config), {}, "not those of a LlamaForCausalLM"),
        (state, files(num_hidden_layers=1), "is not expected"),
        (state, files(intermediate_size=8), "another shape"),
        (state, files(model_type="mine", auto_map={"AutoConfig": "mine.Config"}) | code, "own code"),
    ]:
        rig.publish(weights, files=side_files)
        with pytest.raises(EngineError, match=cause):
            rig.start()
    assert not (tmp_path / "ran").exists()
    rig.publish(state, files=files(_attn_implementation="absent", attn_implementation="absent"))
    rig.start()
    assert_same(rig, tiny_model())


def test_after_a_failed_update_it_answers_nobody_until_reloaded(rig, monkeypatch):
    def half_written(self, live, *_):
        live.tensors[live.structure.numbers["lm_head.weight"]].zero_()
        raise RuntimeError("out of memory")

    rig.publish(trained := tiny_model())
    rig.start()
    rig.publish(nudge(trained, 0))
    with monkeypatch.context() as patch:
        patch.setattr(ModelWriter, "write", half_written)
        with pytest.raises(EngineError, match="out of memory"):
            rig.engine.update()
    with pytest.raises(NotReadyError):
        rig.engine.generate(REQUEST, Asker())
    with openai.OpenAI(base_url=rig.engine.http_server.url, api_key="none", max_retries=0) as client:
        for ask in (client.models.list, lambda: client.completions.create(model="m", prompt=[5])):
            with pytest.raises(openai.InternalServerError, match="503"):
                ask()
        version = rig.engine.reload().version
        assert client.completions.create(model="m", prompt=[5]).weight_version == version
    assert_same(rig, trained)


def test_only_the_default_port_gives_way(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_ADDRESS", address := taken.getsockname())
        with pytest.raises(UsageError, match="in use"):
            BuiltInEngine(f"127.0.0.1:{address[1]}", None, "cpu")
        engine = BuiltInEngine(None, None, "cpu")
        engine.close()
    assert f"port {address[1]} is taken" in engine.http_server.description
    assert f":{address[1]}/" not in engine.http_server.url


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("8000", None, None), "HOST:PORT"),
        (("127.0.0.1:70000", None, None), "HOST:PORT"),
        (("none", "", None), "key is empty"),
        (("none", None, "abacus"), "--device abacus"),
        (("none", None, "cuda:99"), "--device cuda:99"),
        (("none", None, "meta"), "--device meta"),
    ],
)
def test_bad_flags(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        BuiltInEngine(*arguments)
