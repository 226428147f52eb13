"""The parts of the vLLM integration that do not import vLLM. test_live.py runs the real one."""

import importlib.util
import json
import os
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import p2psync
from p2psync.cli.handlers.engine_choice import choose_engine
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change, find_change
from p2psync.codec.dtypes import layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import FILE, Entry, Table
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.engine import RestartNeeded, ServeContext
from p2psync.integrations.vllm import launch, messages, plugin_env
from p2psync.integrations.vllm.command import VllmCommand
from p2psync.integrations.vllm.engine import VllmEngine
from p2psync.integrations.vllm.placement import NotPlainError, Placement
from p2psync.integrations.vllm.plugins import register_transfer
from p2psync.integrations.vllm.version_checks import VllmVersion, find_rounded
from p2psync.protocol.records import Position
from p2psync.tensors import device
from p2psync.tensors.views import as_integers, bytes_of
from p2psync.tensors.writing.fused import SparseChanges
from tests.integrations.serving.test_shared_lease import lease_of_ones, sharing
from tests.support.device_watch import DeviceWatch
from tests.support.device_weights import SCRATCH_BYTES, SLAB_BYTES, changed

SETUP = messages.VllmSettings(1, 1, False, 1, "bfloat16", None, None, "processed_logprobs")
OURS = "[vllm.general_plugins]\np2psync = a:b\n[vllm.endpoint_plugins]\np2psync = a:c\n"
THEIRS = "[console_scripts]\nvllm = vllm.entrypoints.cli.main:main\n[vllm.platform_plugins]\nother = a:b\n"


class Sharded(torch.nn.Module):
    """The second of two workers: a fused layer, split rows, split columns, a transpose, and padding."""

    def __init__(self, checkpoint):
        super().__init__()
        for name, shape in {"fused": (10, 8), "columns": (6, 4), "turned": (8, 6), "padded": (9,)}.items():
            self.register_parameter(name, torch.nn.Parameter(torch.ones(shape, dtype=torch.bfloat16), False))
        self.load_weights(checkpoint.items())

    def load_weights(self, weights):
        found = dict(weights)
        self.fused.data[:3].copy_(found["q"].narrow(0, 3, 3))
        self.fused.data[3:9].copy_(found["k"])
        self.columns.data.copy_(found["k"].narrow(1, 4, 4))
        self.turned.data.copy_(found["v"].t())
        self.padded[:4].data.copy_(found["q"].view(-1)[1:13:3])
        self.padded[4:].data.fill_(0)


def random_checkpoint():
    return {name: torch.randn(6, 8).bfloat16() for name in ("q", "k", "v", "unused")}


def bits(model):
    return [as_integers(parameter).tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_placement_writes_what_the_loader_would(is_sparse):
    model = Sharded(checkpoint := random_checkpoint())
    placement = Placement(model, model.load_weights, checkpoint)
    assert "unused" not in placement
    for _ in range(20):
        for name in ("q", "k", "v"):
            indices, values = torch.randperm(48)[:10], torch.randint(-200, 0, [10]).short()  # many are NaN
            as_integers(checkpoint[name]).view(-1)[indices] = values
            changes = ChangeBatch.of({0: Change(indices.numpy().astype(np.uint32), values.numpy())})
            sparse = [SparseChanges(changes.rows(), np.array([0]), np.array([96]))]
            placement.write({name: sparse if is_sparse else checkpoint[name]}, threads=2)
        assert bits(model) == bits(Sharded(checkpoint))
    model.turned.data = model.turned.data.clone()
    assert not placement.is_valid()


@pytest.mark.parametrize("share", [0.1, 1])
def test_a_large_head_is_written_in_bounded_memory_with_few_waits(monkeypatch, share):
    monkeypatch.setattr(device, "SLAB_BYTES", SLAB_BYTES)
    old = torch.zeros(10 * 1024, 1024, dtype=torch.bfloat16)
    new = changed(old, share)
    model = torch.nn.Linear(512, len(old), bias=False, dtype=torch.bfloat16)  # this worker has half of the columns
    model.weight.data.zero_()
    placement = Placement(model, lambda given: model.weight.data.copy_(dict(given)["w"][:, 512:]), {"w": old})
    pairs = zip(*(bytes_of(each).reshape(-1, SEGMENT_BYTES) for each in (old, new)), strict=True)
    changes = ChangeBatch.of({index: find_change(*pair, layout_of("BF16")) for index, pair in enumerate(pairs)})
    bytes_of_new = bytes_of(new)
    starts = np.arange(0, old.nbytes, SEGMENT_BYTES)
    sparse = [SparseChanges(changes.rows(), starts, np.full(len(starts), SEGMENT_BYTES))]
    with DeviceWatch() as watch:
        on_host = device.from_numpy(bytes_of_new).view(new.dtype).view(new.shape)
        placement.write({"w": sparse if share < 1 else on_host}, threads=2)
    assert torch.equal(as_integers(model.weight), as_integers(new[:, 512:]))
    assert 0 < watch.peak_bytes < SCRATCH_BYTES / 2
    assert len(watch.waits) <= old.nbytes // SLAB_BYTES


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda held, given: held.copy_(given + 0), "goes through"),
        (lambda held, given: held.copy_(given).mul_(2), "goes through"),
        (lambda held, given: held.copy_(given[0]), "cast or repeated"),
        (lambda held, given: held.copy_(given[0].expand(4, 4)), "overlapping"),
        (lambda held, given: held.copy_(given.t()), "altered after"),
        (lambda held, given: None, "not copied"),
    ],
)
def test_a_loader_that_does_more_than_copy_has_no_placement_and_changes_nothing(load, reason):
    model = torch.nn.Linear(4, 4, bias=False)
    given = model.weight.detach().clone()
    with pytest.raises(NotPlainError, match=reason):
        Placement(model, lambda weights: load(model.weight.data, dict(weights)["w"]), {"w": given})
    assert torch.equal(model.weight, given)


