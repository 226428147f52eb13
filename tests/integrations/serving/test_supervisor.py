"""How `serve` outlives its engine, on real nodes. The engine here runs no model, so that faults can be staged."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import p2psync
from p2psync.integrations.serving import supervisor
from p2psync.integrations.serving.engine import Engine, Overtaken, RestartNeeded, ServeContext
from p2psync.integrations.serving.failed_proof import FailedProof
from p2psync.integrations.serving.supervisor import Supervisor
from tests.support.processes import PATIENCE, eventually, without_addresses

pytestmark = pytest.mark.integrations


class Over(BaseException):
    pass


class Staged(Engine):
    """A version's side file says what loading it does."""

    def __init__(self):
        self.serving = None
        self.is_closed = False
        self.is_dead = False

    def start(self, context):
        self._context = context
        self._shape = self._config().get("shape")
        return self.reload()

    def reload(self):
        self.serving = None
        position = self._context.subscriber.position
        config = self._config()
        if config.get("shape") != self._shape:
            raise RestartNeeded("its config has changed")
        if "fault" in config:
            kind = {"engine": p2psync.EngineError, "usage": p2psync.UsageError, "bug": KeyError}[config["fault"]]
            raise kind(config.get("cause", "it lacks a tensor"))
        self.serving = position
        return position

    update = reload

    def _config(self):
        return json.loads(self._context.subscriber.files()["config.json"])

    def check(self):
        if self.is_dead:
            raise p2psync.EngineError("it was killed")

    def generate(self, request, asker):
        raise NotImplementedError

    def close(self):
        self.is_closed = True
        self.serving = None


class Serve:
    def __init__(self, subscriber):
        self.subscriber = subscriber
        self.engines = []
        self.seen = None  # the version in the latest status
        self._is_over = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        context = ServeContext(subscriber._session, subscriber, None, False, print)
        self.run = self._pool.submit(Supervisor(self._make_engine).run, context, self._observe)

    def _make_engine(self):
        self.engines.append(Staged())
        return self.engines[-1]

    def _observe(self, status):
        self.seen = status.version
        if self._is_over.is_set():
            raise Over

    def stop(self):
        self._is_over.set()
        self._pool.shutdown()


@pytest.fixture
def serve(nodes):
    started = []

    def start(invite, **options):
        started.append(Serve(nodes.subscriber(invite, **options)))
        return started[-1]

    yield start
    for each in started:
        each.stop()


def publish(publisher, **config):
    publisher.files = {"config.json": json.dumps(config).encode()}
    return publisher.publish({"w": torch.randn(4).bfloat16()})


def served(publisher, version):
    return publisher.wait(version, 1, PATIENCE, serving=True)


def row(publisher):
    (node,) = publisher.status()["nodes"]
    return node["serving"], node["reason"], node["explanation"]


