"""The protocol and the store, joined by a network that is only a heap: virtual time, no sockets and no threads."""

import heapq
import itertools
from collections import deque
from contextlib import nullcontext
from random import Random

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.node.net.fault_injection import FaultInjector
from p2psync.options.node_settings import FaultSettings
from p2psync.protocol import messages
from p2psync.protocol.addresses import address_at
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.records import NOTHING, Header, hash_chunk, public_key_of, swarm_id
from p2psync.store.carried import CarriedPieces
from p2psync.store.home.evidence import load_evidence, save_evidence
from p2psync.store.home.home import Home
from p2psync.store.jobs import Jobs
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.swarm import Swarm
from p2psync.tensors.capturing.capture import Capture
from p2psync.tensors.capturing.items import source_items
from p2psync.tensors.tensor_source import TensorSource

ROOT_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
ROOT = public_key_of(ROOT_KEY)
ROOTS = Credentials(ROOT_KEY)


def open_replica(folder, base=None):
    home = Home(folder)
    home.create()
    return Store(home, ROOT, 1, Residence.MEMORY, None if base is None else TensorSource(base))


def draft_of(replica, state):
    """The draft of the next version, and the changes that lead to it."""
    base = None if replica.current is None else replica.current.weights
    capture = Capture(base, replica.home.scratch, 1)
    capture.add(source_items(TensorSource(state)))
    table, changes, _ = capture.finish()
    return Draft(base, table, replica.home.scratch, changes), changes


def encode(replica, draft, changes, header, parent, key, announce):
    """Writes the patch and its seal into the log, and announces each part."""
    patch = replica.log.arriving(header.attempt)
    sealed = PatchEncoder(draft, changes, patch, 1).encode(header, parent, None, key, announce)
    replica.record(sealed, patch)
    return sealed


def author(replica, state, attempt, announce=lambda record: None, version=None, position=None, credentials=ROOTS):
    """Gives a store its next version, with no swarm to decide whether or where."""
    parent = replica.held
    draft, changes = draft_of(replica, state)
    last = NOTHING if parent is None else parent.position
    position = position or last._replace(version=version or last.version + 1)
    parent_root = parent.root if parent else b""
    header = Header(swarm_id(ROOT), attempt, position, last, parent_root, draft.table.size, credentials.raw_grant)
    sealed = encode(replica, draft, changes, header, parent, credentials.key, announce)
    announce(sealed.seal)
    replica.commit(draft, sealed)
    return sealed.seal


def holds(replica, state):
    source = TensorSource(state)
    weights = replica.current.weights
    same = (np.array_equal(weights.read(index), source.read(index)) for index in weights.selection.indices.tolist())
    return weights.table.digest == source.table.digest and all(same)


class Lab:
    def __init__(self, folder, seed=0, loss=0.0, duplication=0.0, jitter=0.0, corruption=0.0, rate=1e7):
        self.folder = folder
        self.random = Random(seed)
        self.now = 0.0
        self.loss = loss
        self.duplication = duplication
        self.jitter = jitter
        self.rate = rate
        self.faults = FaultInjector(FaultSettings(2 * corruption), self.random)
        self.nodes = {}
        self.published = {}
        self.highest = {}
        self.tamper = lambda sender, receiver, message: message
        self._queue = []
        self._order = itertools.count()

    def add(self, name, peers=(), listens=True, base=None):
        """Starts a node, or starts it again from its home. The one named 'trainer' is the trainer."""
        self.nodes[name] = node = LabNode(self, name, peers, listens, base)
        return node

    def after(self, delay, work):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), work))

    def run(self, seconds=300.0, until=None):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            if until and until():
                return
            self.now, _, work = heapq.heappop(self._queue)
            work()
        self.now = end
        assert not until or until(), {
            name: (node.version, node.swarm.status().tip) for name, node in self.nodes.items()
        }

    def converge(self):
        self.run(until=lambda: all(node.version == max(self.published) for node in self.nodes.values()))


