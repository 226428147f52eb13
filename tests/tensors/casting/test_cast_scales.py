"""What a cast does with no help from Transformers: scales, checkpoints read by segment, and the config's dtype."""

import json
from contextlib import closing
from itertools import permutations

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.client.cast_checkpoint import CastCheckpoint
from p2psync.client.publishing.submit_changes import ChangeSubmitter
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.tensor_source import TensorSource
from tests.support.processes import PATIENCE, Nodes
from tests.support.weights import assert_same, clone

FP8 = torch.float8_e4m3fn
FORMATS = {  # a layer's quantised weights, and its floats
    "fp8_block": ("weight", FP8, ["weight_scale_inv", "activation_scale"]),
    "fp8_channel": ("weight", FP8, ["weight_scale", "input_scale", "k_scale", "v_scale", "input_scale_ub"]),
    "fp8_bare": ("weight", FP8, ["scale"]),
    "experts": ("gate_up_proj", FP8, ["gate_up_proj_scale_inv", "down_proj_scale"]),
    "compressed": ("weight_packed", torch.int32, ["weight_scale", "weight_zero_point", "weight_global_scale"]),
    "nvfp4": ("weight", torch.uint8, ["weight_scale_2", "pre_quant_scale"]),
    "gptq": ("qweight", torch.int32, ["scales"]),
    "bnb_4bit": ("weight", torch.uint8, ["weight.absmax", "weight.quant_map", "weight.nested_absmax"]),
    "bnb_8bit": ("weight", torch.int8, ["SCB"]),
    "hqq": ("W_q", torch.uint8, ["scale", "zero"]),
    "quanto": ("weight._data", torch.int8, ["weight._scale"]),
}


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with closing(Nodes(tmp_path_factory.mktemp("casts"))) as nodes:
        nodes.follower = nodes.subscriber(nodes.publisher().invite)
        yield nodes


def send(swarm, weights, **options):
    swarm.follower.wait(swarm.publisher(**options).publish(weights), PATIENCE)
    return swarm.follower.state_dict()


def quantised():
    """What must stay as it is, with each scale before its weights, and what must be cast."""
    spared = {}
    for layer, (weight, dtype, scales) in FORMATS.items():
        spared |= {f"{layer}.{scale}": torch.rand(4, 2) for scale in scales}
        spared[f"{layer}.{weight}"] = torch.randint(100, (4, 8)).to(dtype)
    spared["gptq.scales"] = spared["gptq.scales"].half()
    ordinary = ["gptq.bias", "norm.scale", "block.layer_scale", "logit_scale", "upscale.weight"]
    return spared, {name: torch.rand(4) for name in ordinary} | {"embed.weight": torch.rand(64, 8)}


def as_module(state):
    root = torch.nn.Module()
    for name, tensor in state.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(tensor, requires_grad=False))
    return root


def refilled(state):
    """A generator that spoils each tensor once it is asked for the next."""
    for name, tensor in clone(state).items():
        yield name, tensor
        tensor.zero_()


@pytest.mark.parametrize("route", ["mapping", "generator", "module", "file"])
def test_quantisation_scales_are_never_cast(swarm, tmp_path, route):
    spared, ordinary = quantised()
    if route == "module":  # where `weight` cannot be both a parameter and a layer
        del spared["bnb_4bit.weight"]
    state = spared | ordinary
    save_file(state, file := tmp_path / "model.safetensors")
    routes = {"mapping": dict, "generator": refilled, "module": as_module, "file": lambda _: file}
    received = send(swarm, routes[route](state), dtype="bfloat16")
    assert_same(received, spared | {name: tensor.bfloat16() for name, tensor in ordinary.items()})


