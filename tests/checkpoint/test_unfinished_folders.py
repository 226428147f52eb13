"""What no route may take from a folder: a save that is under way, a stale one, or side files past their limit."""

import fcntl
import json
import mmap
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from p2psync import CheckpointError
from p2psync.checkpoint.reader import WeightFile
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.limits import MAX_SIDE_FILES
from p2psync.system import open_writers
from tests.checkpoint.test_checkpoints import HEAD, LFS, STATE, root_of, save
from tests.support.weights import clone

pytestmark = pytest.mark.filterwarnings("error")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes a file")

NEWER = STATE | {"model.norm.weight": STATE["model.norm.weight"] + 1}


def age(folder):
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    return folder


@on_linux
@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "merges.txt"])
def test_a_file_that_is_open_for_writing_is_refused(tmp_path, name):
    (save(tmp_path, STATE, shards=2) / "merges.txt").write_text("a b")
    with (tmp_path / name).open("r+b"), pytest.raises(CheckpointError, match=f"{name} .* process {os.getpid()} has"):
        open_checkpoint(tmp_path)
    with (tmp_path / name).open("rb"):
        assert "merges.txt" in open_checkpoint(tmp_path).table.files


@on_linux
def test_a_writer_that_cannot_be_seen_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(open_writers.psutil, "pids", list)  # as from another container
    with (save(tmp_path, STATE) / "model.safetensors").open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped, pytest.raises(CheckpointError, match="a process has it open for writing"):
        open_checkpoint(tmp_path)


@on_linux
def test_on_a_network_file_system_only_a_visible_writer_counts(tmp_path, monkeypatch):
    def refuse(*_):
        raise BlockingIOError

    path = save(tmp_path, STATE) / "model.safetensors"
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(open_writers, "_file_system_of", lambda _: "nfs4")
    with path.open("rb"):
        open_checkpoint(tmp_path)
    with path.open("ab"), pytest.raises(CheckpointError, match="open for writing"):
        open_checkpoint(tmp_path)


