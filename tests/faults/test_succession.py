"""Takeovers, forks, keys and secrets, on real processes."""

import shutil
import stat

import pytest
from safetensors.torch import load_file, save_file

import p2psync
from p2psync.ipc.connection import ask_status
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE, eventually, free_port, read_until, without_addresses
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.faults


def status_of(nodes, name):
    return ask_status(Home(nodes.folder / name))


def assert_reaches(worker, publisher, state):
    assert worker.wait(publisher.version, PATIENCE) == publisher.version
    assert worker.position == publisher.position
    assert_same(worker.state_dict(), state)


def test_a_takeover_syncs_goes_on_in_a_new_epoch_and_stops_the_old_trainer(nodes):
    run = Run()
    save_file(run.state(), nodes.folder / "1.safetensors")
    save_file(run.step(), nodes.folder / "2.safetensors")
    old = nodes.start("publish", "1.safetensors", "2.safetensors", "--home", "old", "--listen", LOOPBACK)
    read_until(old, "Serving")
    swarm = {"invite": nodes.folder / "old" / "invite", "key": nodes.folder / "old" / "root.key"}
    worker = nodes.subscriber(swarm["invite"])
    worker.wait(2, PATIENCE)

    def publish_with_no_takeover():
        with nodes.publisher("new", **swarm) as rival:
            eventually(lambda: status_of(nodes, "new").head)
            rival.publish(run.state())

    with pytest.raises(p2psync.ForkError, match=r"has published version 2 .* takeover=True"):
        publish_with_no_takeover()

    new = nodes.publisher("new", takeover=True, **swarm)
    assert old.wait(PATIENCE) == 1  # before anything is published
    assert "taken this swarm over, in epoch 1" in old.stderr.read()
    received = status_of(nodes, "worker").bytes_received
    state = run.step()
    assert new.publish(state) == 3
    assert new.position == (0, 1, 3)
    assert_reaches(worker, new, state)
    assert status_of(nodes, "worker").bytes_received - received < 300_000  # a patch; the weights are 1.7 MB
    assert new.wait(nodes=1, timeout=PATIENCE) == 1

    with pytest.raises(p2psync.ReplacedError, match="taken this swarm over"):
        p2psync.Publisher(nodes.folder / "old", [])


def test_two_copies_of_a_home_make_a_fork_that_is_reported_until_a_takeover(nodes):
    run = Run()
    other = Run(seed=1)
    with nodes.publisher("one") as first:
        first.publish(run.state())
        invite = without_addresses(first.invite)
    shutil.copytree(nodes.folder / "one", nodes.folder / "two", ignore=shutil.ignore_patterns("run"))
    trainers = [nodes.publisher(name) for name in ("one", "two")]
    states = [run.step(), other.step()]
    workers = [nodes.subscriber(invite, name, peers=it.addresses) for name, it in zip("ab", trainers, strict=True)]
    for trainer, worker, state in zip(trainers, workers, states, strict=True):
        trainer.publish(state)
        assert_reaches(worker, trainer, state)

    bridge = nodes.subscriber(invite, "bridge", peers=workers[0].addresses + workers[1].addresses)
    eventually(lambda: all(status_of(nodes, name).fork == 2 for name in ("a", "b", "bridge", "one", "two")))
    for trainer, worker, state in zip(trainers, workers, states, strict=True):
        with pytest.raises(p2psync.ForkError, match="forked at version 2"):
            trainer.publish(state)
        trainer.close()
        with pytest.raises(p2psync.WaitTimeoutError, match="forked at version 2"):
            worker.wait(3, timeout=0)
        with pytest.raises(p2psync.WaitTimeoutError, match="forked at version 2"):
            worker.wait(2, timeout=0)  # it holds a version 2, and so does the other side
        assert worker.wait(1, timeout=0) == 2
        assert_same(worker.state_dict(), state)

    heir = nodes.publisher("two", peers=bridge.addresses, takeover=True)
    heir.publish(state := other.step())
    assert heir.position == (0, 1, 3)
    for worker in (*workers, bridge):
        assert_reaches(worker, heir, state)
    assert status_of(nodes, "a").fork is None