def test_a_scale_is_taken_rounded_only_to_the_swarms_dtype_and_a_kept_tensor_never(swarm):
    spared, ordinary = quantised()
    exact = send(swarm, spared | ordinary, dtype="bfloat16", keep_dtype="upscale.*")
    scale = "fp8_channel.weight_scale"
    expected = exact | {scale: exact[scale].bfloat16()}
    swarm.follower.apply(model := {name: torch.zeros_like(tensor) for name, tensor in expected.items()})
    assert_same(model, expected)
    for name, dtype in [(scale, torch.float16), ("upscale.weight", torch.bfloat16)]:
        with pytest.raises(p2psync.MismatchError, match=name):
            swarm.follower.apply(exact | {name: exact[name].to(dtype)})


def test_a_cast_with_no_config_says_so_once(swarm, caplog):
    publisher = swarm.publisher(dtype="bfloat16")
    publisher.publish({"w": torch.rand(4).bfloat16()})
    assert "keep_dtype" not in caplog.text
    for _ in range(2):
        publisher.publish({"w": torch.rand(4)})
    assert caplog.text.count("no config to ask Transformers about") == 1
    assert "keep_dtype" in caplog.text


@pytest.mark.parametrize(("held", "wanted"), list(permutations(TORCH_FLOATS, 2)))
def test_a_checkpoint_is_cast_to_torchs_bits(held, wanted):
    values = torch.randn(600_001, dtype=torch.float64).to(TORCH_FLOATS[held])
    values[-3:] = torch.tensor([float("nan"), float("-inf"), 1 + 2**-8])
    cast = CastCheckpoint(TensorSource({"w": values, "none": values[:0]}), wanted)
    expected = TensorSource({"w": values.to(TORCH_FLOATS[wanted]), "none": values[:0].to(TORCH_FLOATS[wanted])})
    assert cast.table.entries == expected.table.entries
    for index in range(len(cast.table.segments)):
        assert cast.read(index).tobytes() == expected.read(index).tobytes()


def test_names_of_a_checkpoint_stay_tied_only_with_one_dtype(swarm, tmp_path):
    shared = torch.rand(64, 64)
    save_file({name: shared.clone() for name in ("a", "b", "c")}, file := tmp_path / "model.safetensors")
    received = send(swarm, file, dtype="bfloat16", keep_dtype="[bc]")
    assert_same(received, {"a": shared.bfloat16(), "b": shared, "c": shared})
    assert received["b"] is received["c"]


def test_a_checkpoints_size_is_known_before_any_tensor_is_read(swarm, tmp_path, monkeypatch):
    save_file({"w": torch.rand(600_000)}, file := tmp_path / "model.safetensors")
    listed = []

    def submit(submitter, lease, batches, step, threads):
        listed.extend(batch := next(batches))
        assert isinstance(batch, list)
        file.write_bytes(b"")
        listed[0].read(0, 2**20)

    monkeypatch.setattr(ChangeSubmitter, "submit", submit)
    with pytest.raises(p2psync.CheckpointError, match="changed while it was being read"):
        swarm.publisher(dtype="bfloat16").publish(file)
    assert [item.entry.size for item in listed] == [1_200_000]


def test_the_config_states_the_dtype_at_every_depth_but_the_quantisers():
    def config(dtype):
        text = {"model_type": "b", "torch_dtype": dtype, "rope": {"dtype": "float32"}}
        quantiser = {"dtype": "int4", "weight_config": {"dtype": "int4"}}
        return {
            "model_type": "a",
            "thinker_config": {"dtype": dtype, "text_config": text},
            "quantization_config": quantiser,
        }

    restated = stating_dtype(json.dumps(config("float32")).encode(), "BF16")
    assert json.loads(restated) == config("bfloat16") | {"dtype": "bfloat16"}
    for unchanged in (restated + b" ", b"not JSON", b"[1]", b'{"layers": 2}'):
        assert stating_dtype(unchanged, "BF16") == unchanged


def test_the_command_says_so_too_when_it_casts_with_no_config(nodes, tmp_path):
    nodes.publisher(dtype="bfloat16")
    save_file({"w": torch.rand(4)}, tmp_path / "step.safetensors")
    _, stderr = nodes.run("publish", tmp_path / "step.safetensors", "--home", "trainer")
    assert stderr.count("--keep-dtype") == 1
