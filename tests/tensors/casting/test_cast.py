"""A cast against `from_pretrained(dtype=...)` itself, and receivers that hold its fp32 tensors in bf16."""

import json
import mmap
import sys
import warnings
from contextlib import closing, suppress
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers.core_model_loading import revert_weight_conversion

import p2psync
from p2psync.cli.profile.run import run_profile
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.manifest import hash_segment
from p2psync.integrations.peft import publish as publish_peft
from p2psync.store.assembly import find_segment
from p2psync.tensors import device
from p2psync.tensors.huggingface import architecture, empty_model
from p2psync.tensors.tensor_source import TensorSource
from tests.support.architectures import ROUTER, ROUTER_BIAS, SETTINGS, tiny
from tests.support.processes import LOOPBACK, PATIENCE, eventually
from tests.support.ranks import Job
from tests.support.weights import assert_same

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def swarm(module_nodes):
    module_nodes.follower = module_nodes.subscriber(module_nodes.publisher().invite)
    return module_nodes


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny().save_pretrained(folder := tmp_path_factory.mktemp("deepseek"))
    return folder


def send(swarm, weights, dtype="bfloat16", **options):
    swarm.follower.wait(swarm.publisher(dtype=dtype, **options).publish(weights), PATIENCE)
    return swarm.follower.state_dict()


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def as_saved(model):
    return revert_weight_conversion(model, model.state_dict())


def config_of(folder, **changes):
    return {"config.json": json.dumps(json.loads((folder / "config.json").read_text()) | changes).encode()}


@pytest.mark.filterwarnings("error:.*keep_dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", SETTINGS)
def test_every_route_gives_the_dtypes_of_from_pretrained(swarm, tmp_path, name, dtype):
    model = tiny(name)
    model.save_pretrained(masters := tmp_path / "masters")
    oracle = type(model).from_pretrained(masters, dtype=dtype)
    oracle.save_pretrained(tmp_path / "oracle")
    checkpoint = load_file(tmp_path / "oracle/model.safetensors")
    files = config_of(masters)
    assert_same(send(swarm, model, dtype), as_saved(oracle))
    assert_same(send(swarm, model.state_dict(), dtype, files=files), as_saved(oracle))
    assert_same(send(swarm, iter(model.state_dict().items()), dtype, files=files), as_saved(oracle))
    assert_same(send(swarm, masters / "model.safetensors", dtype, files=files), checkpoint)
    assert_same(send(swarm, masters, dtype), checkpoint)
    swarm.follower.save(tmp_path / "received")
    assert_same(type(model).from_pretrained(tmp_path / "received").state_dict(), oracle.state_dict())


