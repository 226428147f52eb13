"""What makes `publish --watch` wait for a checkpoint, correct one, or know a run that has moved."""

import json
import os
import shutil
import sys

import msgpack
import pytest
import safetensors.torch
import torch

from p2psync import CheckpointError
from p2psync.cli.watch import watcher as watching
from p2psync.cli.watch.missing_weights import what_the_config_misses
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.table import Table
from p2psync.store.home.home import Home
from tests.cli.watch.test_watcher import run as run

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of writers and preallocated space")

SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def state(step, layers=4):
    generator = torch.Generator().manual_seed(step)
    return {f"layers.{number}.weight": torch.randn(8192, generator=generator) for number in range(layers)}


def after_the_delay(run):
    """Nothing comes in the first two minutes."""
    assert run.published() == []
    run.now += 115
    assert run.published() == []
    run.now += 65
    return run.published()


def never(run):
    assert run.published() == []
    return after_the_delay(run) == []


def write_in_place(run, path, content):
    with path.open("r+b") as file:
        file.write(content)
    run.touch(path)


def leave_half_written(run, path, allocate=os.ftruncate):
    """Returns what the file will hold."""
    content = path.read_bytes()
    with path.open("wb") as file:
        allocate(file.fileno(), len(content))
        file.write(content[: len(content) // 2])
    run.touch(path)
    return content


def fallocate(descriptor, size):
    os.posix_fallocate(descriptor, 0, size)


def write_zeros(descriptor, size):
    os.pwrite(descriptor, bytes(size), 0)


def save_shard(run, folder, number, step):
    safetensors.torch.save_file(dict(list(state(step).items())[number::2]), folder / SHARDS[number])
    run.touch(folder / SHARDS[number])


def save_sharded(run, name, step):
    """In a trainer's order, with the index last."""
    folder = run.save(name, state(step), shards=2)
    for file in (*SHARDS, INDEX):
        run.touch(folder / file)
    return folder


@on_linux
def test_an_open_writer_is_waited_for_however_long(run, capsys):
    with (run.save("step-1", state(1)) / "model.safetensors").open("r+b"):
        assert never(run)
    assert capsys.readouterr().err.count("has it open for writing") == 1
    assert run.published() == ["step-1"]


@on_linux
@pytest.mark.parametrize("allocate", [os.ftruncate, fallocate])
def test_a_preallocated_file_waits_until_it_is_written(run, capsys, allocate):
    path = run.save("step-1", state(1)) / "model.safetensors"
    content = leave_half_written(run, path, allocate)
    path.read_bytes()  # which puts its zeros in the page cache
    assert run.published(20) == []
    (line,) = capsys.readouterr().err.splitlines()
    assert "model.safetensors has holes" in line and "3 minutes" in line
    write_in_place(run, path, content)
    assert run.published() == ["step-1"]


def test_holes_only_delay_and_only_once(run):
    leave_half_written(run, run.save("step-1", state(1)) / "model.safetensors")
    assert after_the_delay(run) == ["step-1"]
    run.restart()
    leave_half_written(run, run.save("step-2", state(2)) / "model.safetensors")
    assert run.published() == ["step-2"]


@on_linux
def test_zeros_that_were_written_are_no_holes(run):
    run.save("step-1", state(1) | {"lora_B.weight": torch.zeros(100_000)})
    assert run.published() == ["step-1"]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("is_newest", [True, False])
def test_only_the_newest_is_corrected_when_it_is_completed(run, shards, is_newest):
    path = max(run.save("step-1", state(1), shards=shards).glob("*.safetensors"))
    content = leave_half_written(run, path)
    assert after_the_delay(run) == ["step-1"]
    if not is_newest:
        run.save("step-2", state(2))
        assert run.published() == ["step-2"]
    write_in_place(run, path, content)
    run.restart()
    assert run.published() == (["step-1"] if is_newest else [])
    assert never(run)
    run.save("step-1", state(3), shards=shards)  # by a trainer that has resumed
    assert run.published() == ["step-1"]


@on_linux
def test_a_shard_that_nothing_showed_to_be_unfinished_is_corrected(run):
    path = save_sharded(run, "step-1", 1) / SHARDS[1]
    content = leave_half_written(run, path, write_zeros)
    assert run.published() == ["step-1"]
    write_in_place(run, path, content)
    assert run.published() == ["step-1"]


def test_lost_tensors_delay_once_even_after_a_restart(run, capsys):
    run.save("step-1", state(1))
    assert run.published() == ["step-1"]
    run.restart()
    run.save("step-2", state(2, layers=3))
    assert after_the_delay(run) == ["step-2"]
    assert capsys.readouterr().err.count("it has 3 tensors, and the last version has 4") == 1
    run.save("step-3", state(3, layers=3))
    assert run.published() == ["step-3"]


def test_the_delay_ends_though_each_checkpoint_is_deleted_sooner(run):
    folder = run.save("step-1", state(1))
    assert run.published() == ["step-1"]
    published = []
    for step in range(2, 7):
        shutil.rmtree(folder)
        folder = run.save(f"step-{step}", state(step, layers=3))
        published += run.published()
        run.now += 60
    assert published == ["step-5", "step-6"]


def test_a_checkpoint_in_doubt_is_overtaken(run):
    run.save("step-1", state(1))
    run.save("step-2", state(2, layers=2))
    run.save("step-3", state(3))
    assert run.published() == ["step-1", "step-3"]
    for layers in (3, 4):
        run.save("step-2", state(2, layers))
        assert never(run)


def test_a_first_checkpoint_that_gains_its_tensors_late_takes_nobody_back(run):
    run.save("step-1", state(1, layers=2))
    run.save("step-2", state(2))
    assert run.published() == ["step-1", "step-2"]
    run.save("step-1", state(1))
    assert never(run)


def test_the_first_checkpoint_is_held_against_its_config(run, capsys):
    (run.save("step-1", state(1, layers=3)) / "config.json").write_text('{"num_hidden_layers": 4}')
    assert run.published(20) == []
    assert "3 of the 4 layers that its config needs" in capsys.readouterr().err
    (run.save("step-1", state(1)) / "config.json").write_text('{"num_hidden_layers": 4}')
    assert run.published() == ["step-1"]


@pytest.mark.integrations
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_neox", "t5"])
def test_transformers_says_what_a_config_needs(tmp_path, kind, is_tied):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "d_ff": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, tie_word_embeddings=is_tied)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(tmp_path)
    table = open_checkpoint(tmp_path).table
    files = {"config.json": (tmp_path / "config.json").read_bytes()}
    assert what_the_config_misses(table, files) is None
    norm = next(entry for name, entry in table.tensors.items() if "norm" in name)
    assert "its config needs" in what_the_config_misses(Table(set(table.entries) - {norm}, table.ties), files)


def test_the_last_version_counts_wherever_it_came_from(run, nodes, tmp_path, capsys):
    publisher = nodes.publisher(listen=[])
    publisher.wait(version := publisher.publish(state(1)), nodes=0)
    run.save("step-2", state(2, layers=3))
    watcher = watching.Watcher(run.path, Home(tmp_path / "trainer"))
    for run.now in range(3):
        assert watcher.next_ready(version) is None
    assert "the last version has 4" in capsys.readouterr().err


def test_a_paused_save_over_one_file_waits(run, capsys):
    path = run.save("step-1", state(1)) / "model.safetensors"
    assert run.published() == ["step-1"]
    content = safetensors.torch.save(state(2))
    write_in_place(run, path, content[: len(content) * 3 // 4])
    assert run.published(20) == []
    assert "its end is still the old one" in capsys.readouterr().err
    write_in_place(run, path, content)
    assert run.published() == ["step-1"]


def test_frozen_layers_are_no_paused_save(run):
    def trained(step):
        return state(0) | {"layers.0.weight": state(step)["layers.0.weight"]}

    first = run.save("step-1", trained(1))
    _ = run.save("step-2", trained(2))
    assert run.published() == ["step-1", "step-2"]
    write_in_place(run, first / "model.safetensors", safetensors.torch.save(trained(3)))
    assert run.published() == ["step-1"]


def test_a_paused_save_over_shards_waits_however_long(run):
    folder = save_sharded(run, "step-1", 1)
    assert run.published() == ["step-1"]
    save_shard(run, folder, 0, step=2)
    run.touch(folder / INDEX)
    assert never(run)
    save_shard(run, folder, 1, step=2)
    assert run.published() == ["step-1"]


def test_a_paused_save_over_shards_shows_at_first_sight(run, capsys):
    folder = save_sharded(run, "step-1", 1)
    save_shard(run, folder, 0, step=2)
    os.utime(folder / SHARDS[0])
    assert run.published(20) == []
    assert "shards that are newer than its index" in capsys.readouterr().err


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("is_preallocated", [True, False])
def test_a_shard_that_arrives_long_after_its_index_is_no_second_save(run, number, is_preallocated):
    path = save_sharded(run, "step-1", 1) / SHARDS[number]
    content = leave_half_written(run, path)
    if not is_preallocated:
        path.unlink()
    assert run.published() == []
    path.write_bytes(content)
    assert run.published() == ["step-1"]


@pytest.mark.parametrize("has_new_index", [True, False])
def test_a_mixture_that_was_published_is_corrected(run, has_new_index):
    folder = save_sharded(run, "step-1", 1)
    save_shard(run, folder, 0, step=2)
    assert run.published() == ["step-1"]
    save_shard(run, folder, 1, step=2)
    if has_new_index:
        run.touch(folder / INDEX)
    assert (run.published() if has_new_index else after_the_delay(run)) == ["step-1"]


def test_a_newer_save_in_another_format_is_named(run, capsys):
    folder = run.save("step-1", state(1))
    assert run.published() == ["step-1"]
    torch.save(state(1), folder / "pytorch_model.bin")
    assert run.published() == []
    torch.save(state(2), folder / "pytorch_model.bin")
    assert never(run)
    assert "both model.safetensors and pytorch_model.bin" in capsys.readouterr().err
    (folder / "model.safetensors").unlink()
    assert run.published() == ["step-1"]


def test_a_trainers_marker_is_waited_for_and_believed(run, capsys):
    (run.save("step_1", state(1)) / "STABLE").touch()
    assert run.published() == ["step_1"]
    run.restart()
    second = run.save("step_2", state(2, layers=3))
    assert never(run)
    assert "no STABLE file" in capsys.readouterr().err
    (second / "STABLE").touch()
    assert run.published() == ["step_2"]


def test_a_folder_named_as_for_a_marker_only_delays(run):
    run.path = run.path.rename(run.path.with_name("broadcasts"))
    run.restart()
    run.save("step_1", state(1))
    assert after_the_delay(run) == ["step_1"]
    run.save("step_2", state(2))
    assert run.published() == ["step_2"]


def test_a_trainers_tracker_is_waited_for(run):
    (tracker := run.path / "latest_checkpointed_iteration.txt").write_text("1")
    run.save("global_step_1", state(1))
    run.save("global_step_2", state(2))
    assert run.published() == ["global_step_1"]
    assert never(run)
    tracker.write_text("2")
    assert run.published() == ["global_step_2"]


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "additional_chat_templates/tools.jinja"])
def test_late_side_files_correct_only_the_newest(run, name):
    folders = [run.save(f"step-{step}", state(step), shards=2) for step in (1, 2)]
    for folder in folders:
        (folder / "additional_chat_templates").mkdir()
    assert run.published() == ["step-1", "step-2"]
    run.restart()
    for folder in folders:
        (folder / name).write_text("{}")
    assert run.published() == ["step-2"]
    run.touch(folders[1] / name)
    (folders[1] / "train.py").touch()
    assert run.published() == []
    (folders[1] / name).unlink()
    assert never(run)


def test_a_correction_does_not_undo_a_rollback(run, capsys):
    def next_ready(version):
        run.watcher.next_ready(version)
        run.now += 2
        return run.watcher.next_ready(version)

    folder = run.save("step-1", state(1))
    run.watcher.mark_done(next_ready(6), version=7)
    (folder / "tokenizer.json").write_text("{}")
    assert next_ready(8) is None
    assert "after version 8 took its place" in capsys.readouterr().err


def test_one_that_failed_to_publish_comes_again_when_it_changes(run):
    folder = run.save("step-1", state(1))
    run.published(1)
    run.watcher.mark_failed(run.watcher.next_ready(), CheckpointError("it changed while it was being read"))
    assert never(run)
    run.touch(folder / "model.safetensors")
    assert run.published() == ["step-1"]


def as_release_0_1_0(run):
    record = run._home / "watched"
    record.write_bytes(msgpack.packb({key: done[:4] for key, done in msgpack.unpackb(record.read_bytes()).items()}))


def copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copy)
    return target


