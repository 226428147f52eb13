"""Checkpoints in the forms that trainers leave them."""

import argparse
import fractions
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

import p2psync
from p2psync import CheckpointError
from p2psync.checkpoint.tensor_names import checkpoint_renames
from p2psync.checkpoint.ties import with_implied_head
from p2psync.checkpoint.writer import write_checkpoint
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.manifest import Manifest, hash_segment
from p2psync.codec.patchfile import PatchReader, write_patch
from p2psync.codec.table import FILE, Entry, Table, describe_misfit
from p2psync.protocol.invite import Invite
from p2psync.tensors.tensor_source import TensorSource
from tests.support.weights import Run, TiedModel, assert_same, clone

pytestmark = pytest.mark.usefixtures("no_fsync")

EMBED = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SHAPES = {EMBED: (300, 64), "model.layers.0.module.weight": (64, 64), "model.norm.weight": (64,)}
STATE = Run(shapes=SHAPES).state()
STATE |= {HEAD: STATE[EMBED]}
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def save(folder, state, shards=1, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"tie_word_embeddings": true}')
    stem, suffix = name.split(".")
    write = (lambda part, path: save_file(clone(part), path)) if suffix == "safetensors" else torch.save
    if shards == 1:
        write(state, folder / name)
        return folder
    places = {key: f"{stem}-{at % shards + 1:05}-of-{shards:05}.{suffix}" for at, key in enumerate(state)}
    for shard in set(places.values()):
        write({key: state[key] for key in state if places[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def root_of(path):
    source = open_checkpoint(path)
    return Manifest(source.table, [hash_segment(source.read(at)) for at in range(len(source.table.segments))]).root


def patch_between(old, new):
    write_patch(open_checkpoint(old), open_checkpoint(new), patch := io.BytesIO(), 1)
    return patch.getvalue()


def renamed(rename):
    return lambda folder: save(folder, {rename(name): tensor for name, tensor in STATE.items()}, shards=2)


def as_torch(wrap):
    return lambda folder: save(folder, wrap(STATE), name="pytorch_model.bin")


def in_the_hub_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for number, path in enumerate(list(save(folder, STATE, shards=2).iterdir())):
        path.rename(blobs / f"{number:040x}")
        path.symlink_to(f"../blobs/{number:040x}")


def among_training_state(folder, name="model.safetensors"):
    save(folder, STATE, name=name)
    for other in [
        *("optimizer.pt", "optimizer.bin", "scheduler.pt", "rng_state_0.pth", "scaler.pt", "random_states_0.pkl"),
        *("optimizer.safetensors", "rng_state.safetensors", "training_args.bin", "trainer_state.json", "train.py"),
        *("global_step9/mp_rank_00_model_states.pt", "pytorch_model_fsdp_0/__0_0.distcp", "optimizer_0/config.json"),
        *("invite", "root.key", ".env", "tokenizer_secrets.json", "best.model", "._model.safetensors", "latest"),
    ]:
        (folder / other).parent.mkdir(exist_ok=True)
        (folder / other).write_text("never sent")


def with_a_stale_index(folder):
    for shard in save(folder, STATE, shards=2).glob("*-of-*"):
        shard.unlink()
    save(folder, STATE)


OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
SETTINGS = {"args": argparse.Namespace(out=Path("run")), "best": np.float64(1), "seeds": np.arange(3)}
FORMS = {
    "beside settings": as_torch(lambda state: {"model": state} | SETTINGS),
    "two shards": lambda folder: save(folder, STATE, shards=2),
    "three shards, backwards": lambda folder: save(folder, dict(reversed(STATE.items())), shards=3),
    "torch, tied": as_torch(dict),
    "torch, saved twice": as_torch(clone),
    "torch, backwards": as_torch(lambda state: dict(reversed(state.items()))),
    "torch, strided": as_torch(lambda state: {name: it.t().contiguous().t() for name, it in state.items()}),
    "torch shards": lambda folder: save(folder, STATE, shards=3, name="pytorch_model.bin"),
    "in model": as_torch(lambda state: {"model": state, "optimizer": OPTIMIZER, "step": 3}),
    "in state_dict": as_torch(lambda state: {"state_dict": state, "model": {"layers": 1}, "rng": torch.ones(2)}),
    "in both": as_torch(lambda state: {"model": {"state_dict": {f"module.{k}": v for k, v in state.items()}}}),
    "ddp": renamed("module.{}".format),
    "compiled": renamed("_orig_mod.{}".format),
    "compiled ddp": renamed("_orig_mod.module.{}".format),
    "ddp compiled": renamed("module._orig_mod.{}".format),
    "compiled layers": renamed(lambda name: "module." + name.replace("layers.0.", "layers.0._orig_mod.")),
    "hub cache": in_the_hub_cache,
    "training state": among_training_state,
    "training state, other name": lambda folder: among_training_state(folder, "policy.safetensors"),
    "stale index": with_a_stale_index,
}


@pytest.mark.filterwarnings("error", "ignore:.*tokenizer_secrets.json is left out")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_root(tmp_path, form):
    clean = save(tmp_path / "clean", STATE)
    other = tmp_path / "mon modèle [1]"
    FORMS[form](other)
    assert root_of(other) == root_of(clean)
    assert not list(PatchReader(io.BytesIO(patch_between(clean, other))).frames())
    write_checkpoint(tmp_path / "out", open_checkpoint(other))
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), STATE)


@pytest.mark.parametrize(
    ("saved", "plain"),
    [
        (["module.a", "b"], ["module.a", "b"]),
        (["a.module.w", "b.module.w"], ["a.module.w", "b.module.w"]),
        (["net.module.a.w", "net.module.b"], ["net.a.w", "net.b"]),
        (["module.module.w", "module.module.module"], ["w", "module"]),
        (["my_module.w", "my_module._orig_mod"], ["my_module.w", "my_module._orig_mod"]),
    ],
)
def test_module_goes_only_where_all_names_have_it(saved, plain):
    assert checkpoint_renames(saved) == dict(zip(saved, plain, strict=True))


@pytest.mark.parametrize(("old_copies", "new_copies"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_tied_weights_cost_the_same_saved_once_or_twice(tmp_path, old_copies, new_copies):
    run = Run(shapes=SHAPES)
    old = run.state()
    new = run.step(1e-5)
    expected = list(PatchReader(io.BytesIO(p2psync.diff(old, new))).frames())
    for name, state, copies in [("old", old, old_copies), ("new", new, new_copies)]:
        save(tmp_path / name, state | ({HEAD: state[EMBED]} if copies == 2 else {}))
    assert list(PatchReader(io.BytesIO(patch_between(tmp_path / "old", tmp_path / "new"))).frames()) == expected


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("write", [save_model, lambda model, path: save_file(clone(model.state_dict()), path)])
def test_tied_weights_reach_a_tied_or_untied_model(tmp_path, write, tied):
    trainer = TiedModel(width=4)
    worker = TiedModel(tied, width=4)
    worker.load_state_dict(trainer.state_dict())
    write(trainer, str(old := tmp_path / "old.safetensors"))
    trainer.embed.weight.data[::9] += 1
    write(trainer, str(new := tmp_path / "new.safetensors"))
    assert open_checkpoint(new).table.ties == {"head.weight": "embed.weight"}
    p2psync.apply(worker, patch_between(old, new))
    assert_same(worker.state_dict(), trainer.state_dict())


def test_only_a_config_implies_a_head_that_was_left_out(tmp_path):
    table = open_checkpoint(save(tmp_path, {name: STATE[name] for name in SHAPES})).table
    untied = TensorSource(clone(STATE)).table
    assert describe_misfit(with_implied_head(table, (tmp_path / "config.json").read_bytes()), untied) is None
    for config in (None, b"[", b'{"tie_word_embeddings": false}'):
        assert describe_misfit(with_implied_head(table, config), untied) == f"tensor {HEAD!r} is not expected"


def test_tensors_that_merely_look_alike_are_not_tied(tmp_path):
    nearly = STATE[EMBED].clone()
    nearly[70, 0] += 1
    alike = {name: torch.zeros(64, 64) for name in "ab"} | {name: torch.arange(2000) for name in "cd"}
    assert open_checkpoint(save(tmp_path, alike | {EMBED: STATE[EMBED], HEAD: nearly})).table.ties == {}


def test_only_the_code_that_the_model_needs_travels(tmp_path):
    files = {
        "config.json": '{"auto_map": {"AutoModel": "owner/name--modeling_x.Model"}}',
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_x.Tokenizer", null]}}',
        "modeling_x.py": "from .layers import Layer\nfrom . import (\n    sampler,\n    secrets,\n)\n",
        "layers.py": "from .modeling_x import Model\nfrom .key_value_cache import Cache\nfrom .ops.fused import f",
        **dict.fromkeys(
            ["sampler.py", "key_value_cache.py", "tokenization_x.py", "spiece.model", "chat_template.jinja"], ""
        ),
    }
    save(tmp_path, STATE)
    for name, text in (files | {"train.py": "", "secrets.py": ""}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "ops").mkdir()
    with pytest.warns(UserWarning, match="is left out") as caught:
        assert set(open_checkpoint(tmp_path).table.files) == set(files)
    assert [Path(str(it.message).partition(" is left")[0]).name for it in caught] == ["ops", "secrets.py"]


def test_every_file_of_a_tokenizer_is_written_out(tmp_path):
    names = ["source.spm", "target.spm", "bpe.codes", "normalizer.json", "tokenizer.model.v3", "params.json"]
    files = {name: f'"{name}"'.encode() for name in [*names, "additional_chat_templates/tool_use.jinja"]}
    (save(tmp_path / "in", STATE) / "additional_chat_templates").mkdir()
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    write_checkpoint(tmp_path / "out", open_checkpoint(tmp_path / "in"))
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("ending", ["", "/", "/..", "/../a.jinja", "/a/b.jinja", "/.a.jinja", "/a.py", "2/a.jinja"])
def test_only_templates_may_be_in_a_folder(ending):
    with pytest.raises(p2psync.FormatError, match="cannot be a side file"):
        Table([Entry(f"additional_chat_templates{ending}", FILE, (1,))])


def test_weights_that_are_left_out_are_named(tmp_path):
    save(save(tmp_path, STATE), STATE, shards=2, name="pytorch_model.bin")
    save(tmp_path, STATE, name="value_head.safetensors")
    with pytest.warns(UserWarning, match="left out: 'value_head.safetensors'$"):
        open_checkpoint(tmp_path)
    torch.save({"model": STATE, "head.weight": STATE[HEAD], "critic": STATE, "optimizer": STATE}, tmp_path / "a.pt")
    with pytest.warns(UserWarning, match="left out: 'head.weight', 'critic'$"):
        open_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_lone_shard_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match="is one shard of a model"):
        open_checkpoint(next(save(tmp_path, STATE, shards=2, name=name).glob("*-of-*")))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_model_beside_an_adapter_is_ambiguous(tmp_path, name, shards):
    (save(tmp_path, STATE, name="adapter_model.safetensors") / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in open_checkpoint(tmp_path).table.files
    with pytest.raises(CheckpointError, match="is ambiguous"):
        open_checkpoint(save(tmp_path, STATE, shards, name))


def test_a_file_fits_its_own_names(tmp_path):
    for name, value in [("old.pt", 1.0), ("new.pt", 2.0)]:
        torch.save({f"net.module.{layer}.weight": torch.full((2,), value) for layer in "ab"}, tmp_path / name)
    p2psync.apply(state := torch.load(tmp_path / "old.pt"), patch_between(tmp_path / "old.pt", tmp_path / "new.pt"))
    assert_same(state, torch.load(tmp_path / "new.pt"))


def test_a_tie_between_unlike_names_is_kept(tmp_path):
    model = torch.nn.ModuleDict({"wte": torch.nn.Embedding(4, 4)})
    model.unembed = model.wte.weight
    save_model(model, str(tmp_path / "model.safetensors"))
    assert open_checkpoint(tmp_path).table.ties == {"unembed": "wte.weight"}


def index_with(folder, **places):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | places}))


