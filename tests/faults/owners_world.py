"""A world in which the trainer is a signer and its owners, and workers may hold only some tensors."""

from collections import deque
from functools import partial

import numpy as np

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change, find_change
from p2psync.codec.frames import encode_table
from p2psync.codec.manifest import Manifest
from p2psync.codec.shares import Share
from p2psync.errors import Error, NodeError
from p2psync.protocol.messages import OWNER, SIGNER
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.indexed_parts import hash_parts, table_part
from p2psync.store.memory.changeset import ChangeWriter
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.memory.residence import Residence
from p2psync.store.owner_store import OwnerStore
from p2psync.store.signing import record_signed, root_after
from p2psync.store.store import Store
from p2psync.swarm import actions, events
from p2psync.tensors.tensor_source import TensorSource
from tests.faults.world import Host
from tests.support.lab import ROOT, ROOTS


def home_at(path):
    home = Home(path)
    home.create()
    return home


class Worker(Host):
    """It holds what `globs` name, or with None everything."""

    def __init__(self, world, name, peers, globs, residence):
        self._share = None if globs is None else Share(globs)
        self._residence = residence
        super().__init__(world, name, peers, None, None, False, residence is Residence.NOWHERE)
        world.nodes[name] = self

    def make_store(self, base):
        return Store(home_at(self.lab.folder / self.name), ROOT, 1, self._residence, share=self._share)

    def share_config(self):
        return {} if self._share is None else {"is_partial": True, "share_name": "".join(self._share.globs)[:8]}


class SteppingHost(Host):
    """Takes the steps of a version as they come, in a generator that yields the kind of step that it waits for."""

    _writing = None

    def begin(self, writing):
        self._writing = writing
        self._awaited = next(writing)
        self._take_next_step()

    @property
    def is_writing(self):
        return self._writing is not None

    def _carry_out(self, action):
        super()._carry_out(action)
        if isinstance(action, actions.PublishStep):
            self.lab.after(self.lab.random.uniform(0, 0.01), self._take_next_step)

    def _take_next_step(self):
        if not (self.is_running and self._writing and self._steps):
            return
        step = self._steps.popleft()
        assert isinstance(step, self._awaited | actions.Refuse)
        try:
            is_refusal = isinstance(step, actions.Refuse)
            self._awaited = self._writing.throw(step.error) if is_refusal else self._writing.send(step)
        except StopIteration:
            self._writing = None
            self._steps = deque()

    def _change(self, work):
        self._report(self.jobs.commit(work))


class Signer(SteppingHost):
    def __init__(self, world, name, peers):
        super().__init__(world, name, peers, None, ROOTS, False, True)
        world.nodes[name] = self

    role = "trainer"

    def make_store(self, base):
        return Store(home_at(self.lab.folder / self.name), ROOT, 1, Residence.NOWHERE, share=Share(globs=()))

    def share_config(self):
        return {"is_partial": True, "share_name": SIGNER}

    def sign(self, state, owners):
        """As `VersionWriter.sign` does, with the first rank's part in the middle."""
        store = self.replica
        table = TensorSource(state).table
        attempt = self.lab.random.randbytes(16)
        logged = store.log.seals
        failure = ""
        ids = tuple(owner.id for owner in owners)
        self.handle(events.PublishRequested(attempt, store.held, store.floor, table.size, table.digest, ids))
        try:
            self.reserve((yield actions.Reserve).position)
            header = (yield actions.Encode).header
            base = None if store.current is None else store.current.weights
            first_part = table_part(encode_table(None if base and base.table.digest == table.digest else table))
            for owner in owners:
                if not owner.is_running:
                    raise NodeError("a rank failed before every owner had its changes")
                owner.begin(owner.encode(header, state, len(owners)))
            self.handle(events.OwnersStarted(ids, first_part, store.select(table).segments, None))
            hash_list = (yield actions.ComputeRoot).hash_list
            self.handle(events.RootComputed(root_after(base, table, hash_list), tuple(hash_parts(hash_list))))
            recording = yield actions.RecordSeal
            verified = record_signed(store, recording.seal, list(recording.parts))
            self.lab.signed[recording.seal.digest] = state
            self.handle(events.Produced(recording.seal))
            yield actions.CommitDraft
            self._change(verified.commit)
        except (Error, OSError) as error:
            failure = str(error)
            self.handle(events.Lost(attempt))
            store.log.discard(attempt)
            store.log.keep_only(logged)
        self.failure = failure
        self.handle(events.PublishEnded(failure))


class Owner(SteppingHost):
    def __init__(self, world, name, folder, signer, owners, is_hidden):
        self._folder = folder
        self._signer = signer
        self._owners = owners
        self.is_hidden = is_hidden
        super().__init__(world, name, [signer.name], None, None, False, False)
        world.nodes[name] = self

    role = "owner"

    def make_store(self, base):
        return OwnerStore(home_at(self._folder), ROOT, 1, Residence.MEMORY, self._owners)

    def share_config(self):
        return {"is_partial": True, "share_name": OWNER, "signer": self._signer.id}

    def check(self, held):
        """No client serves from an owner, and it may go back with its signer. Its bytes show in the next root."""

    def align(self):
        """As `ShareWriter.align` does."""
        seal = self._signer.replica.held
        store = self.replica
        if seal is not None and (store.tip is None or store.tip.seal != seal):
            self._change(partial(store.reach, seal))
            self.lab.seen["prepared versions taken up"] += store.tip is not None and store.tip.seal == seal
        if seal is not None and (store.tip is None or store.tip.seal != seal):
            manifest = Manifest.decode(self._signer.replica.serve_manifest(origin=False).manifest, seal.root)
            self._change(partial(store.start_over_at, SealedManifest(seal, manifest)))

    def own(self, share):
        self._change(partial(self.replica.own, share))

    def encode(self, header, state, owners):
        """As `ShareWriter.publish` does."""
        store = self.replica
        source = TensorSource(state)
        base = store.base_for(header)
        changes = changes_to(base, source, store)
        draft = store.new_draft(base, source.table, changes)
        failure = ""
        self.handle(events.EncodingBegun(header))
        try:
            patch = store.log.arriving(header.attempt)
            unsigned_parts = []
            changed = PatchEncoder(draft, changes, patch, 1).encode_share(unsigned_parts.append, owners)
            for unsigned in unsigned_parts:
                self.handle(events.PartEncoded(unsigned))
                part = (yield actions.WritePart).part
                patch.write(part, part.offset, unsigned.data)
                self.handle(events.Produced(part))
            self.handle(events.ShareEncoded(changed))
            preparing = yield actions.Prepare
            self.require_room()
            verified = store.prepare(preparing.seal, list(preparing.parts), draft, patch)
            self.handle(events.SharePrepared())
            yield actions.CommitDraft
            store.record(verified.sealed, patch)
            self._change(verified.commit)
        except (Error, OSError) as error:
            failure = str(error)
            self.handle(events.Lost(header.attempt))
        self.handle(events.PublishEnded(failure))


def changes_to(base, source, store):
    """What the ranks would find: sparse changes where the owner has the old bytes, and else whole segments."""
    found = {}
    for index in np.flatnonzero(store.select(source.table).mask).tolist():
        segment = source.table.segments[index]
        before = None if base is None else base.table.index_of(segment)
        if before is None or not base.has(before):
            found[index] = Change(None, source.read(index))
        elif len((change := find_change(base.read(before), source.read(index), segment.layout)).values):
            found[index] = change
    writer = ChangeWriter(store.home.scratch, 1 << 20)
    writer.add(ChangeBatch.of(found))
    return writer.changes()
