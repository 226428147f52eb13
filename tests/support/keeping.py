"""Homes with limits, fed by a trainer's store with no network between."""

import os
from contextlib import nullcontext, suppress

import numpy as np

from p2psync.protocol.invite import Invite
from p2psync.store.disk.kept_versions import kept_seals, open_kept
from p2psync.store.home.disk_budget import CompactionNeededError
from p2psync.store.home.home import Home
from p2psync.store.jobs import Jobs
from p2psync.store.memory.residence import Residence
from p2psync.store.retention import Limits
from p2psync.store.store import Store
from p2psync.swarm.actions import Assemble, CheckSegment, Commit, EstimateFetch
from p2psync.swarm.events import Outcome
from p2psync.tensors.tensor_source import TensorSource
from tests.support.lab import ROOT, author
from tests.support.weights import Run

INVITE = Invite(ROOT, bytes(32))


def bytes_in(folder):
    """As `du --apparent-size` counts files, without the node's log."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                if not name.startswith("node.log"):
                    found = os.lstat(os.path.join(parent, name))
                    sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def rebuilds(home, version, state):
    kept = open_kept(home, version)
    source = TensorSource(state)
    same = (np.array_equal(kept.read(index), source.read(index)) for index in range(len(source.table.segments)))
    return kept.table.digest == source.table.digest and all(same)


class Keeper:
    def __init__(self, folder, residence=Residence.MEMORY, **limits):
        self.home = Home(folder)
        self.residence = residence
        self.limits = Limits(**limits)
        self.home.create()
        self.home.save_invite(INVITE)
        self.restart()

    def restart(self):
        self.store = Store(self.home, ROOT, 1, self.residence, limits=self.limits)
        self.jobs = Jobs(self.store, nullcontext)

    def kept(self):
        return [seal.position.version for seal in kept_seals(self.home)]

    def maintain(self):
        self.jobs.maintain()
        while not self.jobs.is_maintained:
            self.jobs.maintain()

    def follow(self, trainer, seal):
        """As a node does, it takes the patch again once a compaction has made room."""
        try:
            self._receive(trainer, seal)
        except CompactionNeededError:
            self.maintain()
            self._receive(trainer, seal)
        assert self.jobs.do(Commit(seal, ()))[-1].outcome is Outcome.DONE, self.jobs.last_error
        self.store.log.discard(seal.attempt)

    def skip_to(self, trainer):
        seal = trainer.store.held
        holding = trainer.store.state()
        self.jobs.do(EstimateFetch("peer", seal, trainer.store.serve_manifest(origin=False).manifest))
        assert self.jobs.do(Assemble(seal, seal.position))[-1].outcome is Outcome.DONE, self.jobs.last_error
        self.maintain()
        for index in sorted(self.store.state().missing):
            self.jobs.do(CheckSegment("peer", trainer.store.serve_segment(holding.table, index)))
        assert self.store.held == seal

    def _receive(self, trainer, seal):
        theirs = trainer.store.log.find(seal.attempt)
        try:
            for part in theirs.parts:
                self.store.log.arriving(seal.attempt).write(
                    part, part.offset, theirs.file.read(part.offset, part.length)
                )
        except Exception:
            self.store.log.discard(seal.attempt)
            raise


class Trainer(Keeper):
    def __init__(self, folder, shapes=None, **limits):
        super().__init__(folder, **limits)
        self.run = Run(shapes=shapes or {f"layer.{number}": (40, 100) for number in range(4)})
        self.states = {}

    def publish(self, rate=3e-7, **options):
        state = self.run.step(rate)
        seal = author(self.store, state, os.urandom(16), **options)
        self.store.log.discard(seal.attempt)
        self.states[seal.position.version] = state
        return seal
