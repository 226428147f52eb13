"""The trainer's requests on real nodes. The engines here only echo, so that each case can be staged."""

import collections
import json
import os
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import msgspec
import pytest
import torch

import p2psync
from p2psync.client.rollouts import job_client
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.rollouts import PromptError
from tests.support.engines import EchoSwarm
from tests.support.processes import PATIENCE, eventually
from tests.support.weights import Run, clone

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def shared(module_nodes):
    return EchoSwarm(module_nodes)


@pytest.fixture
def swarm(shared):
    return shared.reset()


def test_rollouts_come_back_in_order_with_their_version_and_node(swarm):
    rollouts = swarm.publisher.generate(["é\n", [5, 6], torch.tensor([7])], n=2, seed=10, batch_size=1)
    assert [(it.text, it.prompt_ids) for it in rollouts[::2]] == [("é\n", [0]), ("", [5, 6]), ("", [7])]
    assert [it.completion_ids for it in rollouts] == [[seed] for seed in range(10, 16)]
    assert {it.version for it in rollouts} == {swarm.publisher.version}
    assert {it.node for it in rollouts} == {worker.id for worker in swarm.workers}


def test_the_snippet(swarm):
    page = Path(__file__).parents[2] / "docs" / "integrations" / "rollouts.md"
    (snippet, _), following = (
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL),
        swarm.publisher.version + 1,
    )
    names = {"publisher": swarm.publisher, "model": swarm.run.step()}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(swarm.workers[0].serve, following)
        exec(snippet, names)
    assert [it.text for it in names["rollouts"]] == ["2 + 2 ="] * 4 + ["3 + 5 ="] * 4


def test_the_snippet_that_overlaps(swarm):
    page = Path(__file__).parents[2] / "docs" / "integrations" / "rollouts.md"
    lags = []

    def train(model, rollouts):
        lags.append(swarm.publisher.version - min(it.version for it in rollouts))
        swarm.workers[0].serve(swarm.publisher.version)

    names = {"collections": collections, "publisher": swarm.publisher, "model": swarm.run.step(), "steps": 5}
    snippet = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    exec(snippet, names | {"next_prompts": lambda: ["x"], "train": train})
    assert len(lags) == 5 and max(lags) <= 2


def test_a_request_of_many_pieces(swarm):
    tokens = torch.randint(2**30, (400_000,)).tolist()
    assert swarm.publisher.generate([tokens])[0].prompt_ids == tokens


def test_a_faster_node_gets_more(swarm):
    slow, fast = swarm.workers
    slow.before = lambda request, asker: time.sleep(0.5)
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
    stuck.before = lambda request, asker: (asked.append(request), release.wait(PATIENCE))
    try:
        assert {it.node for it in swarm.publisher.generate(["x"] * 4, batch_size=1)} == {other.id}
        assert asked
    finally:
        release.set()


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), p2psync.UsageError("no top_k here")])
def test_one_broken_engine_does_not_use_up_a_requests_tries(swarm, error):
    (broken, busy), asked = swarm.workers, []

    def fail(request, asker):
        asked.append(request.prompts[0].seed)
        raise error

    broken.before = fail
    busy.before = lambda request, asker: time.sleep(1)
    assert {it.node for it in swarm.publisher.generate(["x"] * 3, batch_size=1, seed=0)} == {busy.id}
    assert asked and len(asked) == len(set(asked))


def test_a_lone_request_gets_past_a_hung_engine_which_is_told_to_stop(swarm):
    swarm.publisher.generate(["x"] * 2)
    first = threading.Lock()
    stopped = threading.Event()

    def hang_once(request, asker):
        if first.acquire(blocking=False):
            eventually(lambda: asker.is_cancelled)
            stopped.set()

    for worker in swarm.workers:
        worker.before = hang_once
    assert len(swarm.publisher.generate(["x"], timeout=25)) == 1
    assert stopped.wait(PATIENCE / 3)