def restore(folder):
    old = folder.rename(folder.with_name("old"))
    return copy(old, folder)


MOVES = {
    "renamed": lambda folder: folder.rename(folder.with_name("moved")),
    "copied with its times": lambda folder: shutil.copytree(folder, folder.with_name("moved")),
    "copied": lambda folder: copy(folder, folder.with_name("moved")),
    "restored": restore,
}


@pytest.mark.parametrize("is_old_record", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_run_that_has_moved_goes_on_where_it_was(run, move, is_old_record):
    for step in (1, 2, 3):
        save_sharded(run, f"step-{step}", step)
    assert run.published() == ["step-1", "step-2", "step-3"]
    if is_old_record:
        as_release_0_1_0(run)
    run.path = MOVES[move](run.path)
    for _ in range(2):
        run.restart()
        assert never(run)
    run.save("step-4", state(4))
    assert run.published() == ["step-4"]
    save_shard(run, run.path / "step-2", 0, step=5)  # by a trainer that has resumed
    assert run.published() == []
    save_shard(run, run.path / "step-2", 1, step=5)
    assert run.published() == ["step-2"]


def test_a_run_is_known_while_it_is_still_being_copied(run):
    old = run.path
    for step in (1, 2):
        run.save(f"step-{step}", state(step))
    assert run.published() == ["step-1", "step-2"]
    run.path = old.with_name("moved")
    run.restart()
    copy(old / "step-1", run.path / "step-1")
    assert run.published(20) == []
    copy(old / "step-2", run.path / "step-2")
    assert never(run)


def test_a_moved_run_is_known_without_its_last_checkpoint(run):
    _ = run.save("step-1", state(1))
    last = run.save("step-2", state(2))
    assert run.published() == ["step-1", "step-2"]
    shutil.rmtree(last)
    run.path = MOVES["renamed"](run.path)
    run.restart()
    assert never(run)


@pytest.mark.parametrize("starts_alike", [False, True])
def test_a_new_run_with_the_same_names_is_published(run, starts_alike):
    for step in (0, 1):
        run.save(f"step-{step}", state(step))
    assert run.published() == ["step-0", "step-1"]
    run.path = run.path.with_name("another")
    run.restart()
    run.save("step-0", state(0 if starts_alike else 10))
    assert (after_the_delay(run) if starts_alike else run.published()) == ["step-0"]
    run.save("step-1", state(11))
    assert run.published() == ["step-1"]


def test_a_record_of_the_first_release_means_the_same(run):
    folder = run.save("step-1", state(1))
    assert run.published() == ["step-1"]
    as_release_0_1_0(run)
    run.restart()
    assert never(run)
    (folder / "tokenizer.json").write_text(json.dumps({}))
    assert run.published() == ["step-1"]
