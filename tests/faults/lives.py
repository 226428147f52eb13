"""The life of a trainer's, a follower's and a relay's home, as steps that can be stopped anywhere."""

import os
import shutil
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from p2psync.codec import dense
from p2psync.protocol.records import NOTHING, Seal
from p2psync.store import retention
from p2psync.store.disk import compaction
from p2psync.store.home.home import Home
from p2psync.store.jobs import Jobs
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm.actions import Assemble, CheckSegment, Commit, EstimateFetch
from p2psync.swarm.events import Outcome
from p2psync.tensors.tensor_source import TensorSource
from tests.support import lab as lab_module
from tests.support.lab import ROOT, Lab, author, holds, open_replica
from tests.support.weights import Run

SHAPES = {f"layer.{number}": (24, 50) for number in range(3)}
NEW_TABLE_AT = 4
AWAY_AFTER = 6
BACK_AT = 8
LAST = 12
ROLES = ("trainer", "follower", "relay")
LIMITS = retention.NO_LIMITS


def open_store(folder, base=None):
    home = Home(folder)
    home.create()
    residence = Residence.NOWHERE if folder.name == "relay" else Residence.MEMORY
    return Store(home, ROOT, 1, residence, limits=LIMITS)


def is_exact(store, state):
    """Whether it has all of these weights. It may never give out a segment that differs."""
    source = TensorSource(state)
    served = [store.serve_segment(source.table.digest, index) for index in range(len(source.table.segments))]
    for segment in served:
        if segment.position == store.held.position:
            expected = source.read(segment.index)
            assert np.array_equal(dense.decode(segment.payload, len(expected)), expected)
    is_whole = all(segment.position == store.held.position for segment in served)
    return holds(store, state) if store.is_in_memory else is_whole


@contextmanager
def small_scale():
    """A compaction every three patches, of one segment a step; and labs in which 'relay' keeps an archive."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(os, "fsync", lambda descriptor: None)
        patched.setattr(retention, "REPLAY_LIMIT", 3)
        patched.setattr(retention, "LOG_LIMIT", 4)
        patched.setattr(compaction, "_STEP_BYTES", 1)
        patched.setattr(lab_module, "open_replica", open_store)
        patched.setattr(lab_module, "holds", is_exact)
        yield


class Story:
    """Every version of a short run, as peers would send it, and the home of a peer that holds the last."""

    def __init__(self, folder):
        self.folder = folder
        run = Run(shapes=SHAPES)
        source = open_replica(folder / "peer")
        self.states = {}
        self.patches = {}
        self.manifests = {}
        self.segments = {}
        for version in range(1, LAST + 1):
            if version == NEW_TABLE_AT:
                run.masters["added"] = torch.ones(9)
            self.states[version] = run.step(1e-5)
            seal = author(source, self.states[version], bytes([version]) * 16)
            patch = source.log.find(seal.attempt)
            holding = source.state()
            self.patches[version] = seal, [(part, patch.file.read(part.offset, part.length)) for part in patch.parts]
            self.manifests[version] = source.serve_manifest(origin=False).manifest
            self.segments[version] = [source.serve_segment(holding.table, at) for at in range(holding.segments)]
            while source.maintain():
                pass

    def check(self, folder, reported, states=None, may_be_unready=True):
        """The promise for a home that is opened again. Returns its store."""
        store = open_store(folder)
        assert store.floor.version >= reported, "the floor went back"
        if store.held is not None and not is_exact(store, (states or self.states)[store.held.position.version]):
            assert not store.is_in_memory, "it holds other weights"
            Jobs(store, nullcontext).maintain()  # a relay learns of damage by reading
            assert store.held is None, "it stays ready with a damaged segment"
        if store.held is not None:
            assert store.held.position.version >= reported, "the version went back"
        assert store.held is not None or may_be_unready, "it lost a version"
        return store

    def converge(self, name, reported):
        """Runs the home of this name beside the peer, until it has the last version on disk."""
        lab = Lab(self.folder)
        lab.published = self.states
        lab.highest[name] = reported
        lab.add("peer")
        if name == "relay":
            with pytest.MonkeyPatch.context() as patched:  # it reports a version before it has read its files
                patched.setattr(lab_module, "holds", lambda store, state: is_exact(store, state) or store.is_suspect)
                node = lab.add(name, ["peer"])
                lab.run(until=lambda: node.version == LAST and is_exact(node.replica, self.states[LAST]))
        else:
            lab.add(name, ["peer"])
            lab.converge()
        self.check(self.folder / name, LAST, may_be_unready=False)

    def empty_home(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name


class Life:
    """`reported` and `handed_out` are what the rest of the world has been told so far."""

    def __init__(self, story, folder):
        self.story = story
        self.folder = folder
        self.store = None
        self.states = dict(story.states)
        self.reported = 0
        self.handed_out = 0
        self.is_skipping = False  # the old version has left the disk, and the new one is not whole

    def steps(self):
        yield self.start
        for version in range(1, LAST + 1):
            if self.folder.name == "trainer":
                yield lambda version=version: self.publish(version)
            elif version == BACK_AT:
                yield self.skip_ahead
                yield lambda: self.fetch(0)
            elif not AWAY_AFTER < version < BACK_AT:
                yield lambda version=version: self.follow(version)
                if version == BACK_AT + 1:  # these are a version behind by now
                    yield from (lambda index=index: self.fetch(index) for index in (1, 2, 3))
            yield from [self.maintain] * 3  # so that a compaction lasts across versions

    def start(self):
        self.store = open_store(self.folder)
        self.jobs = Jobs(self.store, nullcontext)
        self._report()

    def publish(self, step):
        home = self.store.home
        last = max(home.position("reserved"), self.store.floor)
        home.save_position("reserved", position := last._replace(version=last.version + 1))
        assert position.version > self.handed_out, "a number was used again"
        self.handed_out, self.states[position.version] = position.version, self.story.states[step]

        def announce(record):
            if isinstance(record, Seal):
                self.reported = position.version

        attempt = bytes([position.version]) * 16
        try:
            author(self.store, self.story.states[step], attempt, announce, position.version)
        finally:
            self.store.log.discard(attempt)

    def follow(self, version):
        seal, parts = self.story.patches[version]
        for part, data in parts:
            self.store.log.arriving(seal.attempt).write(part, part.offset, data)
        self._do(Commit(seal, ()))
        self.store.log.discard(seal.attempt)

    def skip_ahead(self):
        seal = self.story.patches[BACK_AT][0]
        self.is_skipping = True
        self.jobs.do(EstimateFetch("peer", seal, self.story.manifests[BACK_AT]))
        self._do(Assemble(seal, seal.position))

    def fetch(self, index):
        self._do(CheckSegment("peer", self.story.segments[BACK_AT][index]))

    def maintain(self):
        self.jobs.last_error = None
        self.jobs.maintain()
        if self.jobs.last_error:
            raise self.jobs.last_error

    def _do(self, job):
        outcome = self.jobs.do(job)[-1].outcome
        self._report()
        if outcome is not Outcome.DONE:
            raise self.jobs.last_error or AssertionError(f"{outcome}, and the node does not say why")

    def _report(self):
        held = self.store.state().held
        if held != NOTHING:
            assert held.version >= self.reported, "the version went back"
            self.reported = held.version
            self.is_skipping &= held.version < BACK_AT
