"""Asynchronous training on a new swarm: TRL's real AsyncGRPOTrainer through the gateway, and the plain example."""

import json
import os
import re

import pytest

from p2psync.integrations.gateway import Gateway
from tests.support.processes import LOOPBACK, free_port
from tests.support.training import ROOT

pytestmark = pytest.mark.integrations


def test_async_grpo_trains_through_the_gateway(nodes):
    port = free_port()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths, "TRL_EXPERIMENTAL_SILENCE": "1"}
    nodes.run("init", "--home", "run/trainer", "--address", f"127.0.0.1:{port}")
    flags = "--home", "worker", "--rollouts", "--http", "none", "--listen", LOOPBACK
    nodes.start("serve", "run/trainer/invite", *flags, env=environment)
    with Gateway(nodes.folder / "run/trainer", "127.0.0.1:0") as gateway:
        script = ["-m", "tests.integrations.trl.async_grpo_run"]
        nodes.run(gateway.root_url, f"127.0.0.1:{port}", program=script, env=environment)
    version, history = json.loads((nodes.folder / "result.json").read_text())
    steps = [logs for logs in history if "grad_norm" in logs]
    assert version == 5 and len(steps) == 4
    assert all(logs["grad_norm"] > 0 for logs in steps)
    # The first batch is of the trainer's own weights, so the workers' logprobs must be its own, up to bf16.
    ratio = steps[0].get("ratio") or steps[0]["sampling/importance_sampling_ratio/mean"]
    assert ratio == pytest.approx(1, abs=0.005)


def test_the_example_learns_while_workers_come_and_go(nodes):
    out, _ = nodes.run(program=[ROOT / "examples/async_grpo.py"], env=os.environ | {"OMP_NUM_THREADS": "1"})
    first, last = map(float, re.search(r"Reward: (\S+) at first, (\S+) at last", out).groups())
    assert first < 0.25 and last > 0.7
    assert max(map(int, re.findall(r"lag (\d+)", out))) == 2
    assert len(json.loads(re.search(r"Rollouts by worker: (.*)", out)[1])) == 3
