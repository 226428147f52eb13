"""The codec follows the link."""

import os

import pytest

import p2psync
from p2psync.codec.choice import Cost, cheapest
from p2psync.store.memory import encoder
from p2psync.store.memory.draft import Draft
from p2psync.tensors.capturing.capture import Capture
from p2psync.tensors.capturing.items import source_items
from p2psync.tensors.tensor_source import TensorSource
from tests.support.lab import Lab, author, open_replica
from tests.support.processes import PATIENCE
from tests.support.weights import Run, assert_same

COSTS = {"small": Cost(5000, 400e-6), "fast": Cost(8000, 100e-6)}  # even at 10 MB/s on one thread


@pytest.mark.parametrize(("rate", "threads", "best"), [(9e6, 1, "small"), (11e6, 1, "fast"), (11e6, 2, "small")])
def test_the_least_total_time_wins(rate, threads, best):
    assert cheapest(COSTS, rate, threads) == best


@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize(("rate", "best"), [(1e6, "small"), (1e9, "fast")])
def test_the_encoder_measures_both_codecs_on_the_patch_at_hand(tmp_path, monkeypatch, rate, best):
    run = Run()
    replica = open_replica(tmp_path)
    measured = {}
    measure = encoder.measure_codecs
    monkeypatch.setattr(encoder, "measure_codecs", lambda *sample: measured.update(measure(*sample)) or COSTS)
    author(replica, run.state(), os.urandom(16))
    capture = Capture(replica.current.weights, tmp_path, 1)
    capture.add(source_items(TensorSource(run.step())))
    table, changes, _ = capture.finish()
    chooser = encoder.PatchEncoder(Draft(replica.current.weights, table, tmp_path, changes), changes, None, 1)
    chooser.choose_codec(rate)
    assert chooser.codec == best
    assert 1000 < measured["small"].size < measured["fast"].size


@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize("rate", [1e5, 1e6])
def test_the_trainer_learns_the_swarms_throughput(tmp_path, rate):
    lab = Lab(tmp_path, rate=rate)
    trainer = lab.add("trainer")
    _ = lab.add("a", ["trainer"])
    lab.run(2)
    assert trainer.swarm._reporter.audience().bytes_per_second is None
    trainer.publish(Run().state())
    lab.converge()
    lab.run(20)  # idle time must not count
    assert trainer.swarm._reporter.audience().bytes_per_second == pytest.approx(rate, rel=0.1)


@pytest.mark.operations
def test_a_trainers_node_takes_the_fast_codec_once_it_knows_of_a_fast_link(nodes, tmp_path, monkeypatch):
    """In its node, the small codec is made to look so slow that any real link is fast."""
    (tmp_path / "sitecustomize.py").write_text(
        "from p2psync.codec import choice\n"
        "choice.measure_codecs = lambda *_: {'small': choice.Cost(1, 1000.0), 'fast': choice.Cost(2, 0.0)}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = Run()
    publisher = nodes.publisher()
    for _ in range(2):
        publisher.wait(publisher.publish(run.step()), nodes=0)
    assert publisher.status()["codec"] == "small"
    subscriber = nodes.subscriber(publisher.invite)
    publisher.wait(nodes=1, timeout=PATIENCE)
    for _ in range(2):
        publisher.wait(publisher.publish(run.step()), nodes=1, timeout=PATIENCE)
    assert publisher.status()["codec"] == "fast"
    assert_same(subscriber.state_dict(), run.state())


def test_users_can_fix_the_choice(nodes):
    run = Run()
    old = run.state()
    new = run.step()
    sizes = {}
    subscriber = nodes.subscriber(nodes.publisher().invite)
    for codec in ("small", "fast", "auto"):
        publisher = nodes.publisher(codec=codec)
        for state in (old, new):
            publisher.wait(publisher.publish(state), nodes=1, timeout=PATIENCE)
        assert_same(subscriber.state_dict(), new)
        status = publisher.status()
        sizes[codec] = status["patch"]["patch_bytes"]
        assert sizes[codec] == sizes[status["codec"]]
    assert sizes["small"] < 0.8 * sizes["fast"]
    assert len(p2psync.diff(old, new)) < 0.8 * len(p2psync.diff(old, new, codec="fast"))
    assert status["nodes"][0]["bytes_per_s"] > 0
