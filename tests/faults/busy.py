"""One real Swarm in the middle of its work, with neighbours that say whatever a test makes them say."""

from collections import deque
from functools import cache
from random import Random

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol import messages, records
from p2psync.protocol.addresses import address_at
from p2psync.protocol.conditions import Vitals
from p2psync.simulator.store import SimulatedStore
from p2psync.simulator.versions import DIGEST, Versions
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.swarm import Swarm

VERSIONS = Versions(400_000_000)
*LOGGED, NEXT = (VERSIONS.add(4_000_000) for _ in range(4))
SWARM_ID = records.swarm_id(VERSIONS.root_key)
GOOD = b"good"  # the data of every good chunk
IDENTITY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
PEERS = ("faulty", "honest", "other")
STATES = ("following", "seeding", "joining", "assembling")


@cache
def report_of(number, swarm=None):
    key = Ed25519PrivateKey.from_private_bytes(number.to_bytes(32))
    swarm = swarm or SWARM_ID
    return records.sign(records.Report(b"", swarm, records.public_key_of(key), 1, records.NOTHING, 0), key).raw


class Busy:
    """Nothing here opens a socket: a `Dial` is only noted."""

    def __init__(self, state="following"):
        self.now = 100.0
        self.done = []
        self.leaving = deque()
        self.vitals = Vitals
        self.on_report = lambda report: None
        role = "trainer" if state == "seeding" else "follower"
        listening = [address_at("0.0.0.0", 1)]
        self.swarm = Swarm(SwarmConfig(VERSIONS.root_key, IDENTITY, 0, role, listening=listening), Random(0), self.now)
        self.neighbours = self.swarm._state.neighbours
        self.store = SimulatedStore(VERSIONS, None)
        for patch in LOGGED if state in ("following", "seeding") else []:
            self.store.commit(patch.seal)
        self.handle(self.store.state())
        at = LOGGED[-1].seal.position
        for peer in PEERS:
            self.handle(events.Connected(peer, peer, address_at(peer, 1)))
            self.hear(peer, messages.Status(at, at, at, hops=2, takes_pushes=True))
        if state == "seeding":
            for part in NEXT.parts:
                self.handle(events.Produced(part))
        else:
            self.hear("honest", messages.Records([LOGGED[-1].seal.raw, *(part.raw for part in NEXT.parts)]))
        if state == "assembling":
            for peer in PEERS:
                self.hear(peer, messages.ManifestData(LOGGED[-1].seal.raw, b""))

    def handle(self, event):
        """Returns the actions. Jobs are done at once, and pieces leave at the next `wait`."""
        taken = self.swarm.handle(event, self.now)
        self.done += taken
        for action in taken:
            if isinstance(action, actions.Job):
                for answer in self.store.do(action):
                    self.handle(answer)
            elif isinstance(action, actions.ServePiece):
                self.leaving.append(events.Sent(action.peer, action.key, action.index, 1 << 16))
            elif isinstance(action, actions.MeasureVitals):
                self.handle(events.VitalsMeasured(self.vitals()))
            elif isinstance(action, actions.ReportReceived):
                self.on_report(action.report)
        return taken

    def hear(self, peer, message):
        if isinstance(message, messages.Chunk):
            return self.handle(events.ChunkArrived(peer, message, DIGEST if message.data == GOOD else b"bad"))
        if isinstance(message, messages.SegmentData):
            return self.handle(events.SegmentArrived(peer, message, len(message.payload)))
        return self.handle(events.Received(peer, message))

    def wait(self, seconds):
        for _ in range(len(self.leaving)):
            self.handle(self.leaving.popleft())
        self.now += seconds
        self.handle(events.Tick())

    def keep_talking(self, seconds):
        for _ in range(round(seconds / 0.25)):
            for peer, neighbour in list(self.neighbours.items()):
                self.hear(peer, neighbour.status)
            self.wait(0.25)

    def take(self, kind, peer=None):
        """The actions, or the messages, of one kind since the last call."""
        done = [it for it in self.done if peer is None or getattr(it, "peer", None) == peer]
        self.done = []
        done = [it.message if isinstance(it, actions.Send) else it for it in done]
        return [it for it in done if isinstance(it, kind)]