def test_a_replaced_key_is_shut_out_and_the_root_key_stays_offline(nodes):
    run = Run()
    address = f"127.0.0.1:{free_port()}"
    folder = nodes.folder
    nodes.run("init", "--home", "trainer", "--address", address)
    assert "move it off this host" in nodes.run("key", "delegate", "--home", "trainer")[0]
    (folder / "trainer" / "root.key").rename(folder / "offline.key")
    shutil.copy(folder / "trainer" / "trainer.key", folder / "leaked.key")
    trainer = nodes.publisher(listen=address)
    invite = trainer.invite
    worker = nodes.start("join", invite, "--home", "worker", "--listen", LOOPBACK, "--out", "out")
    trainer.publish(run.state())
    read_until(worker, "is version 1")
    reader = nodes.subscriber(invite, listen=None)
    assert reader.position == (1, 0, 1)

    thief = nodes.publisher("thief", invite=invite, key=folder / "leaked.key", takeover=True, peers=reader.addresses)
    for _ in range(2):
        thief.publish(Run(seed=9).step())
    read_until(worker, "is version 3")
    assert "in use" in nodes.fails("key", "replace", "--home", "trainer", "--root-key", "offline.key")
    trainer.close()
    assert "--root-key" in nodes.fails("key", "replace", "--home", "trainer")
    assert "generation 2" in nodes.run("key", "replace", "--home", "trainer", "--root-key", "offline.key")[0]

    with pytest.raises(p2psync.ReplacedError, match="use the key of generation 2"):
        nodes.publisher(key=folder / "leaked.key")
    trainer = nodes.publisher(listen=address, peers=reader.addresses)
    eventually(lambda: reader.position.generation == 2)
    state = run.step()
    assert trainer.publish(state) == 2
    assert_reaches(reader, trainer, state)
    read_until(worker, "is version 2")
    assert_same(load_file(folder / "out" / "current" / "model.safetensors"), state)
    eventually(lambda: status_of(nodes, "thief").failure)
    with pytest.raises(p2psync.ReplacedError, match="key has been replaced"):
        thief.publish(run.step())

    secrets = [invite[12:60], *((folder / name).read_text().split()[3] for name in ("leaked.key", "offline.key"))]
    for log in folder.glob("*/node.log"):
        assert not any(secret in log.read_text() for secret in secrets)
    for name in ("trainer/trainer.key", "offline.key", "trainer/invite", "worker/invite", "thief/invite"):
        assert stat.S_IMODE((folder / name).stat().st_mode) == 0o600


def test_after_a_rotation_members_keep_their_homes_and_refuse_the_old_invite(nodes):
    run = Run()
    address = f"127.0.0.1:{free_port()}"
    with nodes.publisher(listen=address) as trainer:
        old = trainer.invite
        staying, leaving = nodes.subscribers(old, 2)
        trainer.publish(run.state())
        trainer.wait(nodes=2, timeout=PATIENCE)
    nodes.run("key", "rotate-secret", "--home", "trainer")
    trainer = nodes.publisher(listen=address)
    assert Invite.decode(trainer.invite).swarm == Invite.decode(old).swarm
    with pytest.raises(p2psync.InviteError, match="runs with another secret"):
        nodes.subscriber(trainer.invite, "worker-0")
    staying.close()

    staying = nodes.subscriber(trainer.invite, "worker-0")
    assert staying.version == 1
    trainer.publish(state := run.step())
    assert_reaches(staying, trainer, state)
    eventually(lambda: "another secret" in (status_of(nodes, "worker-1").problem or ""))
    assert (leaving.version, len(status_of(nodes, "worker-0").peers)) == (1, 1)
    staying.close()
    with pytest.raises(p2psync.InviteError, match="out of date"):
        nodes.subscriber(old, "worker-0")


def test_keys_that_do_not_fit_are_named(nodes):
    for name in ("ours", "theirs"):
        nodes.run("init", "--home", name, "--address", "127.0.0.1:1")
    nodes.run("key", "delegate", "--home", "theirs", "-o", "their.key")
    assert "'p2psync key replace'" in nodes.fails("key", "delegate", "--home", "theirs", "-o", "second.key")
    assert "exists" in nodes.fails("key", "replace", "--home", "theirs", "-o", "their.key")
    invite = nodes.folder / "ours" / "invite"
    for options, message in [
        ({"invite": invite, "key": nodes.folder / "their.key"}, "another swarm"),
        ({"invite": invite, "key": nodes.folder / "theirs" / "root.key"}, "not a key of the invite's swarm"),
        ({"invite": invite, "key": invite}, "not a p2psync key"),
        ({"invite": invite}, "no key to publish"),
        ({"takeover": True}, "give the invite"),
    ]:
        with pytest.raises(p2psync.Error, match=message):
            nodes.publisher("new", **options)