def version(tensors=None, ties=None, config_name="config.json", **config):
    content = json.dumps(config).encode()
    entries = [Entry(name, *form) for name, form in (tensors or {"w": ("BF16", (4, 4))}).items()]
    table = Table([*entries, Entry(config_name, FILE, (len(content),))], ties)
    weights = SimpleNamespace(table=table, read_whole=lambda entry: memoryview(content))
    checksums = {entry: number for number, entry in enumerate(table.entries)}
    lease = SimpleNamespace(weights=weights, position=Position(1, 1, 2), checksums=checksums)
    model = VllmVersion(lease)
    model.lease = lease
    return model


def adapter(dtype="BF16", layer="one", width=8, **config):
    names = {"one.lora_B": (8, 2), f"{layer}.lora_A": (2, width)}
    tensors = {f"base_model.model.{name}.weight": (dtype, shape) for name, shape in names.items()}
    return version(tensors, config_name="adapter_config.json", **config)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (version({"w": ("F32", (4, 4))}), {}, "round version 2 from float32 to bfloat16: give vLLM --dtype float32"),
        (version(), {"dtype": "float16"}, "from bfloat16 to float16"),
        (adapter("F32"), {"adapter_dtype": "bfloat16"}, "bfloat16: publish with dtype='bfloat16'"),
        (version(), {"quantization": "fp8"}, "would quantise"),
        (version({"w": ("F8_E4M3", (4, 4))}, quantization_config={}), {"requantises_fp8": True}, "fp8 weights again"),
        (version({"embed": ("BF16", (4, 4))}, quantization_config={}), {"dtype": "float16"}, "would round"),
    ],
)
def test_a_setup_that_would_not_serve_the_trainers_weights_is_refused(model, changes, message):
    with pytest.raises(EngineError, match=message):
        model.check_precision(replace(SETUP, **changes))


def test_fp8_with_one_scale_for_a_layer_that_vllm_joins_is_refused():
    layer = {"q_proj.weight": ("F8_E4M3", (4, 4))}
    version(layer | {"q_proj.weight_scale": ("F32", (4, 1))})
    version(layer | {"q_proj.weight_scale_inv": ("F32", (1, 1))}, quantization_config={"weight_block_size": [128, 128]})
    with pytest.raises(EngineError, match=r"quantise 'q_proj.weight' again.*quantize='fp8'"):
        version(layer | {"q_proj.weight_scale": ("F32", (1,))})


@pytest.mark.parametrize("width", [2, 3, 4])  # at 2 and at 4, one of the two tensors is square
def test_experts_that_vllm_would_transpose_wrongly_are_refused(width):
    def experts(gate_up, down):
        tensors = {"mlp.experts.gate_up_proj": ("BF16", (8, *gate_up)), "mlp.experts.down_proj": ("BF16", (8, *down))}
        return version(tensors, model_type="qwen3_vl_moe", text_config={"hidden_size": 4})

    experts((4, 2 * width), (width, 4))
    with pytest.raises(EngineError, match="would misread"):
        experts((2 * width, 4), (4, width))


def test_one_fp32_parameter_does_not_excuse_the_rounding_of_another():
    held = {"mlp.gate.correction": "float32", "norm.weight": "bfloat16"}
    assert find_rounded({"moe.correction": Entry("moe.correction", "F32", (2,))}, held, "bfloat16") == {}
    assert "norm.weight" in find_rounded({"norm.weight": Entry("norm.weight", "F32", (2,))}, held, "bfloat16")


