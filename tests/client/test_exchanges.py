"""Both ends of a session of exchanges, joined by a link on which a test can hold an answer up."""

import threading
from types import SimpleNamespace

import pytest
import trio

from p2psync.client.rollouts import exchange_desk
from p2psync.client.rollouts.exchange_desk import ExchangeDesk
from p2psync.client.rollouts.task_runner import TaskRunner
from p2psync.ipc import payloads
from p2psync.node.scheduling.engine_link import ExchangeSession
from p2psync.protocol.exchanges import Exchange, Task
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import Delta, Prompt, Request, Sampling
from tests.support.processes import PATIENCE, eventually

pytestmark = pytest.mark.timeout(PATIENCE)

REQUEST = Request([Prompt(0, [1])], Sampling())


def answer(desk, session, number, answered=0):
    task = Task(number, payloads.for_bundling(REQUEST))
    return desk.answer(Exchange(bytes([session]) * 16, number, answered, [task]), lambda: False)


def test_an_exchange_after_a_slow_answer_is_answered(monkeypatch):
    monkeypatch.setattr(exchange_desk, "_IDLE_SECONDS", 0)
    desk = ExchangeDesk(TaskRunner(lambda request, asker: [], 1))
    assert [answer(desk, 1, number).number for number in (0, 1)] == [0, 1]
    answer(desk, 2, 0)  # at which the first session is forgotten
    assert answer(desk, 1, 2) is None


def test_a_session_that_another_process_began_is_ended(monkeypatch):
    monkeypatch.setattr(exchange_desk, "_FORGET_SECONDS", 0)
    desk = ExchangeDesk(TaskRunner(lambda request, asker: [], 1))
    assert answer(desk, 1, 1, answered=1) is None and answer(desk, 2, 1) is None


def test_a_stream_is_cancelled_though_no_exchange_is_open():
    has_stopped = threading.Event()

    def generate(request, asker):
        asker.stream(Delta(0, [1], [-1.0], "", NOTHING))
        eventually(lambda: asker.is_cancelled)
        has_stopped.set()

    class Attempt:
        id = 0
        slice = SimpleNamespace(request=REQUEST, job=SimpleNamespace(terms=SimpleNamespace(is_streamed=True)))

    async def call(payload):
        return payloads.encode(await trio.to_thread.run_sync(desk.answer, payloads.decode_call(payload), lambda: False))

    desk = ExchangeDesk(TaskRunner(generate, 1))
    session = ExchangeSession(call, SimpleNamespace(note_delta=lambda attempt, _: session.cancel(attempt)), lambda: 0.2)
    session.start(Attempt())
    trio.run(session.run)
    assert has_stopped.wait(PATIENCE / 3)
