"""One seeded run of mishaps, on the real protocol and real homes in virtual time.

`python -m tests.faults.simulation FIRST [COUNT]` replays a seed, or runs many. With an odd seed, the trainer has owners
and some workers are partial.
"""

import gc
import logging
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.errors import ForkError, ReplacedError
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.records import NOTHING, Grant, Part, Seal, public_key_of, sign, swarm_id
from p2psync.store import retention
from tests.faults.owners_story import OwnersStory
from tests.faults.world import World, faulty
from tests.support.lab import ROOT, ROOT_KEY, ROOTS
from tests.support.weights import bits, clone

EVENTS = 6
WORKERS = ("a", "b", "c")


class Story:
    """Each public method is an event. It leaves a trainer that runs, and that may publish."""

    def __init__(self, folder, seed):
        self.world = world = World(folder, seed)
        self.random = world.random
        self.told = []
        world.loss = self.random.choice([0, 0, 0.02])
        world.rate = self.random.choice([1e7, 2e4])
        world.duplication, world.jitter = self.random.choice([(0, 0), (0.05, 0.03)])
        self._generator = torch.Generator().manual_seed(seed)
        self.state = {name: self._tensor(size) for name, size in {"w": 6000, "x": 900, "y": 40}.items()}
        self.past = []
        self.names = 0
        self.credentials = ROOTS
        self.has_relay = self.random.random() < 0.3
        self.trainer = self._start_trainer(self._new_name())
        for name in WORKERS:
            self._start_worker(name)
        self.publish()
        self._settle()

    def tell(self):
        events = [name for name in vars(Story) if not name.startswith("_") and name != "tell"]
        for name in self.random.choices(events, k=EVENTS):
            self.told.append(name)
            self.world.seen[name] += 1
            getattr(self, name)()
            if self.random.random() < 0.4:
                self._settle()
            else:
                self.world.run(self.random.choice([0, 0.03, 0.3]))
        self.world.tamper = lambda sender, receiver, message: message
        self.publish()
        self._settle()

    def publish(self):
        seal = self.trainer.publish(self._step())
        assert isinstance(seal, Seal), seal
        return seal

    def resume_from_an_older_checkpoint(self):
        before = self.trainer.term.reserved
        self._restart_trainer()
        self.state = self.random.choice(self.past)
        assert self.publish().position.version == before.version + 1

    def die_while_encoding(self):
        name = self.trainer.name
        assert self.trainer.publish(self._step(), dies_at=self.random.choice([Part, Seal])) is None
        self.trainer = self._start_trainer(name)
        self.publish()

    def change_the_table(self):
        state = dict(self.state)
        name = self.random.choice(["x", "y", "z"])
        dtype = self.random.choice([torch.bfloat16, torch.float32, None])
        if dtype is None:
            state.pop(name, None)
        else:
            state[name] = self._tensor(self.random.choice([0, 40, 900])).to(dtype)
        self.state = state
        self.publish()

    def blow_up(self):
        self.state = clone(self.state)
        self.state["w"][self.random.randrange(10) :: 7] = self.random.choice([float("nan"), float("inf")])
        self.publish()

    def kill_a_worker(self):
        self.publish()
        self.world.run(self.random.uniform(0, 0.1))
        name = self._stop_a_worker()
        self._start_worker(name)

    def stay_away(self):
        name = self._stop_a_worker()
        for _ in range(retention.ALWAYS_KEPT + 4):
            self.state = self.state | {"w": self._tensor(6000)}  # large patches are not kept for long
            self.publish()
            self.world.run(0.2)
        self._start_worker(name)

    def replace_a_worker(self):
        name = self._stop_a_worker()
        shutil.rmtree(self.world.folder / name)
        self.world.highest.pop(name, None)
        base = self.random.choice([None, self.past[0], self.random.choice(self.past), {"w": self.state["w"].float()}])
        self._start_worker(name, base)

    def flip_a_bit(self):
        self._settle()
        is_trainer = self.random.random() < 0.3
        name = self.trainer.name if is_trainer else self.random.choice(WORKERS)
        self.world.nodes[name].stop()
        home = self.world.folder / name
        path = self.random.choice(
            sorted(it for it in [*home.glob("log/*"), *home.glob("snapshot/*")] if it.stat().st_size)
        )
        data = bytearray(path.read_bytes())
        data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
        path.write_bytes(data)
        if is_trainer:
            self.trainer = self._start_trainer(name)
            self.publish()
        else:
            self._start_worker(name)

    def fill_a_disk(self):
        self._settle()
        host = self.world.nodes[self.random.choice(WORKERS)]
        host.is_disk_full, before = True, host.held
        self.publish()
        self.world.run(1)
        assert host.held >= before
        host.is_disk_full = False

    def split_the_network(self):
        self.world.split(self.random.sample(WORKERS, self.random.randint(1, 2)))
        self.publish()
        self.world.run(0.5)
        self.world.split([])

    def turn_a_worker_faulty(self):
        self.world.tamper = faulty(self.random.choice(WORKERS), self.random)
        self.publish()

    def lose_the_trainers_home(self):
        self._settle()
        old = self.trainer
        before = self.trainer.held
        is_alive = self.random.random() < 0.5
        if not is_alive:
            old.stop()
        self._take_over(self._new_name())
        assert self.trainer.held == (before.generation, before.epoch + 1, before.version)
        assert self.publish().position > (before.generation, before.epoch + 1, before.version)
        if is_alive:
            self.world.run(until=lambda: isinstance(old.term.obstacle, ReplacedError))
            self._assert_stays_out(old, ReplacedError)

    def take_over_from_a_busy_trainer(self):
        world = self.world
        old = self.trainer
        world.run(until=lambda: any(world.nodes[name].held.term == old.held.term for name in WORKERS))
        self.trainer = self._start_trainer(self._new_name(), takeover=True)
        for _ in range(self.random.randint(1, 8)):
            old.publish(self._step())
            world.run(self.random.choice([0.01, 0.1]))
        self.publish()
        world.run(until=lambda: isinstance(old.term.obstacle, ReplacedError))
        old.stop()

    def restore_an_old_backup(self):
        world = self.world
        backup = self._new_name()
        shutil.copytree(world.folder / self.trainer.name, world.folder / backup)
        last = self.publish().position
        self._settle()
        self.trainer.stop()
        stale = self._start_trainer(backup)
        world.run(until=lambda: stale.swarm.status().head == last)
        assert isinstance(stale.publish(self._step()), ForkError)
        stale.stop()
        self._take_over(backup)
        assert self.publish().position.version == last.version + 1

    def publish_from_two_copies(self):
        self._settle()
        world = self.world
        name = self.trainer.name
        copy = self._new_name()
        shutil.copytree(world.folder / name, world.folder / copy)
        world.split([copy, self.random.choice(WORKERS)])
        world.may_fork = True
        rival = self._start_trainer(copy)
        world.run(until=lambda: rival.term.is_active)
        for trainer in (self.trainer, rival):
            for _ in range(self.random.randint(1, 3)):
                assert isinstance(trainer.publish(self._step()), Seal)
        world.run(self.random.choice([0.1, 2]))
        world.split([])
        world.run(until=lambda: all(host.swarm.status().fork for host in world.nodes.values()))
        world.run(0.2)
        kept = {name: world.nodes[name].held for name in WORKERS}
        for trainer in (self.trainer, rival):
            self._assert_stays_out(trainer, ForkError)
        world.run(1)
        assert all(world.nodes[name].held == held for name, held in kept.items() if held != NOTHING)
        self._take_over(self.random.choice([name, copy, self._new_name()]))
        self.publish()
        self._settle()
        world.may_fork = False

    def leak_the_key(self):
        self._settle()
        world = self.world
        name = self.trainer.name
        last = self.trainer.held
        thief = world.start(self._new_name(), WORKERS, self.credentials, takeover=True)
        for _ in range(self.random.randint(1, 3)):
            assert isinstance(thief.publish({"w": self._tensor(500)}), Seal)
        world.run(self.random.choice([0.1, 2]))
        self.trainer.stop()
        key = Ed25519PrivateKey.from_private_bytes(self.random.randbytes(32))
        grant = Grant(b"", swarm_id(ROOT), self.credentials.generation + 1, public_key_of(key))
        self.credentials = Credentials(key, sign(grant, ROOT_KEY))
        self.trainer = self._start_trainer(name)
        thief.swarm._term.obstacle = lambda: None  # a thief does not stop when told to
        world.may_fork = True  # its seals say whatever it likes
        seal = self.publish()
        assert seal.position == (grant.generation, 0, last.version + 1)
        self._settle(but=thief)
        thief.publish({"w": self._tensor(500)})
        world.run(1)
        thief.stop()
        world.may_fork = False
        assert all(host.held == seal.position for host in world.nodes.values())

    def _take_over(self, name):
        self.trainer = self._start_trainer(name, takeover=True)
        self.world.run(until=lambda: self.trainer.term.is_active)

    def _assert_stays_out(self, trainer, error):
        """After a restart too, with nobody there to tell it again."""
        assert isinstance(trainer.publish(self._step()), error)
        trainer.stop()
        self.world.cut_off = {trainer.name}
        alone = self._start_trainer(trainer.name)
        assert isinstance(alone.publish(self._step()), error)
        alone.stop()
        self.world.cut_off = set()

    def _settle(self, but=None):
        world = self.world
        world.run(until=lambda: self.trainer.term.is_active and self.trainer.held != NOTHING)
        hosts = [host for host in world.nodes.values() if host is not but]
        goal = self.trainer.replica.held
        world.run(until=lambda: all(host.held == goal.position for host in hosts))
        assert all(host.replica.held == goal and not host.swarm.is_superseded(host.held) for host in hosts)

    def _step(self):
        self.state = clone(self.state)
        lanes = bits(self.state["w"])
        lanes[torch.randint(len(lanes), (60,), generator=self._generator)] ^= 1
        self.past.append(self.state)
        return self.state

    def _tensor(self, size):
        return torch.randn(size, generator=self._generator).bfloat16()

    def _new_name(self):
        self.names += 1
        return f"trainer{self.names}"

    def _start_trainer(self, name, takeover=False):
        return self.world.start(name, WORKERS, self.credentials, takeover)

    def _restart_trainer(self):
        self.trainer.stop()
        self.trainer = self._start_trainer(self.trainer.name)

    def _start_worker(self, name, base=None):
        is_relay = self.has_relay and name == "c"
        peers = [other for other in (*WORKERS, self.trainer.name) if other != name]
        self.world.start(name, peers, is_relay=is_relay, base=None if is_relay else base)

    def _stop_a_worker(self):
        name = self.random.choice(WORKERS)
        self.world.nodes[name].stop()
        return name


def run_seed(seed):
    """What happened, counted. A short log makes compactions and trimming happen within a story."""
    story = None
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(os, "fsync"),
        mock.patch.object(retention, "REPLAY_LIMIT", 5),
    ):
        try:
            story = (OwnersStory if seed % 2 else Story)(Path(folder), seed)
            story.tell()
        except Exception as error:
            error.add_note(f"after {story and story.told}; replay it: python -m tests.faults.simulation {seed}")
            raise
    return story.world.seen


def main(first, count=1):
    torch.set_num_threads(1)
    if count == 1:
        print(dict(run_seed(first)))
        return 0
    logging.disable()
    gc.freeze()  # or each collection walks all of torch
    seen = Counter()
    failed = 0
    for seed in range(first, first + count):
        try:
            seen += run_seed(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r:.300} {error.__notes__[-1]}", flush=True)
    print(f"{count} seeds, {failed} failed: {dict(seen)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
