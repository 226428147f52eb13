"""Ctrl-C, wherever it falls, comes out as KeyboardInterrupt, and the next call is exact."""

import gc
import inspect
import sys
import threading
import time
from itertools import count

import numpy as np
import pytest
from numba.core import event

import p2psync
from p2psync.codec import sparse
from p2psync.codec.changes import find_change
from p2psync.codec.dtypes import layout_of
from p2psync.codec.jit import kernel
from p2psync.codec.pool import for_each
from tests.support.processes import PATIENCE
from tests.support.weights import Run, assert_same, clone


def interrupted_at(turn, call):
    """Python runs a signal's handler as a function begins. Returns whether `call` got as far as that many."""
    turns = count()
    raised = []

    def on_event(frame, kind, _):
        if kind == "call" and next(turns) >= turn and not is_finalizer(frame):
            raised.append(True)
            time.sleep(0.001)  # for other threads to get under way
            raise KeyboardInterrupt  # which also removes this hook

    try:
        sys.setprofile(on_event)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not raised, "the interrupt was swallowed"
    return False


def is_finalizer(frame):
    """Python itself drops what those raise, and what a generator raises while it is being collected."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:
        return True
    while frame is not None and "weakref" not in frame.f_code.co_filename and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


@pytest.fixture
def run():
    return Run(shapes={"a": (40, 50), "b": (30, 20)})


def test_in_the_codec():
    layout = layout_of("BF16")
    old = np.arange(4096, dtype=np.uint16).view(np.uint8)
    new = old.copy()
    new[::200] += 1

    def round_trip():
        positions, values = find_change(old, new, layout)
        payload = sparse.encode(old, positions, values, layout)
        change, decoded = sparse.decode(old, payload, layout)
        assert decoded.tobytes() == new.tobytes()
        assert sparse.encode(old, *change, layout) == payload
        assert sparse.count_changes(payload, 4096) == len(positions)

    round_trip()
    turn = 0
    while interrupted_at(turn, round_trip):
        round_trip()
        turn += 1
    assert turn > 10


@pytest.mark.parametrize("threads", [1, 2])
def test_in_diff_and_apply(run, threads):
    old = run.state()
    new = run.step(1e-5)
    patch = p2psync.diff(old, new)
    p2psync.apply(clone(old), patch)
    turn = 0
    while interrupted_at(turn, lambda: p2psync.diff(old, new, threads)):
        assert p2psync.diff(old, new, threads) == patch
        turn += 1
    assert turn > 10
    for turn in count():
        state = clone(old)
        if not interrupted_at(turn, lambda state=state: p2psync.apply(state, patch, threads)):
            break
        assert_same(state, old if state["a"].equal(old["a"]) else new)
    assert_same(state, new)


@pytest.mark.faults
def test_in_publish_and_in_a_subscribers_apply(run, nodes):
    publisher = nodes.publisher(threads=2)
    subscriber = nodes.subscriber(publisher.invite, threads=2)
    model = run.state()
    for _ in range(2):
        subscriber.wait(publisher.publish(run.step(1e-5)), PATIENCE)
        subscriber.apply(model)
    for turn in count(0, 17):
        state = run.step(1e-5)
        was_publishing = interrupted_at(turn, lambda state=state: publisher.publish(state))
        subscriber.wait(publisher.publish(state), PATIENCE)
        was_applying = interrupted_at(turn, lambda: subscriber.apply(model))
        gc.collect()  # Python can be interrupted as a `with` block ends, and then only this ends the lease
        subscriber.apply(model)
        assert_same(model, state)
        if not was_publishing and not was_applying:
            break
    assert turn > 70


def test_no_helper_works_on_after_an_interrupt():
    at_work = []

    def work(item):
        if threading.current_thread() is not threading.main_thread():
            at_work.append(item)
            time.sleep(0.005)
            at_work.remove(item)

    def work_on_all():
        for_each(work, range(8), 4)

    work_on_all()
    turn = 0
    while interrupted_at(turn, work_on_all):
        assert not at_work
        turn += 1
    assert turn > 5


def test_the_main_thread_never_compiles():
    """LLVM calls back into Python while it compiles, and an interrupt that falls there is dropped."""
    threads = []

    class Listener(event.Listener):
        def on_start(self, _):
            threads.append(threading.current_thread())

        def on_end(self, _):
            pass

    namespace = {}
    exec("def double(number): return 2 * number", namespace)  # with no file, so that it is in no cache
    with event.install_listener("numba:compile", Listener()):
        assert kernel(namespace["double"])(21) == 42
    assert threads and threading.main_thread() not in threads
