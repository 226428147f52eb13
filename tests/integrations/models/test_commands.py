"""Quantised versions through the commands: `publish`, `profile`, `join --out`, `export` and a mirror."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import nudge
from tests.support.processes import LOOPBACK, PATIENCE, read_until, without_addresses
from tests.support.weights import assert_same
from tests.support.zoo import model_of

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two steps as prime-rl saves them, with the config only in the base's folder."""
    folder = tmp_path_factory.mktemp("run")
    model = model_of("Qwen3MoeForCausalLM", dtype=torch.bfloat16)
    model.config.save_pretrained(folder / "base")
    for step in (7, 8):
        nudge(model, step)
        model.save_pretrained(folder / f"step_{step}")
        (folder / f"step_{step}/config.json").unlink()
    return folder, model


def test_every_way_out_gives_the_quantised_checkpoint(nodes, pair, run):
    folder, model = run
    expected = pair.publish(model, quantize="int4")
    files = ["--files", folder / "base"]
    flags = ["--quantize", "int4", *files, "--listen", LOOPBACK, "--mirror", "mirror"]
    read_until(nodes.start("publish", folder / "step_7", "--home", "trainer", *flags), "Serving until stopped")
    nodes.run("publish", folder / "step_8", "--home", "trainer", *files)  # the node knows the format
    until = ["--until", 2, "--timeout", PATIENCE]
    nodes.run("join", "trainer/invite", "--home", "a", "--listen", LOOPBACK, "--out", "joined", *until)
    nodes.run("export", "--home", "a", "-o", "exported")
    invite = without_addresses((nodes.folder / "trainer/invite").read_text())
    reader = nodes.subscriber(invite, "b", [], mirror=nodes.folder / "mirror")
    reader.wait(2, PATIENCE)
    reader.save(nodes.folder / "mirrored")
    assert reader.status()["patch"]["step"] == 8
    for name in ("joined/current", "exported", "mirrored"):
        assert_same(load_file(nodes.folder / name / "model.safetensors"), expected)
        config = json.loads((nodes.folder / name / "config.json").read_text())
        assert config["quantization_config"]["format"] == "pack-quantized"


def test_profile_shows_the_bytes_and_the_error(nodes, pair, run):
    folder, model = run
    out, _ = nodes.run("profile", folder, "--quantize", "fp8", "--files", folder / "base", "--json")
    found = json.loads(out)["quantize"]
    assert 0 < found["layer_patch_bytes"] < found["patch_bytes"]
    (unquantised,) = json.loads(nodes.run("profile", folder, "--json")[0])["steps"]
    assert found["plain_layer_patch_bytes"] < found["plain_patch_bytes"]
    assert found["plain_patch_bytes"] == pytest.approx(unquantised["patch_bytes"], rel=0.01)
    plain = pair.publish(model)
    state = pair.publish(model, quantize="fp8")
    names = [name for name in state if f"{name}_scale" in state]
    exact = torch.cat([plain[name].float().flatten() for name in names])
    held = torch.cat([(state[name].float() * state[f"{name}_scale"]).flatten() for name in names])
    assert found["error"] == pytest.approx(((held - exact).norm() / exact.norm()).item(), rel=1e-3)


def test_without_a_config_the_cure_is_named(nodes, run):
    assert "--files" in nodes.fails("profile", run[0], "--quantize", "fp8")