def test_a_trainers_word_that_it_has_not_finished_is_taken(tmp_path):
    (save(tmp_path, STATE) / "checkpoint-is-incomplete.txt").touch()
    with pytest.raises(CheckpointError, match="is not finished"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("stem", ["model-00001", "model-0", "tmp-rank0", "rank_1", "weights.shard3", "model.partial"])
def test_a_shard_under_a_provisional_name_is_no_model(tmp_path, stem):
    (folder := tmp_path / "step_1").mkdir()
    save_file(clone(STATE), path := folder / f"{stem}.safetensors")
    with pytest.raises(CheckpointError, match=f"incomplete: {stem}.safetensors is named like a shard"):
        open_checkpoint(folder)
    assert HEAD in open_checkpoint(path).table.names()


@pytest.mark.parametrize("stem", ["model-00500", "model-500", "step-00001", "lora_rank8", "model-00001-of-00001"])
def test_other_numbers_in_a_name_are_harmless(tmp_path, stem):
    assert HEAD in open_checkpoint(save(tmp_path / "step-500", STATE, name=f"{stem}.safetensors")).table.names()


def without_index(folder, state, shards=2):
    (save(folder, state, shards) / "model.safetensors.index.json").unlink()


SECOND_SAVES = {
    "pytorch_model.bin": lambda folder, state: save(folder, state, name="pytorch_model.bin"),
    "model.pt": lambda folder, state: save(folder, state, name="model.pt"),
    "pytorch_model-00001-of-00002.bin": lambda folder, state: save(folder, state, 2, "pytorch_model.bin"),
    "model-00001-of-00002.safetensors": without_index,
}


@pytest.mark.parametrize("second", SECOND_SAVES)
def test_two_saves_must_agree(tmp_path, second):
    root = root_of(age(save(tmp_path, STATE)))
    SECOND_SAVES[second](tmp_path, STATE)
    assert root_of(tmp_path) == root
    SECOND_SAVES[second](tmp_path, NEWER)
    with pytest.raises(CheckpointError, match=f"both model.safetensors and {second}.*norm.weight'. {second} is newer"):
        open_checkpoint(tmp_path)


def test_shards_of_another_count_are_a_second_save(tmp_path):
    save(age(save(tmp_path, STATE, shards=3)), NEWER, shards=2)
    with pytest.raises(CheckpointError, match=r"both model-00001-of-00002.* and model-00001-of-00003.* differ"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("other", [{"net.bias": torch.ones(2)}, STATE | {"score.weight": torch.ones(2)}])
def test_a_second_save_with_other_tensors_differs(tmp_path, other):
    with pytest.raises(CheckpointError, match="which differ"):
        open_checkpoint(save(save(tmp_path, STATE), other, name="pytorch_model.bin"))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_the_same_model_in_another_dtype_or_with_its_buffers_is_no_second_save(tmp_path, dtypes):
    masters = {name: torch.randn(tensor.shape) for name, tensor in STATE.items() if name != HEAD}
    first, second = ({name: tensor.to(dtype) for name, tensor in masters.items()} for dtype in dtypes)
    root = root_of(save(tmp_path, first))
    second |= {HEAD: second["model.embed_tokens.weight"], "position_ids": torch.arange(4)}
    assert root_of(save(tmp_path, second, name="pytorch_model.bin")) == root


def test_the_copy_that_fsdp_resumes_from_may_have_other_names(tmp_path):
    root = root_of(save(tmp_path, STATE))
    torch.save({f"language_{name}": tensor for name, tensor in STATE.items()}, tmp_path / "pytorch_model_fsdp.bin")
    assert root_of(tmp_path) == root
    torch.save(NEWER, tmp_path / "pytorch_model_fsdp.bin")
    with pytest.raises(CheckpointError, match="which differ"):
        open_checkpoint(tmp_path)


@on_linux
def test_holes_get_a_warning(tmp_path):
    path = save(tmp_path, STATE) / "model.safetensors"
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)
    with pytest.warns(UserWarning, match="has holes"):
        open_checkpoint(tmp_path)


UNFINISHED_SAVES = {
    "pytorch_model.bin": lambda path: path.write_bytes(b"PK"),
    "tmp-rank0.safetensors": lambda path: save_file({HEAD: STATE[HEAD]}, path),
    "model-00001-of-00002.safetensors": lambda path: save_file({HEAD: STATE[HEAD]}, path),
}


@pytest.mark.parametrize("name", UNFINISHED_SAVES)
def test_an_unfinished_save_stops_only_weights_that_are_older(tmp_path, name):
    UNFINISHED_SAVES[name](age(save(tmp_path, STATE)) / name)
    with pytest.raises(CheckpointError, match=f"both model.safetensors and {name}, which is newer"):
        open_checkpoint(tmp_path)
    with pytest.warns(UserWarning, match=f"left out: '{name}'"):
        open_checkpoint(save(age(tmp_path), STATE))


def test_a_format_that_was_never_fetched_is_no_second_save(tmp_path):
    root = root_of(age(save(tmp_path, STATE)))
    (tmp_path / "pytorch_model.bin").write_text(LFS)
    assert root_of(tmp_path) == root


@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("diffusion_pytorch_model-0000{}-of-00002.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
        ("diffusion_pytorch_model-0000{}-of-00002.bin", "diffusion_pytorch_model.bin.index.json"),
        ("model.fp16-0000{}-of-00002.safetensors", "model.safetensors.index.fp16.json"),
        ("net-0000{}-of-00002.fp16.safetensors", "net.safetensors.fp16.index.json"),
        ("model.ema-0000{}-of-00002.safetensors", "model.ema.safetensors.index.json"),
        ("model-0000{}.safetensors", "model.safetensors.index.json"),
    ],
)
def test_an_index_is_read_under_any_name(tmp_path, shard, index):
    root = root_of(save(tmp_path, STATE))
    (tmp_path / "model.safetensors").unlink()
    places = {name: shard.format(1 + at % 2) for at, name in enumerate(STATE)}
    write = torch.save if shard.endswith(".bin") else save_file
    for file in set(places.values()):
        write(clone({name: STATE[name] for name in STATE if places[name] == file}), tmp_path / file)
    (tmp_path / index).write_text(json.dumps({"weight_map": places}))
    (tmp_path / "optimizer.safetensors.index.json").write_text("{}")
    assert root_of(tmp_path) == root