def test_a_model_is_found_inside_wrappers_and_other_modules(swarm, saved):
    class WithValueHead(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = torch.nn.DataParallel(tiny())
            self.gate = torch.nn.Linear(4, 1, bias=False)

    model = WithValueHead()
    layers = model.policy.module.model.layers
    layers[1].mlp.gate = checkpoint_wrapper(layers[1].mlp.gate)
    expected = {f"policy.{name}": tensor for name, tensor in loaded(saved).state_dict().items()}
    assert_same(send(swarm, model), expected | {"gate.weight": model.gate.weight.bfloat16()})


def test_a_narrow_router_is_widened_and_a_live_buffer_is_not(swarm):
    model = tiny().bfloat16()
    assert_same(send(swarm, model), as_saved(model) | {ROUTER: model.state_dict()[ROUTER].float()})


def test_a_layer_that_only_the_checkpoint_has_follows_the_architectures_patterns(swarm, saved):
    extra = {"model.layers.61.mlp.gate.weight": torch.rand(4, 64), "model.layers.61.norm.weight": torch.rand(64)}
    received = send(swarm, extra, files=config_of(saved, architectures=None))
    assert [received[name].dtype for name in extra] == [torch.float32, torch.bfloat16]


def test_transformers_is_asked_once_and_leaves_the_process_as_it_was(swarm, monkeypatch):
    model = tiny()
    publisher = swarm.publisher(dtype="bfloat16")
    architecture.architecture_of.cache_clear()
    monkeypatch.setattr(empty_model, "build", build := mock.Mock(wraps=empty_model.build))
    monkeypatch.setattr(torch, "set_default_dtype", set_default := mock.Mock())
    random_state = torch.get_rng_state()
    for _ in range(3):
        publisher.publish(model)
    assert build.call_count == 1
    assert not set_default.called
    assert torch.equal(torch.get_rng_state(), random_state)


def findings(publisher, weights):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            publisher.publish(weights)
    return [str(each.message) for each in caught if "keep_dtype" in str(each.message)]


def test_remote_code_is_not_run_and_the_user_is_told_once(swarm, saved, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((saved / "model.safetensors").read_bytes())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    unknown = config_of(saved, auto_map=auto_map, architectures=["Own"], model_type="own")
    (tmp_path / "config.json").write_bytes(unknown["config.json"])
    (said,) = findings(swarm.publisher(dtype="bfloat16"), tmp_path)
    assert "no architecture ['Own']" in said
    # Published checkpoints often name their own code for an architecture that Transformers has too.
    known = config_of(saved, auto_map=auto_map, attn_implementation="someone/kernel")
    (tmp_path / "config.json").write_bytes(known["config.json"])
    assert send(swarm, tmp_path)[ROUTER].dtype == torch.float32
    assert not (tmp_path / "ran").exists()


def test_a_config_that_cannot_be_built_still_spares_what_its_class_names(swarm, saved):
    with pytest.warns(UserWarning, match="cannot build the model.*keep_dtype"):
        received = send(swarm, {ROUTER: torch.rand(4, 64), "w": torch.rand(4)}, files=config_of(saved, hidden_act="?"))
    assert (received[ROUTER].dtype, received["w"].dtype) == (torch.float32, torch.bfloat16)


def test_without_transformers_the_user_is_told_once(swarm, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, empty_model.__name__)
    monkeypatch.delattr("p2psync.tensors.huggingface.empty_model")
    publisher = swarm.publisher(dtype="bfloat16", files=config_of(saved, unasked=True))
    (said,) = findings(publisher, {ROUTER: torch.rand(4, 64)})
    assert "Transformers is not installed" in said


@pytest.mark.filterwarnings("ignore:.*keep_dtype")
def test_a_class_of_the_users_own_says_what_it_keeps(swarm):
    class Homemade(transformers.PreTrainedModel):
        _keep_in_fp32_modules_strict = ("router",)

        def __init__(self):
            super().__init__(transformers.PreTrainedConfig(architectures=["Homemade"]))
            self.router = torch.nn.Linear(4, 2, bias=False)
            self.expert = torch.nn.Linear(4, 8, bias=False)
            self.post_init()

    model = Homemade()
    assert_same(send(swarm, model), model.state_dict() | {"expert.weight": model.expert.weight.bfloat16()})
    swarm.follower.apply(served := Homemade().bfloat16())
    assert_same(served.state_dict(), model.bfloat16().state_dict())


def test_a_base_in_fp32_has_every_segment_of_the_cast_model(swarm, saved):
    version = TensorSource(send(swarm, saved))
    base = open_checkpoint(saved)
    for index, segment in enumerate(version.table.segments):
        assert find_segment([base], segment, hash_segment(version.read(index))) is not None


def test_profile_casts_as_publish_does(swarm, saved, capsys):
    send(swarm, saved, keep_dtype="*norm*")
    run_profile([str(saved)] * 2, "bfloat16", 30.0, True, None, 1, ["*norm*"])
    (step,) = json.loads(capsys.readouterr().out)["steps"]
    assert step["dense_bytes"] == swarm.follower.status()["patch"]["dense_bytes"]


def nudge(model):
    for tensor in model.state_dict().values():
        tensor.view(-1)[::50] += 0.01


def in_bf16(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_model_all_in_bf16_takes_the_router_rounded_and_says_so_once(swarm, caplog, monkeypatch, is_on_device):
    monkeypatch.setattr(device, "is_on_device", lambda tensor: is_on_device)
    trainer = tiny()
    served = tiny(seed=1).bfloat16()
    router = served.get_parameter(ROUTER)
    for step in range(3):
        nudge(trainer)
        seen = router._version
        assert send(swarm, trainer, files={"step.txt": b"." * step})[ROUTER].dtype == torch.float32
        swarm.follower.apply(served)
        assert_same(served.state_dict(), in_bf16(trainer.state_dict()))
        assert router._version > seen
    seen = router._version
    served.get_buffer(ROUTER_BIAS)[0] += 1
    swarm.follower.apply(served)
    assert_same(served.state_dict(), in_bf16(trainer.state_dict()))
    assert router._version == seen
    assert caplog.text.count("they are rounded") == 1


def test_no_other_tensor_or_dtype_is_taken_rounded(swarm):
    exact = send(swarm, tiny(), keep_dtype="model.norm.weight")
    for name, dtype in [("model.norm.weight", torch.bfloat16), (ROUTER, torch.float16)]:
        model = {key: torch.zeros_like(tensor) for key, tensor in (exact | {name: exact[name].to(dtype)}).items()}
        with pytest.raises(p2psync.MismatchError, match=name):
            swarm.follower.apply(model)
        assert not any(tensor.any() for tensor in model.values())
    exact = send(swarm, tiny(), dtype=None)
    with pytest.raises(p2psync.MismatchError, match=ROUTER):
        swarm.follower.apply(exact | {ROUTER: exact[ROUTER].bfloat16()})


def test_damage_in_the_nodes_memory_is_not_rounded_into_a_model(swarm):
    exact = send(swarm, tiny())
    with swarm.follower._session.lease() as lease:
        table = lease.weights.table
        mmap.mmap(lease.weights.file.descriptor, table.padded_size)[table.offsets[table.tensors[ROUTER]] + 3] ^= 1
    model = in_bf16(exact)
    with pytest.raises(p2psync.NodeError, match="fails its checksum"):
        swarm.follower.apply(model)
    assert_same(model, in_bf16(exact))

    def is_mended():
        with suppress(p2psync.NodeError, p2psync.NotReadyError):
            return swarm.follower.apply(model)

    eventually(is_mended)


def test_a_merged_adapter_keeps_the_router(swarm, saved):
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["o_proj"]))  # which starts as no change
    swarm.follower.wait(publish_peft(swarm.publisher(dtype="bfloat16"), model), PATIENCE)
    assert_same(swarm.follower.state_dict(), as_saved(loaded(saved)))


def each_publishes_and_fills_shards(folder):
    def sharded(model):
        for layer in model.model.layers:
            fully_shard(layer)
        return fully_shard(model)

    trainer = sharded(tiny())
    served = sharded(tiny(seed=1).bfloat16())
    expected = loaded(folder).state_dict()
    files = config_of(folder) if dist.get_rank() == 0 else None  # only the first rank's count
    with (
        p2psync.Publisher("trainer", LOOPBACK, dtype="bfloat16", files=files, linger=0) as publisher,
        p2psync.Subscriber(publisher.invite, f"worker-{dist.get_rank()}", LOOPBACK) as subscriber,
    ):
        for weights in (trainer, trainer.state_dict(), iter(trainer.state_dict().items())):
            subscriber.wait(publisher.publish(weights), PATIENCE)
            assert_same(subscriber.state_dict(), as_saved(loaded(folder)))
            served.get_parameter(ROUTER).detach().zero_()
            subscriber.apply(served)
            state = served.state_dict()
            whole = {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()}
            assert_same(whole, in_bf16(expected))
        dist.barrier()


def test_ranks_cast_alike_and_fill_their_shards_rounded(saved, tmp_path):
    with closing(Job(tmp_path, 2)) as job:
        job.run(each_publishes_and_fills_shards, saved)
