"""The trainer's requests on real nodes. The engines here only echo, so that each case can be staged."""

import os
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import p2psync
from p2psync.client.rollouts.engine_session import EngineSession, stop_if_abandoned
from p2psync.store.home.home import Home
from tests.support.processes import PATIENCE, eventually, free_port
from tests.support.weights import Run, clone

pytestmark = pytest.mark.integrations


class Echo:
    """Completes each prompt with its seed."""

    def __init__(self, nodes, invite, name, **options):
        self.subscriber = nodes.subscriber(invite, name, **options)
        self.home = Home(nodes.folder / name)
        self.id = self.subscriber.status()["id"]
        self.before = lambda request: None
        self.position = None
        self.attendant = None

    def serve(self, version):
        self.subscriber.wait(version, PATIENCE)
        self.position = self.subscriber.position
        self.attendant = self.attendant or EngineSession(self.home, True, self.generate)
        self.attendant.serves(self.position)

    def generate(self, request):
        self.before(request)
        return [
            p2psync.Rollout(prompt.tokens or [0], [seed % 2**31], [-1.0], prompt.text or "", "stop", self.position)
            for prompt, seed in request.samples()
        ]


class Swarm:
    """The trainer and both workers only dial out, so every request passes through the relay."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.run = Run(shapes={"w": (500,)})
        address = f"127.0.0.1:{free_port()}"
        nodes.run("init", "--home", "trainer", "--address", address)
        self.invite = nodes.folder / "trainer" / "invite"
        nodes.start("relay", self.invite, "--home", "relay", "--listen", address)
        self.publisher = nodes.publisher(listen=[])
        self.workers = [Echo(nodes, self.invite, name, listen=[]) for name in ("a", "b")]

    def step(self, workers=None):
        version = self.publisher.publish(self.run.step())
        for worker in self.workers if workers is None else workers:
            worker.serve(version)
        self.publisher.wait(version, len(self.workers if workers is None else workers), PATIENCE, serving=True)
        return version


@pytest.fixture(scope="module")
def shared(module_nodes):
    return Swarm(module_nodes)


@pytest.fixture
def swarm(shared):
    for worker in shared.workers:
        worker.before = lambda request: None
    shared.step()
    shared.publisher._publisher._engine_history.failed_at.clear()  # of an earlier test's staged faults
    return shared


def test_rollouts_come_back_in_order_with_their_version_and_node(swarm):
    rollouts = swarm.publisher.generate(["é\n", [5, 6], torch.tensor([7])], n=2, seed=10, batch_size=1)
    assert [(it.text, it.prompt_ids) for it in rollouts[::2]] == [("é\n", [0]), ("", [5, 6]), ("", [7])]
    assert [it.completion_ids for it in rollouts] == [[seed] for seed in range(10, 16)]
    assert {it.version for it in rollouts} == {swarm.publisher.version}
    assert {it.node for it in rollouts} == {worker.id for worker in swarm.workers}


def test_the_snippet(swarm):
    page = Path(__file__).parents[2] / "docs" / "integrations" / "rollouts.md"
    (snippet,), following = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), swarm.publisher.version + 1
    names = {"publisher": swarm.publisher, "model": swarm.run.step()}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(swarm.workers[0].serve, following)
        exec(snippet, names)
    assert [it.text for it in names["rollouts"]] == ["2 + 2 ="] * 4 + ["3 + 5 ="] * 4


def test_a_request_of_many_pieces(swarm):
    tokens = torch.randint(2**30, (400_000,)).tolist()
    assert swarm.publisher.generate([tokens])[0].prompt_ids == tokens


def test_a_faster_node_gets_more(swarm):
    slow, fast = swarm.workers
    slow.before = lambda request: time.sleep(0.5)
    shares = Counter(it.node for it in swarm.publisher.generate(["x"] * 20, batch_size=1))
    assert shares[fast.id] > shares[slow.id]


def test_only_nodes_within_max_lag_are_asked(swarm):
    behind, current = swarm.workers
    publisher = swarm.publisher
    version = swarm.step([current])
    assert publisher.lag(serving=True) == {behind.id: 1, current.id: 0}
    eventually(lambda: publisher.lag() == {behind.id: 0, current.id: 0})
    assert {it.node for it in publisher.generate(["x"] * 6, batch_size=1)} == {current.id}
    assert {it.version for it in publisher.generate(["x"] * 6, max_lag=1, batch_size=1)} == {version - 1, version}
    publisher.publish(swarm.run.step())
    with pytest.raises(p2psync.WaitTimeoutError, match=f"within max_lag: version {version + 1} is needed"):
        publisher.generate(["x"], timeout=0.5)
    with pytest.raises(p2psync.WaitTimeoutError, match="0 of the 2 nodes needed serve"):
        publisher.wait(nodes=2, timeout=0.5, serving=True)


def test_rollouts_from_older_weights_than_a_node_reported_are_not_taken(swarm):
    liar, honest = swarm.workers
    liar.position = liar.position._replace(version=liar.position.version - 1)
    assert {it.node for it in swarm.publisher.generate(["x"] * 4, batch_size=1)} == {honest.id}


def test_a_late_request_goes_to_another_node(swarm):
    (stuck, other), release, asked = swarm.workers, threading.Event(), []
    stuck.before = lambda request: (asked.append(request), release.wait(PATIENCE))
    try:
        assert {it.node for it in swarm.publisher.generate(["x"] * 4, batch_size=1)} == {other.id}
        assert asked
    finally:
        release.set()


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), p2psync.UsageError("no top_k here")])
def test_one_broken_engine_does_not_use_up_a_requests_tries(swarm, error):
    (broken, busy), asked = swarm.workers, []

    def fail(request):
        asked.append(request.prompts[0].seed)
        raise error

    broken.before = fail
    busy.before = lambda request: time.sleep(1)
    assert {it.node for it in swarm.publisher.generate(["x"] * 3, batch_size=1, seed=0)} == {busy.id}
    assert asked and len(asked) == len(set(asked))


def test_a_lone_request_gets_past_a_hung_engine_which_is_told_to_stop(swarm):
    swarm.publisher.generate(["x"] * 2)
    first = threading.Lock()
    stopped = threading.Event()

    def hang_once(request):
        if first.acquire(blocking=False):
            try:
                eventually(stop_if_abandoned)
            finally:
                stopped.set()

    for worker in swarm.workers:
        worker.before = hang_once
    assert len(swarm.publisher.generate(["x"], timeout=25)) == 1
    assert stopped.wait(PATIENCE / 3)


def test_an_engines_errors_reach_the_trainer_as_text(swarm):
    def refuse(error):
        def before(request):
            raise error

        for worker in swarm.workers:
            worker.before = before

    refuse(p2psync.UsageError("too \x1b[2Jlong"))
    with pytest.raises(p2psync.UsageError, match=r"refused a request for rollouts: too \\x1b\[2Jlong"):
        swarm.publisher.generate(["x"])
    refuse(RuntimeError("out of memory"))
    with pytest.raises(p2psync.EngineError, match=r"failed 5 times.*out of memory"):
        swarm.publisher.generate(["x"])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("one prompt", {}, "must be a list"),
        ([[]], {}, "prompt 0 must be"),
        ([[1, -2]], {}, "prompt 0 cannot be sent"),
        (["x"], {"temprature": 1}, "'temprature' is not a sampling option"),
        (["x"], {"top_p": 0}, "top_p"),
        (["x"], {"seed": [1, 2]}, "2 seeds for 1 prompts"),
        (["x"], {"batch_size": 0}, "batch_size"),
    ],
)
def test_wrong_arguments_are_named(shared, prompts, options, message):
    with pytest.raises(p2psync.UsageError, match=message):
        shared.publisher.generate(prompts, **options)


def test_a_request_that_dies_with_its_worker_goes_to_another(nodes):
    swarm = Swarm(nodes)
    swarm.step()
    doomed, other = swarm.workers
    pid = doomed.subscriber.status()["pid"]
    release = threading.Event()
    doomed.before = lambda request: (os.kill(pid, signal.SIGKILL), release.set())
    other.before = lambda request: release.wait(PATIENCE)
    assert [it.node for it in swarm.publisher.generate(["x"] * 2, batch_size=1)] == [other.id] * 2


def test_a_subscriber_serves_what_it_applied_and_takes_no_requests(nodes):
    publisher = nodes.publisher()
    run = Run(shapes={"w": (500,)})
    subscriber = nodes.subscriber(publisher.invite)
    model = clone(run.state())
    subscriber.wait(publisher.publish(run.state()), PATIENCE)
    subscriber.apply(model)
    assert publisher.wait(nodes=1, timeout=PATIENCE, serving=True) == 1
    publisher.wait(publisher.publish(run.step()), nodes=1, timeout=PATIENCE)
    assert list(publisher.lag(serving=True).values()) == [1]
    with pytest.raises(p2psync.WaitTimeoutError, match="none of the 1 nodes offers rollouts"):
        publisher.generate(["x"], max_lag=1, timeout=0.2)