def dangling(path):
    path.unlink()
    path.symlink_to("../blobs/0")


SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
INVITE = Invite(bytes(32), bytes(32)).encode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: dangling(folder / SHARD), f"{SHARD} is a link to ../blobs/0, which is missing"),
        (lambda folder: dangling(folder / "config.json"), "config.json is a link to"),
        (lambda folder: (folder / "tokenizer.json").write_text(LFS), "tokenizer.json is a git-lfs pointer"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": {"vo'), "tokenizer.json is truncated"),
        (lambda folder: (folder / INDEX).write_text(LFS), "index.json is a git-lfs pointer"),
        (lambda folder: os.truncate(folder / INDEX, 40), "index.json is truncated, or is not valid JSON"),
        (lambda folder: (folder / INDEX).write_text("[" * 100_000), "index.json is truncated, or is not valid JSON"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"w": 1}}'), "no 'weight_map'"),
        (lambda folder: (folder / INDEX).unlink(), "2 of 2 shards, and no index"),
        (lambda folder: index_with(folder, w="../other/model.safetensors"), "outside its folder"),
        (lambda folder: index_with(folder, w=str(folder / SHARD)), "outside its folder"),
        (lambda folder: index_with(folder, w="a\0b"), "shard .* is missing"),
        (lambda folder: index_with(folder, w=SHARD), "lacks 'w', which the index names"),
        (lambda folder: save_file(clone(STATE), folder / SHARD), "is in more than one shard"),
        (lambda folder: save(folder, STATE), "has both model.safetensors and shards"),
        (lambda folder: (folder / "config.json").write_text(f'{{"swarm": "{INVITE}"}}'), "holds an invite"),
        (lambda folder: (folder / "tokenizer_config.json").write_text(f'"hf_{"x" * 34}"'), "Hugging Face token"),
        (lambda folder: (folder / "chat_template.jinja").write_text(f"Bearer hf_{'x' * 34}\n"), "Hugging Face token"),
        (lambda folder: (folder / "vocab.txt").write_text(f"PRIVATE KEY-----\n{'A' * 64}"), "holds a private key"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(tmp_path, damage, message):
    damage(save(tmp_path, STATE, shards=2))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 5000), "is truncated: "),
        (lambda path: os.truncate(path, 0), "is truncated: "),
        (lambda path: path.write_text(LFS), "git-lfs pointer"),
        (lambda path: torch.save(OPTIMIZER, path), "not a state dict: 'state' is a dict"),
        (lambda path: torch.save({"model": STATE, "lr": fractions.Fraction(1)}, path), "fractions.Fraction is not"),
        (lambda path: torch.save(STATE | {"w": np.ones(2)}, path), "not a state dict: 'w'"),
        (lambda path: torch.save([STATE], path), "not a state dict: it holds a list"),
        (lambda path: torch.save({"model": STATE, "state_dict": STATE}, path), "both 'state_dict' and 'model'"),
        (lambda path: torch.save({"w": torch.ones(2, device="meta")}, path), "meta device"),
        (lambda path: torch.save(STATE | {f"_orig_mod.{HEAD}": STATE[HEAD]}, path), f"are both '{HEAD}'"),
    ],
)
def test_what_is_wrong_with_a_torch_file_is_named(tmp_path, damage, message):
    torch.save(STATE, path := tmp_path / "model.pt")
    damage(path)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_file_that_is_saved_over_while_it_is_read_gives_no_mixture(tmp_path, name, is_truncated):
    path = Path(save(tmp_path, STATE, name=name), name)
    os.utime(path, (0, 0))
    source = open_checkpoint(tmp_path)
    path.write_bytes(b"" if is_truncated else bytes(path.stat().st_size))
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        source.read(0)
