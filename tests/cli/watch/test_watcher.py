"""What `publish --watch` takes from a training folder, and when. The clock is the test's."""

import itertools
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from p2psync.cli.watch import watcher
from p2psync.store.home.home import Home
from tests.checkpoint.test_checkpoints import save

STATE = {"a": torch.ones(3), "b": torch.zeros(3)}


class Folder:
    def __init__(self, path):
        self.path = path / "run é"
        self.now = 0
        self._home = Home(path / "home")
        self._times = itertools.count(1)
        self.path.mkdir()
        self._home.create()
        self.restart()

    def restart(self):
        self.watcher = watcher.Watcher(self.path, self._home)

    def touch(self, path):
        os.utime(path, (when := next(self._times), when))

    def save(self, name, state=STATE, **options):
        for path in save(self.path / name, state, **options).iterdir():
            self.touch(path)
        return self.path / name

    def published(self, seconds=3, each_second=lambda: None):
        names = []
        for _ in range(seconds):
            each_second()
            while path := self.watcher.next_ready():
                names.append(path.name)
                self.watcher.mark_done(path)
            self.now += 1
        return names


@pytest.fixture
def run(tmp_path, monkeypatch, no_fsync):
    folder = Folder(tmp_path)
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: folder.now))
    return folder


def test_checkpoints_come_in_order_and_once(run):
    for name in ("checkpoint-10", "checkpoint-100", "checkpoint-9", "tmp-checkpoint-1", "checkpoint-2.tmp"):
        run.save(name)
    save_file(STATE, run.path / "optimizer-3.safetensors")
    assert run.published() == ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
    for name in ("optimizer.safetensors", "optimizer.pt", "value_model.bin"):
        save_file(STATE, run.path / "checkpoint-9" / name)
    run.restart()
    assert run.published() == []


def test_a_folder_that_is_being_written_waits_and_holds_up_later_ones(run):
    first = run.save("checkpoint-9")
    _ = run.save("checkpoint-10")
    (first / "broken link").symlink_to("nowhere")
    assert run.published(5, lambda: run.touch(first / "model.safetensors")) == []
    assert run.published() == ["checkpoint-9", "checkpoint-10"]


def test_a_folder_of_logs_holds_up_nothing(run):
    (log := run.path / "2026-logs" / "events").parent.mkdir()
    log.touch()
    run.save("checkpoint-1")
    assert run.published(3, lambda: run.touch(log)) == ["checkpoint-1"]


def test_a_missing_shard_is_waited_for_with_one_line(run, capsys):
    shard = run.save("checkpoint-1", shards=2) / "model-00002-of-00002.safetensors"
    shard.rename(run.path / "elsewhere")
    assert run.published(9) == []
    (line,) = capsys.readouterr().err.splitlines()
    assert "waiting for" in line and f"{shard.name}' is missing" in line
    (run.path / "elsewhere").rename(shard)
    assert run.published() == ["checkpoint-1"]


def test_side_files_that_come_after_the_weights_are_waited_for(run):
    (run.save("checkpoint-1") / "tokenizer.json").write_text("{}")
    assert run.published() == ["checkpoint-1"]
    second = run.save("checkpoint-2")
    assert run.published(5) == []
    (second / "tokenizer.json").write_text("{}")
    assert run.published() == ["checkpoint-2"]
    run.save("checkpoint-3")
    assert run.published(12) == ["checkpoint-3"]


def test_a_deleted_folder_is_skipped_with_one_line(run, capsys):
    first = run.save("checkpoint-1")
    _ = run.save("checkpoint-2")
    assert run.published(1) == []
    shutil.rmtree(first)
    assert run.published() == ["checkpoint-2"]
    assert capsys.readouterr().err == f"p2psync: skipped {first}: it was deleted before it could be published\n"


def test_a_checkpoint_that_is_finished_late_does_not_take_workers_back(run, capsys):
    os.truncate(run.save("checkpoint-1") / "model.safetensors", 20)
    run.save("checkpoint-2")
    assert run.published() == ["checkpoint-2"]
    assert "is truncated" in capsys.readouterr().err
    run.save("checkpoint-1")
    run.restart()
    assert run.published() == []
    assert "finished only after a later checkpoint" in capsys.readouterr().err
    run.save("checkpoint-1")  # by a trainer that has resumed
    assert run.published() == ["checkpoint-1"]


def test_a_checkpoint_that_is_saved_again_waits_for_all_its_shards(run, capsys):
    one, other = sorted(run.save("checkpoint-1", shards=2).glob("*.safetensors"))
    assert run.published() == ["checkpoint-1"]
    run.touch(one)
    assert run.published(9) == []
    assert f"{other.name} is still the old one" in capsys.readouterr().err
    run.touch(other)
    assert run.published() == ["checkpoint-1"]


def test_a_file_with_no_tensors_is_skipped(run, capsys):
    torch.save({}, run.path / "step-1.pt")
    torch.save(STATE, run.path / "step-2.pt")
    assert run.published() == ["step-2.pt"]
    assert "step-1.pt: it has no tensors" in capsys.readouterr().err


def at_step(step):
    return {name: tensor + step for name, tensor in STATE.items()}


def test_what_is_ignored_gets_one_line(run, capsys):
    save(run.path, STATE, shards=2)
    run.save("grpo-temp.7-step20")
    run.save("step30_temp")
    assert run.published(9) == ["grpo-temp.7-step20"]
    first, second, third = capsys.readouterr().err.splitlines()
    assert "one shard" in first and "one shard" in second and "step30_temp: its name marks it as unfinished" in third


@pytest.mark.parametrize(("name", "is_finished_late"), [("tmp-checkpoint-9", True), ("staged", False)])
def test_a_late_rename_does_not_take_workers_back(run, name, is_finished_late):
    early = run.save(name, at_step(9))
    _ = run.save("checkpoint-10", at_step(10))
    assert run.published() == ["checkpoint-10"]
    if is_finished_late:
        run.save(name, at_step(9))
    early.rename(run.path / "checkpoint-9")
    run.restart()
    assert run.published() == []
    run.save("checkpoint-9", at_step(9.5))
    assert run.published() == ["checkpoint-9"]


DISTURBANCES = {
    "one touched": lambda run, old: run.touch(min(old.glob("*.safetensors"))),
    "all touched": lambda run, old: [run.touch(path) for path in old.iterdir()],
    "linked": lambda run, old: (run.path / "top1").symlink_to(old.name),
    "renamed": lambda run, old: old.rename(run.path / "top1"),
    "copied": lambda run, old: shutil.copytree(old, run.path / "top1", copy_function=shutil.copy),
}


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_old_weights_come_again_only_from_a_trainer(run, disturbance, shards):
    old = run.save("checkpoint-9", at_step(9), shards=shards)
    _ = run.save("checkpoint-10", at_step(10))
    assert run.published() == ["checkpoint-9", "checkpoint-10"]
    DISTURBANCES[disturbance](run, old)
    run.restart()
    assert run.published() == []
    run.save("checkpoint-11", at_step(11))
    assert run.published() == ["checkpoint-11"]
    run.save("checkpoint-9", at_step(9.5), shards=shards)
    assert run.published() == ["checkpoint-9"]
    run.save("checkpoint-9b", at_step(9.7))
    assert run.published() == ["checkpoint-9b"]