def test_two_models_with_an_index_each_are_ambiguous(tmp_path):
    save(save(tmp_path, STATE, 2, "actor.safetensors"), NEWER, 2, "critic.safetensors")
    with pytest.raises(CheckpointError, match=r"both actor\.safetensors and critic\.safetensors"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer (1).json", "vocab é.txt"])
def test_a_stray_side_file_is_left_out(tmp_path, name):
    (save(tmp_path, STATE) / name).write_text("{")
    with pytest.warns(UserWarning, match="is left out: a side file's name"):
        assert list(open_checkpoint(tmp_path).table.files) == ["config.json"]


@pytest.mark.parametrize(
    ("names", "size"),
    [
        (["vocab0.txt", "vocab1.txt"], 600_000_000),
        (["one.py", "other.py"], 600_000_000),
        ([f"vocab{number}.txt" for number in range(MAX_SIDE_FILES)], 1),
    ],
)
def test_side_files_past_their_limit_are_never_read(tmp_path, monkeypatch, names, size):
    (save(tmp_path, STATE) / "config.json").write_text('{"auto_map": {"A": "one.A", "B": "other.B"}}')
    for name in names:
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda it: pytest.fail(it.name) if it.name in names else read_bytes(it))
    with pytest.raises(CheckpointError, match="there may be 200 side files, of 1 GiB in all"):
        open_checkpoint(tmp_path)


def truncate_between_check_and_read(path):
    """Run in a process of its own, which SIGBUS would end."""
    source = open_checkpoint(path)
    check = WeightFile.check_unchanged

    def check_then_truncate(*arguments):
        check(*arguments)
        os.truncate(path, 0)

    WeightFile.check_unchanged = check_then_truncate
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        [source.read(index) for index in range(len(source.table.segments))]


def test_a_torch_file_that_is_truncated_while_it_is_read_is_an_error(tmp_path):
    torch.save(STATE, tmp_path / "model.pt")
    program = f"import sys, {__name__} as it; it.truncate_between_check_and_read(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], cwd=Path(__file__).parents[2], check=True)


def compress(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("form", ["plain", "compressed", "legacy"])
def test_each_tensor_of_a_torch_file_is_found_where_it_lies(tmp_path, form):
    flat = torch.randn(300_000)
    waves = torch.randn(4, dtype=torch.complex64)
    state = {"late": flat[7:], "strided": flat[1::3], "empty": torch.ones(0), "conjugate": waves.conj()}
    state |= {"parameter": torch.nn.Parameter(torch.randn(3, 5).t()), "scalar": torch.tensor(3)}
    saved = {"optimizer": {"exp_avg": torch.ones(9)}, "model": state}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=form != "legacy")
    if form == "compressed":
        compress(tmp_path / "a.pt")
    plain = {name: tensor.detach().resolve_conj().contiguous().clone() for name, tensor in state.items()}
    save_file(plain, tmp_path / "a.safetensors")
    assert root_of(tmp_path / "a.pt") == root_of(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ("model.safetensors", "dataloader_rank0.pt"),
        ("model.safetensors", "extra_state_world_size_2_rank_0.pt"),
        ("model.safetensors", "value_head_rank0.safetensors"),
        ("policy.safetensors", "replay_buffer_part1.pt"),
    ],
)
def test_what_else_a_trainer_saves_for_each_rank_is_no_second_save(tmp_path, model, other):
    save_file({"w": torch.ones(2)}, tmp_path / model)
    age(tmp_path)
    write = save_file if other.endswith(".safetensors") else torch.save
    write({"v": torch.zeros(2)}, tmp_path / other)
    with pytest.warns(UserWarning, match=f"left out: '{other}'"):
        assert list(open_checkpoint(tmp_path).table.tensors) == ["w"]


@pytest.mark.parametrize("other", ["model_world_size_2_rank_0.pt", "policy-shard1.pt"])
def test_a_newer_shard_of_the_model_itself_is_a_second_save(tmp_path, other):
    save_file({"w": torch.ones(2)}, tmp_path / ("model.safetensors" if "model" in other else "policy.safetensors"))
    age(tmp_path)
    torch.save({"w": torch.zeros(2)}, tmp_path / other)
    with pytest.raises(CheckpointError, match=other):
        open_checkpoint(tmp_path)
