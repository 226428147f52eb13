"""A lab whose nodes can be any kind of trainer, and that checks the promises whenever a node's weights move."""

import errno
from collections import Counter, deque
from functools import partial

from msgspec.structs import replace

from p2psync.protocol import messages
from p2psync.protocol.records import NOTHING, Part, Position, Seal
from p2psync.store.home.home import Home
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm import actions, events
from p2psync.swarm.config import TermConfig
from tests.support.lab import ROOT, Lab, LabNode, draft_of, encode, holds


class Killed(Exception):
    pass


def faulty(name, random):
    """A `tamper` with which one node sends bad data, a false head or no data."""
    far = Position(9, 9, 9)
    fault = random.choice(["bad data", "false head", "withholds"])

    def tamper(sender, receiver, message):
        if sender.name != name:
            return message
        if fault == "bad data" and isinstance(message, messages.Chunk):
            return replace(message, data=random.randbytes(len(message.data)))
        if fault == "bad data" and isinstance(message, messages.SegmentData):
            return replace(message, payload=message.payload[::-1])
        if fault == "false head" and isinstance(message, messages.Status):
            return replace(message, held=far, tip=far, log_through=far)
        is_data = isinstance(message, messages.Chunk | messages.SegmentData | messages.ManifestData)
        return None if fault == "withholds" and is_data else message

    return tamper


class World(Lab):
    def __init__(self, folder, seed, **faults):
        super().__init__(folder, seed, **faults)
        self.signed = {}  # the weights of each seal, by its digest
        self.reserved = {}  # every position that a home has handed out
        self.cut_off = set()  # one side of a partition
        self.may_fork = False
        self.seen = Counter()

    def start(self, name, peers=(), credentials=None, takeover=False, is_relay=False, base=None):
        assert name not in self.nodes
        self.nodes[name] = host = Host(self, name, peers, base, credentials, takeover, is_relay)
        return host

    def split(self, names):
        self.cut_off = set(names)
        for host in list(self.nodes.values()):
            for peer, other in list(host.links.items()):
                if not host.can_reach(other):
                    host._hang_up(peer)
                    host.handle(events.Disconnected(peer))


class Host(LabNode):
    is_hidden = False  # only the trainer's own nodes can reach it

    def __init__(self, world, name, peers, base, credentials, takeover, is_relay):
        self.credentials = credentials
        self.is_relay = is_relay
        self._takeover = takeover
        self.held = NOTHING
        self._steps = deque()
        self.is_disk_full = False
        super().__init__(world, name, peers, True, base)

    @property
    def role(self):
        return "relay" if self.is_relay else "follower" if self.credentials is None else "trainer"

    def make_store(self, base):
        home = Home(self.lab.folder / self.name)
        home.create()
        return Store(home, ROOT, 1, Residence.NOWHERE) if self.is_relay else super().open_store(base)

    def open_store(self, base):
        store = self.make_store(base)
        record = store.record

        def record_if_there_is_room(*arguments):
            self.require_room()
            record(*arguments)

        store.record = record_if_there_is_room
        return store

    def require_room(self):
        if self.is_disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def reserve(self, position):
        handed_out = self.lab.reserved.setdefault(self.name, set())
        assert position not in handed_out, "a number was used twice"
        handed_out.add(position)
        self.replica.home.save_position("reserved", position)
        self.handle(events.Reserved())

    def term_config(self):
        if self.credentials is None:
            return None
        home = self.replica.home
        is_guest = self.name != "trainer1"
        return TermConfig(
            self.credentials, home.position("reserved"), self._takeover, is_guest, bool(home.owner_homes())
        )

    @property
    def term(self):
        return self.swarm.term_status()

    def can_reach(self, other):
        if (self.is_hidden or other.is_hidden) and not {self.role, other.role} <= {"trainer", "owner"}:
            return False
        return (self.name in self.lab.cut_off) == (other.name in self.lab.cut_off)

    def check(self, held):
        world = self.lab
        before = self.held
        self.held = held
        self.version = held.version
        if held in (before, NOTHING):
            return
        seal = self.replica.held
        assert seal.position == held and seal.digest in world.signed, "it holds what no trainer sealed"
        # A relay finds damage when it reads, and what it serves is checked by those who get it.
        assert self.is_relay or holds(self.replica, world.signed[seal.digest]), "it holds wrong weights"
        assert held >= world.highest.get(self.name, NOTHING), "its position went back"
        world.highest[self.name] = held
        world.seen["versions checked"] += 1

    def handle(self, event):
        super().handle(event)
        assert self.swarm._history.fork is None or self.lab.may_fork, "it reports a fork where there is none"

    def publish(self, state, dies_at=None):
        """The seal, or the error that a caller would get. `dies_at` is the kind of record that is never sent."""
        self.lab.run(until=lambda: self.term.is_active or self.term.obstacle is not None)
        if not self.term.is_active:
            return self.term.obstacle
        draft, changes = draft_of(self.replica, state)
        attempt = self.lab.random.randbytes(16)
        self.handle(
            events.PublishRequested(
                attempt, self.replica.held, self.replica.floor, draft.table.size, draft.table.digest
            )
        )
        if isinstance(self._steps[0], actions.Reserve):
            handed_out = self.lab.reserved.setdefault(self.name, set())
            assert self._steps[0].position not in handed_out, "a number was used twice"
            handed_out.add(self._steps[0].position)
        return self._take_steps(state, draft, changes, dies_at)

    def _carry_out(self, action):
        if isinstance(action, actions.BeginTerm):
            self.lab.after(0, self._begin_term)
        elif isinstance(action, actions.PublishStep):
            self._steps.append(action)
        else:
            super()._carry_out(action)

    def _begin_term(self):
        if not self.is_running:
            return
        self.handle(events.HandoverRequested(self.lab.random.randbytes(16), self.replica.held, self.replica.floor))
        if self._steps:
            state = self.lab.signed[self.replica.held.digest]
            self._take_steps(state, *draft_of(self.replica, state))
            self.lab.seen["handovers"] += 1
        else:
            self.handle(events.PublishEnded())

    def _take_steps(self, state, draft, changes, dies_at=None):
        """Does to the home what the swarm says, in the order that it says."""

        def announce(record):
            if dies_at is Seal and isinstance(record, Seal):
                raise Killed
            self.handle(events.Produced(record))
            if dies_at is Part:
                self.lab.run(0.2)  # long enough for the part to spread
                raise Killed

        result = None
        try:
            while self._steps:
                match self._steps.popleft():
                    case actions.Refuse(error):
                        result = error
                    case actions.Reserve(position):
                        self.replica.home.save_position("reserved", position)
                        self.handle(events.Reserved())
                    case actions.Encode(header, parent, key):
                        sealed = encode(self.replica, draft, changes, header, parent, key, announce)
                        self.lab.signed[sealed.seal.digest] = state
                        announce(sealed.seal)
                    case actions.CommitDraft():
                        self._report(self.jobs.commit(partial(self.replica.commit, draft, sealed)))
                        result = sealed.seal
        except Killed:
            self.stop()
            return None
        self.handle(events.PublishEnded())
        return result
