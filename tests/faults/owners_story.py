"""The mishaps of a trainer that has owners, and of workers that hold only some tensors."""

import shutil

import torch

from p2psync.codec.shares import OwnedRun, Share
from p2psync.protocol.records import Seal
from p2psync.store import retention
from p2psync.store.memory.residence import Residence
from tests.faults.owners_world import Owner, Signer, Worker
from tests.faults.world import World, faulty
from tests.support.lab import ROOTS
from tests.support.weights import bits, clone

EVENTS = 3
TRAINER = "trainer1"
SHARES = {"a": ("w*",), "b": ("!w*",), "c": None}  # `a` and `b` make up the whole, and `c` may hold anything
SIZES = {"w0": 9000, "w1": 900, "x": 9000, "y": 40}

_SPARSE_BYTES = 4000  # a patch that sends either large tensor whole has more
_BASELINE_SECONDS = 15.0  # for which ranks wait for an owner that lacks some of its share


class OwnersStory:
    """Each public method is an event. It leaves a job that runs, and that may publish."""

    def __init__(self, folder, seed):
        self.world = world = World(folder, seed)
        self.random = world.random
        self.told = []
        world.loss = self.random.choice([0, 0, 0.02])
        world.rate = self.random.choice([1e7, 1e5])
        world.duplication, world.jitter = self.random.choice([(0, 0), (0.05, 0.03)])
        self._generator = torch.Generator().manual_seed(seed)
        self.state = {name: self._tensor(size) for name, size in SIZES.items()}
        self._shares_a_disk = self.random.random() < 0.5
        self._globs = dict(SHARES)
        self._start_job()
        for name in SHARES:
            self._start_worker(name)
        self.publish()
        self._settle()

    def tell(self):
        events = [name for name in vars(OwnersStory) if not name.startswith("_") and name != "tell"]
        for name in self.random.choices(events, k=EVENTS):
            self.told.append(name)
            self.world.seen[f"owners: {name}"] += 1
            getattr(self, name)()
            self.world.run(self.random.choice([0, 0.03, 0.3]))
        self.world.tamper = lambda sender, receiver, message: message
        self.publish()
        self._settle()

    def publish(self):
        self._begin_version()
        assert self._end_version(), self.signer.failure
        return self.signer.replica.held

    def change_the_table(self):
        self.state = dict(self.state)
        name = self.random.choice(["w1", "y", "z"])
        if self.random.random() < 0.3:
            self.state.pop(name, None)
        else:
            self.state[name] = self._tensor(self.random.choice([0, 40, 900]))
        self.publish()

    def die_in_a_version(self):
        """One node dies, and the job after it. The next may have other hosts, and still sends only changes."""
        self._settle()
        self._begin_version()
        self.world.run(self.random.uniform(0, 0.25))
        self.random.choice([self.signer, *self.owners]).stop()
        self.world.run(self.random.choice([0, 0.1, 1]))
        self._stop_job()
        # A host that is left out may have the only copy of its changes.
        least = 1 if self._shares_a_disk else len(self.owners)
        self._start_job(self.random.randint(least, 3))
        assert self.publish().patch_bytes < _SPARSE_BYTES

    def come_back_without_a_disk(self):
        self._settle()
        self._stop_job()
        shutil.rmtree(self.random.choice(self._folders))
        self._start_job()
        assert self.publish().patch_bytes < _SPARSE_BYTES

    def lose_a_host_before_its_changes_spread(self):
        self._settle()
        self.world.split(SHARES)
        self.publish()
        self._stop_job()
        shutil.rmtree(self.random.choice(self._folders))
        self.world.split([])
        self._start_job()
        self.publish()
        self._settle()

    def fill_an_owners_disk(self):
        before = self.signer.replica.held
        owner = self.random.choice(self.owners)
        owner.is_disk_full = True
        self._begin_version()
        assert not self._end_version() and "No space left" in self.signer.failure
        assert self.signer.replica.held == before
        owner.is_disk_full = False

    def publish_from_one_node_for_a_while(self):
        self._settle()
        self._stop_job()
        alone = self.world.start(TRAINER, SHARES, ROOTS)
        seal = alone.publish(self._step())
        assert isinstance(seal, Seal) and seal.patch_bytes < _SPARSE_BYTES
        self._settle(alone)
        alone.stop()
        self._start_job()

    def kill_a_worker(self):
        self.publish()
        self.world.run(self.random.uniform(0, 0.1))
        self._start_worker(self._stop_a_worker())

    def stay_away(self):
        name = self._stop_a_worker()
        for _ in range(retention.ALWAYS_KEPT + 2):
            self.state = self.state | {name: self._tensor(SIZES[name]) for name in ("w0", "x")}
            self.publish()
        self._start_worker(name)

    def change_a_share(self):
        self.world.nodes["c"].stop()
        self._globs["c"] = self.random.choice([None, ("w0", "x"), ("w*",), ("y",)])
        self._start_worker("c")

    def join_while_the_trainer_is_gone(self):
        self._settle()
        last = self.signer.replica.held
        self._stop_job()
        self.world.nodes["c"].stop()
        shutil.rmtree(self.world.folder / "c")
        self._start_worker("c")
        self.world.run(until=lambda: self.world.nodes["c"].held == last.position)
        self._start_job()

    def flip_a_bit(self):
        self._settle()
        name = self._stop_a_worker()
        home = self.world.folder / name
        files = sorted(it for it in [*home.glob("log/*"), *home.glob("snapshot/*")] if it.stat().st_size)
        path = self.random.choice(files)
        data = bytearray(path.read_bytes())
        data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
        path.write_bytes(data)
        self._start_worker(name)

    def split_the_network(self):
        self._prepare_owners(self.state)
        self.world.split(self.random.sample(list(SHARES), self.random.randint(1, 2)))
        self.publish()
        self.world.run(0.5)
        self.world.split([])

    def turn_a_worker_faulty(self):
        self._prepare_owners(self.state)
        self.world.tamper = faulty(self.random.choice(list(SHARES)), self.random)
        self.publish()
        self.world.run(0.5)
        self.world.tamper = lambda sender, receiver, message: message

    def _start_job(self, count=None):
        world = self.world
        count = count or self.random.randint(1, 3)
        self.signer = Signer(world, TRAINER, SHARES)
        homes = [TRAINER if self._shares_a_disk or not number else f"host{number}" for number in range(count)]
        self._folders = [world.folder / home / "nodes" / str(number) for number, home in enumerate(homes)]
        self.owners = [
            Owner(world, f"owner{number}", folder, self.signer, count, is_hidden=self.random.random() < 0.3)
            for number, folder in enumerate(self._folders)
        ]
        self._owner_of = {}
        world.run(until=lambda: self.signer.term.is_active and all(it.id in self.signer.links for it in self.owners))
        for owner in self.owners:
            owner.align()

    def _stop_job(self):
        for host in (self.signer, *self.owners):
            if host.is_running:
                host.stop()

    def _prepare_owners(self, state):
        """What the ranks do before they compare."""
        for name in state:
            self._owner_of.setdefault(name, self.random.randrange(len(self.owners)))
        for number, owner in enumerate(self.owners):
            owner.align()
            runs = tuple(OwnedRun(name, 0, 1) for name, own in sorted(self._owner_of.items()) if own == number)
            owner.own(Share(None, runs, has_files=not number, owners=len(self.owners)))
        give_up_at = self.world.now + _BASELINE_SECONDS
        self.world.run(until=lambda: self.world.now > give_up_at or not any(map(_lacks_segments, self.owners)))

    def _begin_version(self):
        self._prepare_owners(self._step())
        self.signer.begin(self.signer.sign(self.state, self.owners))

    def _end_version(self):
        self.world.run(until=lambda: not any(host.is_writing for host in (self.signer, *self.owners)))
        return not self.signer.failure

    def _settle(self, trainer=None):
        goal = (trainer or self.signer).replica.held
        workers = [self.world.nodes[name] for name in SHARES]
        self.world.run(until=lambda: all(host.held == goal.position for host in workers))
        assert all(host.replica.held == goal for host in workers)

    def _step(self):
        self.state = clone(self.state)
        for name in ("w0", "x"):
            lanes = bits(self.state[name])
            lanes[torch.randint(len(lanes), (60,), generator=self._generator)] ^= 1
        return self.state

    def _tensor(self, size):
        return torch.randn(size, generator=self._generator).bfloat16()

    def _start_worker(self, name):
        globs = self._globs[name]
        residence = self.random.choice([Residence.MEMORY, Residence.MAPPED_FILE if globs else Residence.NOWHERE])
        Worker(self.world, name, [other for other in (*SHARES, TRAINER) if other != name], globs, residence)

    def _stop_a_worker(self):
        name = self.random.choice(list(SHARES))
        self.world.nodes[name].stop()
        return name


def _lacks_segments(owner):
    return owner.replica.tip is not None and bool(owner.replica.tip.weights.missing)
