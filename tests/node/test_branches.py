"""Across a fork or a change of trainer, a node counts only with the weights that this trainer stands behind."""

import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace

import p2psync
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.node.monitoring.node_table import NodeTable
from p2psync.node.monitoring.recent_patches import RecentPatches
from p2psync.protocol import messages, records
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.protocol.records import NOTHING, Position, Report
from p2psync.protocol.rollouts import Rollout
from p2psync.store.home.home import Home
from p2psync.swarm import events
from tests.faults.world import World
from tests.support.crowd import key_of, report_from
from tests.support.lab import ROOT, ROOTS
from tests.support.processes import PATIENCE, eventually, free_port
from tests.support.weights import Run

pytestmark = pytest.mark.usefixtures("no_fsync")


def rows_at(host):
    """By name, what each node holds and serves."""
    node_table = NodeTable(host.swarm, None)
    names = {node.id: name for name, node in host.lab.nodes.items()}
    return {names.get(row.id): (row.version, row.serving) for row in node_table.rows(host.lab.now, 0).heard}


def tell(host, seal, serial, is_marked=True, reason=Reason.NONE):
    """A report that arrives ahead of any other news. One with no marks is as release 0.1.0 makes it."""
    key = key_of(1)
    mark = seal.mark if is_marked else b""
    report = Report(b"", records.swarm_id(ROOT), records.public_key_of(key), serial, seal.position, 0)
    report = replace(report, serving=seal.position, held_mark=mark, serving_mark=mark)
    report = replace(report, vitals=Vitals(condition=Condition(reason)))
    host.handle(events.Received(next(iter(host.links)), messages.Reports([records.sign(report, key).raw])))
    return rows_at(host)[None]


@pytest.fixture
def split(tmp_path):
    """Two trainers share version 1, and each has given its own worker a version 2. Neither knows of the other."""
    world = World(tmp_path, 0)
    run = Run(shapes={"w": (500,)})
    world.may_fork = True
    trainer = world.start("trainer1", credentials=ROOTS)
    world.first = trainer.publish(run.step(1e-3))
    shutil.copytree(tmp_path / "trainer1", tmp_path / "rival")
    world.split(["rival", "theirs"])
    rival = world.start("rival", credentials=ROOTS)
    workers = world.start("ours", ["trainer1"]), world.start("theirs", ["rival", "trainer1"])
    world.own = trainer.publish(run.step(1e-3))
    world.other = rival.publish(run.step(1e-3))
    world.run(until=lambda: all(worker.version == 2 for worker in workers))
    for worker in workers:
        worker.handle(events.Serving(worker.held, 1))
    world.later = rival.publish(run.step(1e-3))
    world.step = lambda: run.step(1e-3)
    rival.stop()
    world.run(1)
    return world


def test_the_other_branch_does_not_count_before_the_fork_is_known(split):
    trainer = split.nodes["trainer1"]
    patches = RecentPatches()
    patches.note_held(split.own, trainer.replica.current.weights.table)
    patches.begin(split.own.position, [report_from(1, records.swarm_id(ROOT), 1)], split.now)
    trainer.on_report = lambda report: patches.note_report(report, split.now)
    assert tell(trainer, split.first, 1) == tell(trainer, split.first, 2, is_marked=False) == (1, 1)
    assert tell(trainer, split.other, 3) == (0, 0)
    assert tell(trainer, split.other, 4, is_marked=False, reason=Reason.FORK) == (0, 0)
    assert tell(trainer, split.later, 5) == tell(trainer, split.later, 6, is_marked=False) == (0, 0)
    assert patches.infos()[0].spread.reached == 0
    assert tell(trainer, split.own, 7) == tell(trainer, split.own, 8, is_marked=False) == (2, 2)
    assert patches.infos()[0].spread.reached == 1
    assert trainer.swarm.status().fork is None


def test_the_other_branch_does_not_count_in_a_fork_nor_after_the_takeover(split):
    trainer = split.nodes["trainer1"]
    theirs = split.nodes["theirs"]
    split.split([])
    split.run(until=lambda: "theirs" in rows_at(trainer) and trainer.swarm.status().fork)
    assert rows_at(trainer) == {"ours": (2, 2), "theirs": (0, 0)}
    assert tell(trainer, split.other, 1, is_marked=False) == (0, 0)

    trainer.stop()
    heir = split.start("trainer1", credentials=ROOTS, takeover=True)
    version = heir.publish(split.step()).position.version
    split.run(until=lambda: theirs.held == heir.held)
    split.run(15)
    assert rows_at(heir) == {"ours": (version, 2), "theirs": (version, 0)}  # both engines still serve a version 2
    assert tell(heir, split.other, 1, is_marked=False) == (0, 0)
    theirs.handle(events.Serving(theirs.held, 1))
    split.run(1)
    assert rows_at(heir)["theirs"] == (version, version)


def test_a_replaced_trainer_does_not_count_its_successors_versions(split):
    trainer = split.nodes["trainer1"]
    heir = split.start("heir", ["ours"], credentials=ROOTS, takeover=True)
    split.run(until=lambda: heir.term.is_active)
    seal = heir.publish(split.step())
    split.run(until=lambda: trainer.swarm._history.head == seal)
    assert trainer.held.term == NOTHING.term
    assert tell(trainer, seal, 1) == (0, 0)


def test_wait_and_lag_after_a_trainers_home_is_restored_from_a_backup(nodes):
    run = Run(shapes={"w": (500,)})
    address = f"127.0.0.1:{free_port()}"
    with nodes.publisher(listen=address) as trainer:
        trainer.wait(trainer.publish(run.step(1e-3)), nodes=0)
        shutil.copytree(nodes.folder / "trainer", nodes.folder / "backup", ignore=shutil.ignore_patterns("*.sock"))
        with nodes.subscriber(trainer.invite, listen=[]) as worker:
            worker.wait(trainer.publish(run.step(1e-3)), PATIENCE)
    trainer = nodes.publisher("backup", listen=address)
    assert trainer.publish(run.step(1e-3)) == 2
    nodes.subscriber(trainer.invite, listen=[])
    eventually(trainer.lag)
    assert list(trainer.lag().values()) == [2]
    for count in (1, 0):
        with pytest.raises(p2psync.ForkError):
            trainer.wait(2, nodes=count, timeout=PATIENCE)


@pytest.mark.faults
def test_generate_takes_no_rollout_of_an_earlier_trainer_that_the_row_does_not_vouch_for(nodes):
    run = Run(shapes={"w": (500,)})
    address = f"127.0.0.1:{free_port()}"
    with nodes.publisher(listen=address) as trainer:
        worker = nodes.subscriber(trainer.invite, listen=[])
        worker.wait(trainer.publish(run.state()), PATIENCE)
    heir = nodes.publisher(listen=address, takeover=True)
    heir.wait(heir.publish(run.step(1e-3)), nodes=1, timeout=PATIENCE)
    ancestor = Position(0, 0, 1)
    rivals = Position(0, 0, 2)
    positions = iter([rivals, ancestor])

    def generate(request, asker):
        return [Rollout([1], [2], [-1.0], "", "length", next(positions))]

    with closing(EngineSession(Home(nodes.folder / "worker"), is_engine=True, generate=generate)) as engine:
        engine.serves(ancestor)
        (rollout,) = heir.generate([[1]], max_lag=1, timeout=PATIENCE)
    assert rollout.position == ancestor