def test_an_engines_errors_reach_the_trainer_as_text(swarm):
    def refuse(error):
        def before(request, asker):
            raise error

        for worker in swarm.workers:
            worker.before = before

    refuse(p2psync.UsageError("too \x1b[2Jlong"))
    with pytest.raises(p2psync.UsageError, match=r"refused prompt 0: too \\x1b\[2Jlong"):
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
        ([[{"role": json.loads("[" * 200 + "]" * 200)}]], {}, "nested only 100 deep"),
        (["x"], {"min_tokens": 9, "max_tokens": 8}, "min_tokens is more"),
        (["x"], {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable of a template"),
        (
            ["x", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a"}}]}]],
            {},
            "prompt 1",
        ),
    ],
)
def test_wrong_arguments_are_named(shared, prompts, options, message):
    with pytest.raises(p2psync.UsageError, match=message):
        shared.publisher.generate(prompts, **options)


def test_calls_from_many_threads_share_the_engines(swarm):
    swarm.stage(lambda request, asker: time.sleep(0.02))
    with ThreadPoolExecutor(12) as pool:
        rollouts = list(pool.map(lambda number: swarm.publisher.generate([[number]])[0], range(60)))
    assert [it.prompt_ids for it in rollouts] == [[number] for number in range(60)]
    assert min(sum(it.node == worker.id for it in rollouts) for worker in swarm.workers) >= 10


def test_a_large_n_is_split_and_keeps_its_seeds(swarm):
    rollouts = swarm.publisher.generate(["x"], n=100, seed=0)
    assert [it.completion_ids for it in rollouts] == [[seed] for seed in range(100)]
    assert len({it.node for it in rollouts}) == 2


def test_the_turns_of_an_episode_go_to_the_engine_with_their_prefix(swarm):
    swarm.offer(*[Offer(Ability.EXCHANGES | Ability.PREFIX_CACHE, 8)] * 2)
    episodes = [[number] * 40 for number in range(3)]
    turns = [[swarm.publisher.generate([each + [9] * 30 * turn])[0].node for each in episodes] for turn in range(4)]
    assert turns == turns[:1] * 4 and len(set(turns[0])) == 2


def test_a_call_outlasts_publishing_and_names_its_first_and_last_version(swarm):
    release = threading.Event()
    swarm.stage(lambda request, asker: release.wait(PATIENCE))
    first = swarm.publisher.version
    future = swarm.publisher.submit(["x"])
    eventually(lambda: any(worker.requests for worker in swarm.workers))
    last = swarm.step()
    assert not future.done()
    release.set()
    (rollout,) = future.result(PATIENCE)
    assert (rollout.version, rollout.last_version) == (first, last)


def test_the_lag_counts_from_the_version_at_the_call(swarm):
    for worker in swarm.workers:
        worker.session.serves(None)
    eventually(lambda: set(swarm.publisher.lag(serving=True).values()) == {swarm.publisher.version})
    earlier = swarm.publisher.submit(["x"])
    version = swarm.publisher.publish(swarm.run.step())
    later = swarm.publisher.submit(["x"])
    swarm.workers[0].session.serves(swarm.workers[0].position)
    assert earlier.result(PATIENCE)[0].version == version - 1 and not later.done()
    swarm.workers[1].serve(version)
    assert later.result(PATIENCE)[0].version == version


def test_cancelling_stops_the_engines_and_drops_what_waits(swarm):
    askers = []
    swarm.stage(lambda request, asker: (askers.append(asker), eventually(lambda: asker.is_cancelled)))
    future = swarm.publisher.submit(["x"] * 50, batch_size=1)
    eventually(lambda: len(askers) == 2)
    swarm.stage(lambda request, asker: None)
    assert future.cancel() and wait([future], PATIENCE).done
    eventually(lambda: all(asker.is_cancelled for asker in askers))
    assert len(swarm.publisher.generate(["y"] * 4)) == 4
    assert sum(request.prompts[0].text == "x" for worker in swarm.workers for request in worker.requests) < 10


def test_a_bad_prompt_fails_only_its_call_and_is_named(swarm):
    def refuse(request, asker):
        for index, prompt in enumerate(request.prompts):
            if prompt.text == "bad":
                raise PromptError(index, "it is too long")

    swarm.stage(refuse)
    bad, good = (swarm.publisher.submit(["x"] * 7 + [text, "x"], n=2, batch_size=3) for text in ("bad", "good"))
    assert len(good.result(PATIENCE)) == 18
    with pytest.raises(p2psync.UsageError, match=r"^'?[ab]\b.* refused prompt 7: it is too long"):
        bad.result(PATIENCE)


def test_a_full_queue_says_so(swarm, monkeypatch):
    monkeypatch.setattr(job_client, "MAX_JOBS", 3)
    swarm.publisher.publish(swarm.run.step())
    *waiting, refused = (swarm.publisher.submit(["x"]) for _ in range(4))
    with pytest.raises(p2psync.QueueFullError, match="is full, with 3 calls"):
        refused.result(0)
    waiting.pop().cancel()
    waiting.append(swarm.publisher.submit(["x"]))
    swarm.step()
    assert [len(future.result(PATIENCE)) for future in waiting] == [1] * 3


def test_an_engine_with_no_offer_gets_only_what_release_one_knows(swarm):
    old, new = swarm.workers
    swarm.offer(Offer(), new.offer)
    assert {
        it.node
        for it in swarm.publisher.generate(
            ["x"] * 6, batch_size=1, top_k=-1, min_p=0.0, repetition_penalty=1.0, stop=[]
        )
    } == {old.id, new.id}
    assert {it.node for it in swarm.publisher.generate(["x"] * 6, batch_size=1, stop="y")} == {new.id}
    for request in old.requests:
        assert msgspec.to_builtins(request) | {"prompts": []} == {"prompts": [], "sampling": {}}
    swarm.offer(Offer(), Offer())
    with pytest.raises(p2psync.UsageError, match=r"They run release 0\.1\.0, so upgrade"):
        swarm.publisher.generate(["x"], min_p=0.1)


def test_a_request_that_dies_with_its_worker_goes_to_another(nodes):
    swarm = EchoSwarm(nodes)
    swarm.step()
    doomed, other = swarm.workers
    pid = doomed.subscriber.status()["pid"]
    release = threading.Event()
    doomed.before = lambda request, asker: (os.kill(pid, signal.SIGKILL), release.set())
    other.before = lambda request, asker: release.wait(PATIENCE)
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
