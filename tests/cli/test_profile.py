"""`profile`."""

import json

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.cli.profile.measure import layer_of
from p2psync.cli.profile.run import run_profile
from tests.support.weights import Run

SHAPES = {"model.embed.weight": (1500, 512), "model.layers.2.up.weight": (300, 301), "model.layers.10.bias": (700,)}


def save(folder, state):
    folder.mkdir(parents=True)
    save_file(state, folder / "model.safetensors")
    return state


@pytest.fixture
def profile(capsys):
    def run(*checkpoints, dtype=None, step_seconds=30.0, plot=None, as_json=True):
        run_profile(list(map(str, checkpoints)), dtype, step_seconds, as_json, plot, 1)
        out, err = capsys.readouterr()
        return json.loads(out)["steps"] if as_json else out, err

    return run


def test_a_training_folder_is_measured_by_step_and_by_layer(nodes, tmp_path):
    run = Run(shapes=SHAPES)
    states = [save(tmp_path / f"run/checkpoint-{number}", run.step()) for number in (9, 10, 11)]
    (tmp_path / "run/events.0.log").write_text("not a checkpoint")
    out, err = nodes.run("profile", "run", "--step-s", "4", "--json", "--plot", "run.png")
    steps = json.loads(out)["steps"]
    assert [(step["old"][-2:], step["new"][-2:]) for step in steps] == [("-9", "10"), ("10", "11")]
    for step, old, new in zip(steps, states, states[1:], strict=False):
        changed = {layer_of(name): int((old[name] != new[name]).sum()) for name in old}
        assert {name: layer["changed"] for name, layer in step["layers"].items()} == changed
        assert list(step["layers"]) == ["model.embed", "model.layers.2", "model.layers.10"]
        assert step["dense_bytes"] == sum(tensor.nbytes for tensor in new.values())
        assert 0 < len(p2psync.diff(old, new)) - step["patch_bytes"] < 300  # a file also has a table and a root
        assert (step["patch_bits_per_s"], step["dense_bits_per_s"]) == (
            2 * step["patch_bytes"],
            2 * step["dense_bytes"],
        )
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG") and not err


def test_fp32_masters_get_advice_and_are_cast_as_a_trainer_would(profile, tmp_path):
    run = Run(shapes=SHAPES)
    for name in "ab":
        save(tmp_path / name, run.step())
        save(tmp_path / f"{name}32", run.masters)
    wide = tmp_path / "a32", tmp_path / "b32"
    assert "--dtype bfloat16" in profile(*wide)[1]
    (cast,), err = profile(*wide, dtype="bf16")
    (saved,), _ = profile(tmp_path / "a", tmp_path / "b")
    assert cast["layers"] == saved["layers"] and cast["changed"] and not err


def test_the_table_ends_in_a_command_that_runs(profile, nodes, tmp_path):
    run = Run(shapes=SHAPES)
    save(tmp_path / "checkpoint-100", run.step())
    save(tmp_path / "checkpoint-200", run.step() | {"$\\new\x1b[2J$.weight": torch.ones(3)})
    out, err = profile(tmp_path, as_json=False, plot=tmp_path / "run.svg")
    assert "100 steps apart" in err and "1 tensors of checkpoint-200" in err
    assert "\x1b" not in out and "model.layers.10" in out and "bit/s" in out
    nodes.run(*out.splitlines()[-1].partition("p2psync ")[2].split(), "--nodes", "3")


def test_checkpoints_that_do_not_differ(profile, tmp_path):
    save(tmp_path / "a", Run(shapes=SHAPES).state())
    (step,), _ = profile(tmp_path / "a", tmp_path / "a", plot=tmp_path / "same.png")
    assert (step["changed"], step["patch_bytes"]) == (0, 4)


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        ("a", {}, "two or more"),
        ("ab", {}, "no checkpoint at"),
        ("aa", {"step_seconds": 0}, "above 0"),
        ("aa", {"dtype": "int8"}, "dtype must be"),
    ],
)
def test_mistakes(profile, tmp_path, names, options, cause):
    save(tmp_path / "a", {"w": torch.ones(3)})
    with pytest.raises(p2psync.Error, match=cause):
        profile(*(tmp_path / name for name in names), **options)