class LabNode:
    def __init__(self, lab, name, peers, listens, base):
        self.lab = lab
        self.name = name
        self.listens = listens
        self.replica = self.open_store(base)
        member = SwarmConfig(
            ROOT,
            Ed25519PrivateKey.from_private_bytes(name.encode().ljust(32)),
            first_serial=int(lab.now * 1e6),
            role=self.role,
            has_base=base is not None,
            listening=[address_at(name, 1)] if listens else [],
            given_peers=[address_at(peer, 1) for peer in peers],
            evidence=load_evidence(self.replica.home, ROOT),
            term=self.term_config(),
            **self.share_config(),
        )
        self.swarm = Swarm(member, Random(lab.random.random()), lab.now)
        self.id = self.swarm.peer_id
        self.counters = self.swarm._state.counters
        self.on_report = lambda report: None
        self.links = {}
        self.received = []
        self.received_bytes = 0
        self.version = 0
        self.jobs = Jobs(self.replica, nullcontext)
        self._carried = CarriedPieces(self.replica)
        self._queue = deque()
        self._uplink_free_at = 0.0
        self._tick_at = float("inf")
        self.start()

    @property
    def role(self):
        return "trainer" if self.name == "trainer" else "follower"

    def term_config(self):
        return None

    def share_config(self):
        return {}

    def open_store(self, base):
        return open_replica(self.lab.folder / self.name, base)

    def start(self):
        self._report([self.replica.state()])

    def check(self, held):
        """The first two promises: weights are what the trainer signed, and a position never goes back."""
        if held.version != self.version:
            self.version = held.version
            if self.version:
                assert self.version >= self.lab.highest.get(self.name, 0)
                assert holds(self.replica, self.lab.published[self.version])
                self.lab.highest[self.name] = self.version

    def can_reach(self, other):
        return other.listens

    @property
    def is_running(self):
        return self.lab.nodes.get(self.name, self) is self and self.replica is not None

    def stop(self):
        del self.lab.nodes[self.name]
        self.replica = None
        for peer in list(self.links):
            self._hang_up(peer)

    def publish(self, state):
        self.lab.published[self.version + 1] = state
        seal = author(self.replica, state, self.lab.random.randbytes(16), lambda it: self.handle(events.Produced(it)))
        self.jobs.is_maintained = False
        self._report([self.replica.state()])
        return seal

    def handle(self, event):
        if not self.is_running:
            return
        for action in self.swarm.handle(event, self.lab.now):
            self._carry_out(action)
        if (deadline := max(self.swarm.deadline, self.lab.now)) < self._tick_at:
            self._tick_at = deadline
            self.lab.after(deadline - self.lab.now, lambda: self._tick(deadline))

    def deliver(self, peer, message):
        self.received.append(message)
        self.received_bytes += len(messages.encode_message(message))
        if isinstance(message, messages.Chunk):
            self.handle(events.ChunkArrived(peer, message, hash_chunk(message.data)))
        elif isinstance(message, messages.SegmentData):
            self.handle(events.SegmentArrived(peer, message, len(message.payload)))
        else:
            self.handle(events.Received(peer, message))

    def _tick(self, deadline):
        if deadline == self._tick_at:
            self._tick_at = float("inf")
            self.handle(events.Tick())

    def _report(self, happened):
        for event in happened:
            if isinstance(event, events.StoreState):
                self.check(event.held)
            self.handle(event)
        if self.replica.is_suspect or not self.jobs.is_maintained:
            self._report(self.jobs.maintain())

    def _carry_out(self, action):
        log = self.replica.log
        match action:
            case actions.Send(peer, message):
                self._send(peer, message)
            case actions.Dial(address):
                self.lab.after(0.02, lambda: self._dial(address))
            case actions.Disconnect(peer):
                self._hang_up(peer)
            case actions.ServePiece(peer, key, index):
                self._serve_piece(peer, key, index)
            case actions.ServeParts(peer, attempt, first):
                if patch := log.find(attempt):
                    self._send(peer, messages.Records([part.raw for part in patch.parts[first:]]))
            case actions.ServeManifest(peer, origin):
                if manifest := self.replica.serve_manifest(origin):
                    self._send(peer, manifest)
            case actions.KeepChunk(part, index, data):
                log.arriving(part.attempt).write(part, part.extent_of(index)[0], data)
            case actions.Carry(peer, piece, part):
                carried = events.Carried(peer, piece.key, piece.index, self._carried.add(piece, part))
                self.lab.after(0, lambda: self.handle(carried))
            case actions.Discard(attempt):
                log.discard(attempt)
            case actions.Remember(seals):
                save_evidence(self.replica.home, seals)
            case actions.GossipSeal():
                pass  # all of it is lost: correctness must not rest on it
            case actions.MeasureVitals():
                self.handle(events.VitalsMeasured(Vitals()))
            case actions.ReportReceived(report):
                self.on_report(report)
            case actions.StatusChanged():
                pass
            case _:
                self._queue.append(action)
                self.lab.after(self.lab.random.uniform(0, 0.02), self._work)

    def _serve_piece(self, peer, key, index):
        if piece := self._carried.find(key, index):
            data = piece.payload if messages.is_table(key) else piece.data
        elif messages.is_table(key):
            piece = self.replica.serve_segment(key, index)
            data = piece.payload
            self.lab.after(0, lambda: self.is_running and self._report([]))
        else:
            data = (patch := self.replica.log.find_chunk(key, index)) and patch.read_chunk(index)
            piece = messages.Chunk(key, index, data) if data else None
        for message in self.lab.faults.pass_through(piece) if piece else [messages.Refusal(key, index)]:
            self._send(peer, message, is_bulk=True)
        sent = events.Sent(peer, key, index, len(data or b""))
        self.lab.after(max(self._uplink_free_at - self.lab.now, 0), lambda: self.handle(sent))

    def _work(self):
        if self.is_running:
            self._report(self.jobs.do(self._queue.popleft()))

    def _dial(self, address):
        other = self.lab.nodes.get(address.host)
        if other is None or not self.can_reach(other) or not self.is_running:
            self.handle(events.DialFailed(address, events.DialFault.UNREACHABLE, "connection refused"))
            return
        if other.id in self.links:  # the lab has one connection for each pair
            self.handle(events.DialFailed(address, events.DialFault.UNREACHABLE, "already connected"))
            return
        self.links[other.id] = other
        other.links[self.id] = self
        self.handle(events.Connected(other.id, other.name, address))
        if other.id in self.links:
            other.handle(events.Connected(self.id, self.name, None))

    def _hang_up(self, peer):
        if other := self.links.pop(peer, None):
            del other.links[self.id]
            other.handle(events.Disconnected(self.id))

    def _send(self, peer, message, is_bulk=False):
        lab = self.lab
        other = self.links.get(peer)
        if other is None or (message := lab.tamper(self, other, message)) is None:
            return
        data = messages.encode_message(message)
        delay = 0.01
        if is_bulk:
            self._uplink_free_at = max(self._uplink_free_at, lab.now) + len(data) / lab.rate
            delay += self._uplink_free_at - lab.now

        def arrive():
            if other.links.get(self.id) is self:
                other.deliver(self.id, messages.decode_message(data))

        for _ in range(1 + (lab.random.random() < lab.duplication)):
            if lab.random.random() >= lab.loss:
                lab.after(delay + lab.random.uniform(0, lab.jitter), arrive)
