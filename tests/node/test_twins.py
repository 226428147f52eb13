"""A worker stays countable when its home is copied, or its clock is set back."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2psync.ipc.reasons import TWIN_EXPLANATION
from p2psync.node.identity import first_serial
from p2psync.node.monitoring.node_table import NodeTable
from p2psync.protocol import messages, records
from p2psync.store.home.home import Home
from tests.faults.busy import IDENTITY, SWARM_ID, Busy
from tests.support.crowd import report_from
from tests.support.processes import LOOPBACK, PATIENCE, eventually, read_until, without_addresses
from tests.support.weights import Run, assert_same

HOUR = 3600 * 10**9


def copy_home(nodes, name, copy):
    shutil.copytree(nodes.folder / name, nodes.folder / copy, ignore=shutil.ignore_patterns("*.sock"))


def own_report(busy, serial, is_contested=False):
    key = records.public_key_of(IDENTITY)
    report = records.Report(b"", SWARM_ID, key, serial, records.NOTHING, 0, is_contested=is_contested)
    return records.sign(report, IDENTITY).raw


def reports_of(busy):
    sent = [raw for message in busy.take(messages.Reports) for raw in message.reports]
    return [records.open_report(raw, SWARM_ID) for raw in sent]


def test_a_run_outranks_the_last_whatever_the_clock_says(monkeypatch):
    now = time.time_ns()
    assert first_serial(saved=0) > now + 100 * 365 * 24 * HOUR  # as a home of release 0.1.0 may have used
    serial = 0
    for clock in (now + HOUR, now, 0, 2**63, now):
        monkeypatch.setattr(time, "time_ns", lambda clock=clock: clock)
        last = serial
        serial = first_serial(serial)
        assert last + 10**9 < serial < 2**63 - 2**56


@pytest.mark.parametrize("text", ["", "soon", "-1", str(2**63)])
def test_a_damaged_serial_is_done_without(tmp_path, text):
    (tmp_path / "serial").write_text(text)
    assert Home(tmp_path).serial() == 0


def test_a_node_overtakes_an_earlier_run_and_knows_a_twin_by_its_answer():
    busy = Busy()
    busy.keep_talking(1)
    (first,) = reports_of(busy)
    busy.hear("honest", messages.Outdated(first.raw))
    assert not reports_of(busy)
    busy.hear("honest", messages.Outdated(own_report(busy, 10**12)))
    (second,) = reports_of(busy)
    assert second.serial > 10**12 and second.is_contested
    busy.hear("honest", messages.Outdated(second.raw))  # any member can replay that
    assert not busy.swarm.status().has_twin
    busy.hear("honest", messages.Outdated(own_report(busy, 10**13, is_contested=True)))
    assert busy.swarm.status().has_twin


def test_word_of_a_lost_report_goes_back_its_way_once():
    busy = Busy()
    lower, higher = (report_from(1, SWARM_ID, 1, serial).raw for serial in (5, 10**9))
    busy.hear("other", messages.Reports([lower]))
    for _ in range(3):
        busy.hear("honest", messages.Outdated(higher))
    assert busy.take(messages.Outdated, "other") == [messages.Outdated(higher)]
    busy.hear("faulty", messages.Reports([higher]))
    busy.hear("other", messages.Reports([lower]))
    assert busy.take(messages.Outdated, "other") == [messages.Outdated(higher)]


@pytest.mark.parametrize("both_run", [True, False])
def test_twins_that_cannot_part_are_named_and_a_restart_is_not(both_run):
    busy = Busy("seeding")
    for turn in range(3):
        for peer, serial in [("honest", 10**9 + turn * both_run), ("other", 5 + turn)]:
            busy.hear(peer, messages.Reports([report_from(1, SWARM_ID, 1, serial).raw]))
    (row,) = NodeTable(busy.swarm, None).rows(busy.now, 0).heard
    assert (row.explanation == TWIN_EXPLANATION) == both_run


@pytest.mark.operations
def test_of_two_workers_on_one_homes_copies_the_first_keeps_its_id(nodes):
    trainer = nodes.publisher()
    trainer.publish(Run(shapes={"w": (500,)}).state())
    with nodes.subscriber(trainer.invite, "a") as worker:
        trainer.wait(1, nodes=1, timeout=PATIENCE)
        first_id = worker.status()["id"]
    copy_home(nodes, "a", "b")
    first = nodes.subscriber(trainer.invite, "a")
    second = nodes.subscriber(trainer.invite, "b")
    assert trainer.wait(1, nodes=2, timeout=PATIENCE) == 2
    assert first.status()["id"] == first_id
    assert second.status()["id"] != first_id


@pytest.mark.operations
def test_workers_on_copies_of_one_home_all_count_and_keep_their_new_ids(nodes):
    run = Run(shapes={"w": (500,)})
    trainer = nodes.publisher()
    trainer.publish(run.state())
    with nodes.subscriber(trainer.invite, "a") as worker:
        trainer.wait(1, nodes=1, timeout=PATIENCE)
    for copy in "bc":
        copy_home(nodes, "a", copy)
    with ThreadPoolExecutor(3) as pool:
        workers = list(pool.map(lambda name: nodes.subscriber(trainer.invite, name), "abc"))
    state = run.step(1e-3)
    assert trainer.wait(trainer.publish(state), nodes=3, timeout=PATIENCE) == 3
    for worker in workers:
        worker.wait(2, PATIENCE)
        assert_same(worker.state_dict(), state)
    ids = eventually(lambda: len(found := {worker.status()["id"] for worker in workers}) == 3 and found)
    assert all(Home(nodes.folder / it).serial() > 2**62 for it in "abc")
    assert {records.peer_id_of(records.public_key_of(Home(nodes.folder / it).identity())) for it in "abc"} == ids


@pytest.mark.operations
def test_a_relay_keeps_its_id_when_moved_and_when_a_worker_runs_on_its_copy(nodes):
    trainer = nodes.publisher()
    trainer.publish(Run(shapes={"w": (500,)}).state())

    def start_relay(home):
        relay = nodes.start("relay", nodes.folder / "trainer/invite", "--home", home, "--listen", LOOPBACK)
        read_until(relay, "version 1")
        return relay

    relay = start_relay("relay")
    (relay_id,) = eventually(lambda: [node["id"] for node in trainer.status()["nodes"]])
    relay.terminate()
    relay.wait()
    for copy in ("moved", "worker"):
        copy_home(nodes, "relay", copy)
    start_relay("moved")
    address = f"/ip4/127.0.0.1/tcp/{Home(nodes.folder / 'moved').port()}/p2p/{relay_id}"
    worker = nodes.subscriber(without_addresses(trainer.invite), listen=[], peers=[address])
    trainer.wait(1, nodes=1, timeout=PATIENCE)
    assert {node["id"]: node["relay"] for node in trainer.status()["nodes"]} == {
        relay_id: True,
        worker.status()["id"]: False,
    }