def test_an_exact_setup_is_taken():
    version().check_precision(replace(SETUP, dtype="float32", logprobs_mode="raw_logprobs"))
    version(quantization_config={}).check_precision(replace(SETUP, quantization="fp8"))
    adapter().check_precision(replace(SETUP, quantization="bitsandbytes"))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (version({"w": ("BF16", (4, 5))}, rope_theta=1), r"'w' is BF16 \[4, 5\]"),
        (version({"w": ("F16", (4, 4))}, rope_theta=1), "'w' is F16"),
        (version(rope_theta=2), "'rope_theta' in config.json is 2, not 1"),
        (adapter(), "is an adapter"),
    ],
)
def test_another_architecture_needs_a_restart(later, message):
    same = version(rope_theta=1, use_cache=False, pad_token_id=3)
    version(rope_theta=1).check_successor(same, same.lease)
    with pytest.raises(RestartNeeded, match=message):
        version(rope_theta=1).check_successor(later, later.lease)


def test_vllm_is_given_the_names_that_it_started_with():
    form = ("BF16", (4, 4))
    tied = version({"w": form}, {"head": "w"})
    alone = version()
    apart = version({"w": form, "head": form})
    assert tied.names_in(alone) == {"w": "w", "head": "w"}
    assert tied.names_in(apart) == {"w": "w", "head": "head"}
    assert alone.names_in(tied) == {"w": "w"}
    with pytest.raises(EngineError, match="but they differ"):
        version({"w": form, "lm_head.weight": form}, tie_word_embeddings=True)
    with pytest.raises(EngineError, match=r"has no config\.json"):
        version(config_name="params.json")


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_whose_start_altered_its_base_is_refused_as_the_versions_fault(start):
    with pytest.raises(EngineError, match="altered its base") as refusal:
        adapter(init_lora_weights=start)
    assert not isinstance(refusal.value, UsageError)


def test_an_adapter_must_fit_its_base():
    base = Table([Entry("one.weight", "BF16", (8, 8))])
    adapter().check_base(base, "base")
    with pytest.raises(EngineError, match=r"its layer is BF16 \[8, 8\]"):
        adapter(width=4).check_base(base, "base")
    with pytest.raises(EngineError, match="no such layer"):
        adapter(layer="two").check_base(base, "base")
    later = adapter(base_model_name_or_path="b")
    with pytest.raises(RestartNeeded, match="base_model_name_or_path"):
        adapter(base_model_name_or_path="a").check_successor(later, later.lease)


def test_the_users_flags_stand():
    command = launch.with_flags(
        VllmCommand(["vllm", "--served_model_name=mine", "--host=::1"]), launch.flags_for(False, 20)
    )
    assert command[:3] == ["vllm", "--served_model_name=mine", "--host=::1"]
    assert command[3:] == ["--api-server-count", "1", "--enable-lora", "--max-lora-rank", "32"]
    for flag in ("--weight-transfer-config.backend=nccl", "--grpc"):
        with pytest.raises(UsageError, match="out of vLLM's command"):
            VllmEngine(["vllm", "serve", "{model}", flag])


def environment_with(folder, **distributions):
    """Only the records of installation, which is all that is looked at."""
    venv.create(folder, symlinks=True)
    for name, (number, points) in distributions.items():
        (record := next(folder.glob("lib/*/site-packages")) / f"{name}-{number}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
        (record / "entry_points.txt").write_text(points)
    (script := folder / "bin" / "vllm").write_text(f"#!{folder}/bin/python\n")
    script.chmod(0o755)
    return [str(script), "serve", "{model}"]


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ({}, "vLLM is not installed"),
        ({"vllm": ("0.31.2", THEIRS)}, "has vLLM 0.31.2, and p2psync supports 0.32 to 0.36"),
        ({"vllm": ("0.33.0+cu130", THEIRS)}, "has no p2psync"),
        ({"vllm": ("0.33.0", THEIRS), "p2psync": ("0.0.1", OURS)}, "has p2psync 0.0.1"),
    ],
)
def test_an_unfit_environment_is_refused_before_anything_starts(tmp_path, installed, message):
    with pytest.raises(UsageError, match=message):
        VllmEngine(environment_with(tmp_path, **installed))


def test_other_plugins_stay_on(tmp_path, monkeypatch):
    command = environment_with(tmp_path, vllm=("0.33.0", THEIRS), p2psync=(p2psync.__version__, OURS))
    found = launch.survey(command)
    assert found == launch.survey(["env", "A=1", str(tmp_path / "bin/python"), "-m", "vllm.entrypoints.openai"])
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert launch.environment(found)["VLLM_PLUGINS"] == "other,p2psync"
    monkeypatch.setenv("VLLM_PLUGINS", "chosen")
    assert launch.environment(found)["VLLM_PLUGINS"] == "chosen,p2psync"