def test_a_bad_version_is_reported_and_the_next_good_one_is_served(nodes, serve, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE_SECONDS", 3600)  # so only a new version starts an engine
    publisher = nodes.publisher()
    worker = serve(publisher.invite)
    served(publisher, publish(publisher))

    publish(publisher, fault="engine", cause="no \x1b[2Jlayer " + "é" * 500)
    eventually(lambda: row(publisher)[1] == "engine_failed")
    assert row(publisher)[0] == 0
    assert row(publisher)[2].startswith("engine failed: no \\x1b[2Jlayer éé")
    assert eventually(lambda: worker.engines[0].is_closed)
    with pytest.raises(p2psync.WaitTimeoutError, match=r"engine failed: no .*layer"):
        publisher.wait(serving=True, timeout=0)
    eventually(lambda: any("has failed: no" in it.message and it.name == "p2psync.node" for it in caplog.records))

    for fault in ("usage", "bug"):  # neither is the command's, which has worked
        publish(publisher, fault=fault, cause=fault)
        eventually(lambda fault=fault: fault in worker.subscriber.status()["explanation"])
    served(publisher, publisher.rollback(1))
    assert row(publisher) == (5, None, None)
    assert not worker.run.done()


def test_an_engine_that_dies_starts_again_after_ever_longer_pauses(nodes, serve, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "_LONGEST_PAUSE_SECONDS", 0.04)
    publisher = nodes.publisher()
    worker = serve(publisher.invite)
    publish(publisher)
    with caplog.at_level(logging.INFO, "p2psync"):
        for count in range(1, 5):
            eventually(lambda count=count: len(worker.engines) == count and worker.engines[-1].serving)
            worker.engines[-1].is_dead = True
        eventually(lambda: len(worker.engines) == 5 and worker.engines[-1].serving)
        served(publisher, publish(publisher, shape="another"))
    pauses = [it.p2psync["retry_s"] for it in caplog.records if "retry_s" in getattr(it, "p2psync", {})]
    assert pauses == [0.01, 0.02, 0.04, 0.04, 0]
    assert [engine.is_closed for engine in worker.engines] == [True] * 5 + [False]


def test_a_fault_in_the_command_ends_serve_but_a_bad_first_version_does_not(nodes, serve):
    publisher = nodes.publisher()
    worker = serve(publisher.invite)
    publish(publisher, fault="engine")
    eventually(lambda: worker.subscriber.status()["reason"] == "engine_failed")
    publish(publisher, fault="usage", cause="there is no such flag")
    with pytest.raises(p2psync.UsageError, match="no such flag"):
        worker.run.result(PATIENCE)


def overtake_starts(monkeypatch, publishers):
    """While each of the first starts loads, the next of `publishers` publishes a version that needs a restart."""
    start = Staged.start
    waiting = list(publishers)

    def start_slowly(engine, context):
        if not waiting:
            return start(engine, context)
        engine._context = context
        engine._shape = "older"
        loaded = context.subscriber.position
        context.subscriber.wait(publish(waiting.pop(0)), PATIENCE)
        raise Overtaken(RestartNeeded("another has come"), loaded, lambda: setattr(engine, "serving", loaded))

    monkeypatch.setattr(Staged, "start", start_slowly)


def test_a_trainer_that_outruns_every_start_is_still_served(nodes, serve, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_KEPT_STARTS", 1e9)
    publisher = nodes.publisher()
    publish(publisher)
    overtake_starts(monkeypatch, [publisher] * 100)
    worker = serve(publisher.invite)
    eventually(lambda: worker.subscriber.status()["serving"] == 2)
    worker.subscriber.wait(publish(publisher), PATIENCE)
    eventually(lambda: worker.seen == 4)
    worker.seen = None
    eventually(lambda: worker.seen == 4)  # so it has acted on the status before
    assert [engine.serving for engine in worker.engines] == [None, (0, 0, 2)]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_an_overtaken_engine_is_replaced_after_its_while(nodes, serve, monkeypatch):
    publisher = nodes.publisher()
    publish(publisher)
    overtake_starts(monkeypatch, [publisher] * 2)
    worker = serve(publisher.invite)
    assert eventually(lambda: len(worker.engines) == 3 and worker.engines[2].serving) == (0, 0, 3)


def test_a_takeover_does_not_wait_for_an_overtaken_engine(nodes, serve, monkeypatch):
    monkeypatch.setattr(supervisor, "_KEPT_STARTS", 1e9)
    with nodes.publisher() as first:
        publish(first)
        overtake_starts(monkeypatch, [first] * 2)
        worker = serve(first.invite)
        eventually(lambda: worker.subscriber.status()["serving"] == 2)
    second = nodes.publisher(takeover=True, peers=worker.subscriber.addresses)
    served(second, publish(second))
    assert worker.engines[-1].serving.term != (0, 0)


def test_a_stop_that_a_library_turns_into_an_error_still_ends_serve(nodes, serve, monkeypatch):
    def start(engine, context):
        try:
            raise SystemExit(143)
        finally:
            raise ImportError("initialization failed")

    monkeypatch.setattr(Staged, "start", start)
    publisher = nodes.publisher()
    publish(publisher)
    with pytest.raises(SystemExit, match="143"):
        serve(publisher.invite).run.result(PATIENCE)


def test_a_failed_proof_is_tried_again_after_ten_starts_or_for_another_model():
    failed = FailedProof()
    assert failed.count_start("one") is None
    failed.note("one", "it did not move")
    assert failed.count_start("another") is None
    assert [failed.count_start("one") for _ in range(11)] == ["it did not move"] * 10 + [None]


@pytest.mark.faults
def test_an_engine_stops_serving_weights_from_a_replaced_key(nodes, serve):
    nodes.run("init", "--home", "trainer", "--address", "127.0.0.1:1")
    nodes.run("key", "delegate", "--home", "trainer")
    leaked = nodes.folder / "leaked.key"
    leaked.write_bytes((nodes.folder / "trainer/trainer.key").read_bytes())
    with nodes.publisher(files={"config.json": b"{}"}) as trainer:
        invite = without_addresses(trainer.invite)
        worker = serve(invite, peers=trainer.addresses)
        served(trainer, trainer.publish({"w": torch.randn(1_000_000).bfloat16()}))
    peers = worker.subscriber.addresses
    with nodes.publisher("thief", invite=invite, key=leaked, takeover=True, peers=peers) as thief:
        served(thief, publish(thief))
    nodes.run("key", "replace", "--home", "trainer")

    with nodes.publisher(peers=peers, max_upload=12_500):  # so that the honest weights take minutes
        eventually(lambda: worker.engines[0].is_closed)
        assert worker.subscriber.status()["is_revoked"] and not worker.engines[-1].serving
    nodes.publisher(peers=peers)
    assert eventually(lambda: worker.engines[-1].serving) == (2, 0, 1)
