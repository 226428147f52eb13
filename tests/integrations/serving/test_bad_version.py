"""A real `serve` through a version that its engine cannot load."""

import subprocess

import pytest

import p2psync
from tests.support.models import tiny_model
from tests.support.processes import LOOPBACK, PATIENCE, eventually

pytestmark = pytest.mark.integrations


def test_the_trainer_hears_the_cause_and_a_rollback_brings_the_worker_back(nodes):
    model = tiny_model()
    publisher = nodes.publisher()
    flags = "--home", "worker", "--listen", LOOPBACK, "--http", "none", "--rollouts", "--name", "gpu-7"
    server = nodes.start("serve", "trainer/invite", *flags, stderr=subprocess.DEVNULL)
    publisher.wait(publisher.publish(model), 1, 2 * PATIENCE, serving=True)
    (before,) = publisher.generate([[1, 5, 6]], max_tokens=4, seed=0)

    publisher.files = {"config.json": model.config.to_json_string().encode()}
    publisher.publish({name: tensor for name, tensor in model.state_dict().items() if ".layers.1." not in name})
    eventually(lambda: publisher.status()["nodes"][0]["reason"] == "engine_failed")
    with pytest.raises(p2psync.WaitTimeoutError, match=r"at gpu-7 \(\w{5}\), the engine failed: .*layers\.1\."):
        publisher.generate([[1, 5, 6]], max_lag=5, timeout=0.5)

    version = publisher.rollback(1)
    (after,) = publisher.generate([[1, 5, 6]], max_tokens=4, seed=0, timeout=PATIENCE)
    assert (after.version, after.logprobs) == (version, before.logprobs)
    assert server.poll() is None
