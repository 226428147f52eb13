"""Folders as torch.distributed.checkpoint, verl, slime and prime-rl save them."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from p2psync.checkpoint.trainer_layouts import step_of
from p2psync.checkpoint.weight_files import weight_files
from p2psync.cli.watch.survey import open_and_survey
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.table import read_range, read_side_files
from p2psync.errors import CheckpointError
from p2psync.system.files import RawFile
from p2psync.tensors import views
from tests.checkpoint.test_checkpoints import save
from tests.cli.watch.test_watcher import run  # noqa: F401
from tests.support.weights import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

STATE = {
    "model.a.weight": torch.randn(700, 1000),
    "model.turned.weight": torch.randn(5, 9).bfloat16().T,
    "count": torch.tensor(7),
    "empty": torch.empty(0, 3),
}
OPTIMIZER = {"state": {"model.a.weight": {"exp_avg": torch.ones(6000, 1000)}}, "param_groups": [{"lr": 0.1}]}


def state_in(path):
    source = open_checkpoint(path)
    state = {name: views.empty_for(entry) for name, entry in source.table.tensors.items()}
    for name, tensor in state.items():
        views.bytes_of(tensor)[:] = read_range(source, source.table.tensors[name])
    return state


def save_dcp(folder, state):
    dcp.save(state, checkpoint_id=folder)
    return folder


@pytest.mark.parametrize(
    ("inner", "nested"),
    [
        (".", {"model": STATE, "optimizer": OPTIMIZER}),
        (".", STATE | {"optimizer": OPTIMIZER, "train_state": {"step": torch.tensor(3)}}),
        ("trainer", {"app": {"model": STATE, "optimizers": OPTIMIZER}}),
        ("pytorch_model_fsdp_0", {"model": STATE}),
    ],
)
def test_a_dcp_folder_gives_its_weights_and_its_config(tmp_path, inner, nested):
    save_dcp(tmp_path / inner, nested)
    (tmp_path / "config.json").write_text("{}")
    assert_same(state_in(tmp_path), STATE)
    assert read_side_files(open_checkpoint(tmp_path)) == {"config.json": b"{}"}


def test_the_optimizers_bytes_are_not_read(tmp_path, monkeypatch):
    save_dcp(tmp_path, {"model": STATE, "optimizer": OPTIMIZER})
    sizes = []
    read = RawFile.read
    monkeypatch.setattr(RawFile, "read", lambda *given: sizes.append(len(content := read(*given))) or content)
    for reader in (state_in, open_and_survey):
        sizes.clear()
        reader(tmp_path)
        assert STATE["model.a.weight"].nbytes < sum(sizes) < OPTIMIZER["state"]["model.a.weight"]["exp_avg"].nbytes / 2


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_is_beside_the_weights_is_left_out_and_a_matrix_is_named(tmp_path, caplog):
    caplog.set_level("WARNING")
    weights = {"layer.weight": torch.ones(4, 4)}
    save_dcp(tmp_path / "flat", weights | {"step": torch.tensor(3)})
    assert list(state_in(tmp_path / "flat")) == ["layer.weight"] and not caplog.messages
    save_dcp(tmp_path / "nested", {"model": weights, "head": {"weight": torch.ones(2, 4)}, "optimizer": weights})
    assert list(state_in(tmp_path / "nested")) == ["layer.weight"]
    assert "also has 'head.weight'" in caplog.text and "optimizer" not in caplog.text


def test_metadata_cannot_ask_for_gigabytes(tmp_path):
    save_dcp(tmp_path, {"weight": torch.ones(4)})
    (tmp_path / ".metadata").write_bytes(b"\x80\x02Nr\x00\x00\x00\x02.")
    with pytest.raises(CheckpointError, match=r"damaged.*ValueError"):
        state_in(tmp_path)


def test_a_folder_of_side_files_does_not_hide_the_weights_beside_it(tmp_path):
    torch.save({"weight": torch.ones(4)}, tmp_path / "model.pt")
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface/config.json").write_text("{}")
    assert list(state_in(tmp_path)) == ["weight"]


def edit_metadata(folder, edit):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_metadata_that_names_other_code_is_refused_and_not_run(tmp_path):
    folder = save_dcp(tmp_path / "step-1", {"model": STATE})
    edit_metadata(folder, lambda metadata: setattr(metadata, "version", RunsCode(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match=r"names 'posix\.mkdir', which is none of torch's metadata classes"):
        open_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def point_outside(metadata):
    for place in metadata.storage_data.values():
        place.relative_path = f"../{place.relative_path}"


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_one_file_of_a_dcp_folder_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match="name its folder"):
        weight_files(save_dcp(tmp_path, {"model": STATE}) / name)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "not finished"),
        (lambda folder: os.truncate(folder / ".metadata", 200), "damaged"),
        (lambda folder: os.truncate(folder / "__0_0.distcp", 9000), "truncated"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp"),
        (lambda folder: (folder / "__0_0.distcp").write_bytes(b"x" * 4_000_000), "damaged"),
        (lambda folder: (folder / "common.pt").touch(), "Megatron"),
        (lambda folder: edit_metadata(folder, point_outside), "not in its folder"),
        (
            lambda folder: edit_metadata(folder, lambda it: it.state_dict_metadata["model.count"].chunks.clear()),
            "a part",
        ),
        (lambda folder: save_dcp(folder, {"policy": STATE}), "no weights under 'model', but only 'policy'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_a_faulty_dcp_folder_is_a_clear_error(tmp_path, spoil, fault):
    spoil(save_dcp(tmp_path, {"model": STATE}))
    with pytest.raises(CheckpointError, match=fault):
        state_in(tmp_path)


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("checkpoint-25", 25),
        ("out/global_step_7/actor/huggingface", 7),
        ("broadcasts/step_0", 0),
        ("weight_v000123", 123),
        ("iter_0000040/model", 40),
        ("model_step12.pt", 12),
        ("run/300", 300),
        ("Qwen2.5-7B", None),
        ("model-v2", None),
        ("step-3/final", None),
    ],
)
def test_a_step_comes_from_the_name(path, step):
    assert step_of(Path(path)) == step


def test_slimes_differences_are_not_taken_for_weights(tmp_path):
    save(tmp_path, {"a": torch.ones(3), "b": torch.ones(3)}, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"base_version": "000001"}}))
    with pytest.raises(CheckpointError, match="--update-weight-mode full"):
        open_checkpoint(tmp_path)


def test_watch_follows_verl(run, capsys):  # noqa: F811
    tracker = run.path / "latest_checkpointed_iteration.txt"
    tracker.write_text("0")
    run.save("global_step_1/actor/huggingface")
    torch.save({}, run.path / "global_step_1/actor/model_world_size_1_rank_0.pt")
    torch.save({}, run.path / "global_step_1/data.pt")
    assert run.published() == []
    tracker.write_text("1")
    assert run.published() == ["global_step_1"] and run.published() == []
    (run.path / "global_step_2/actor/huggingface").mkdir(parents=True)
    assert run.published() == [] and "hf_model" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_watch_follows_dcp_folders_once_each_is_whole(run, capsys):  # noqa: F811
    folder = save_dcp(run.path / "step_1/trainer", {"model": STATE})
    metadata = (folder / ".metadata").rename(run.path / "aside")
    assert run.published() == [] and "which torch writes last" in " ".join(capsys.readouterr().err.split())
    metadata.rename(folder / ".metadata")
    assert run.published() == ["step_1"] and run.published() == []

    later = save_dcp(run.path.parent / "later", {"model": STATE | {"count": torch.tensor(8)}})
    (later / "__0_0.distcp").rename(folder / "__0_0.distcp")
    assert run.published() == []
    (later / ".metadata").rename(folder / ".metadata")
    assert run.published() == ["step_1"]


def test_watch_says_why_it_passes_over_a_folder(run, capsys):  # noqa: F811
    run.save("final")
    run.save("broadcasts/step_1")
    (run.path / "logs").mkdir()
    assert run.published(5) == []
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("final: its name has no number") == 1 and "logs" not in said
    assert said.count("broadcasts: its checkpoints, like step_1, are a level deeper") == 1