def test_an_empty_api_key_is_refused_since_vllm_would_ask_for_none(tmp_path):
    command = environment_with(tmp_path, vllm=("0.33.0", THEIRS), p2psync=(p2psync.__version__, OURS))
    with pytest.raises(UsageError, match="key is empty"):
        VllmEngine(command, "")


@pytest.mark.integrations
def test_the_api_key_is_in_vllms_environment_and_not_in_its_command(nodes, monkeypatch):
    command = environment_with(nodes.folder / "env", vllm=("0.33.0", THEIRS), p2psync=(p2psync.__version__, OURS))
    with open(command[0], "a") as script:
        script.write("import json, os, sys\njson.dump([os.environ.get('VLLM_API_KEY'), sys.argv], open('seen', 'w'))")
    monkeypatch.chdir(nodes.folder)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    publisher = nodes.publisher(files={"config.json": b"{}"})
    publisher.wait(publisher.publish({"w": torch.ones(2).bfloat16()}), nodes=0)
    for key in ("a secret", None):
        with closing(choose_engine(command, None, key, None)) as engine, pytest.raises(EngineError, match="status 0"):
            engine.start(ServeContext(publisher._session, None, None, False, print))
        seen, words = json.loads(Path("seen").read_text())
        assert seen == key and "a secret" not in " ".join(words)  # other users can read a command line


def test_the_plugins_import_and_touch_nothing_outside_serve():
    program = (
        "import asyncio, sys; from p2psync.integrations.vllm.plugins import Endpoint, register_transfer;"
        "register_transfer(); Endpoint().attach_router(None); asyncio.run(Endpoint().init_state(None, None, None));"
        "assert not {'vllm', 'torch', 'numba'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != plugin_env.SECRET_VARIABLE}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.fixture
def transfer(monkeypatch):
    """The module, on bare stand-ins for what it imports from vLLM. It is left out of `sys.modules`."""
    bases = {
        "WeightTransferEngine": type("Engine", (SimpleNamespace,), {}),
        "WeightTransferInitInfo": object,
        "WeightTransferUpdateInfo": object,
    }
    reloading = dict.fromkeys(["initialize_layerwise_reload", "finalize_layerwise_reload"], lambda *_: None)
    reload = SimpleNamespace(layerwise=SimpleNamespace(**reloading), sanitize=None)
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.base", SimpleNamespace(**bases))
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.reload", reload)
    for name in ("reloading", "first_parameters"):
        monkeypatch.setitem(sys.modules, f"p2psync.integrations.vllm.worker.{name}", None)  # so that it is undone
        del sys.modules[f"p2psync.integrations.vllm.worker.{name}"]
    spec = importlib.util.find_spec("p2psync.integrations.vllm.worker.weight_transfer")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_class_that_is_registered_with_vllm_exists(transfer, monkeypatch):
    factory = mock.Mock()
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.factory", factory)
    monkeypatch.setenv(plugin_env.SECRET_VARIABLE, "secret")
    register_transfer()
    _, module, name = factory.WeightTransferEngineFactory.register_engine.call_args.args
    assert module == transfer.__name__ and hasattr(transfer, name)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(4), False)

    def load_weights(self, weights):
        self.w.data.copy_(dict(weights)["w"])


class Hooked(Plain):
    def process_weights_after_loading(self):
        self.doubled = 2 * self.w


@pytest.mark.parametrize(
    ("kind", "error", "held"),
    [(Plain, None, 1), (Hooked, "Hooked derives tensors from its weights only as it starts", 0)],
)
def test_a_model_with_a_start_up_hook_is_refused_untouched(transfer, tmp_path, monkeypatch, kind, error, held):
    config = SimpleNamespace(quantization=None, dtype=torch.float32)
    worker = transfer.SwarmTransferEngine(model=kind(), model_config=config, device=torch.device("cpu"))
    task = messages.WorkerTask("dense", {"w": "w"})
    with sharing(tmp_path, monkeypatch, "vLLM") as shared, shared.offering(lease_of_ones(tmp_path), task) as loan:
        worker.receive_weights(None)
    assert [outcome.error for outcome in loan.outcomes] == [error]
    assert worker.model.w.tolist() == [held] * 4


@pytest.mark.integrations
def test_damage_in_the_nodes_memory_is_found_before_vllm_reads_it(nodes):
    publisher = nodes.publisher()
    publisher.wait(publisher.publish({"w": torch.arange(600_001, dtype=torch.float32)}), nodes=0)
    session = publisher._session
    with session.lease() as lease:
        session.check_copy(lease)
        lease.weights.file.write(2_000_000, b"damage")
        with pytest.raises(p2psync.NotReadyError, match="'w' is damaged"):
            session.check_copy(lease)
