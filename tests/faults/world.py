"""A lab whose nodes can be any kind of trainer, and that checks the promises whenever a node's weights move."""

import errno
from collections import Counter

from p2psync.protocol.records import NOTHING, Part, Seal
from p2psync.store.archive import Archive
from p2psync.store.home.home import Home
from p2psync.swarm import events
from tests.support.lab import ROOT, Lab, LabNode, author, holds


class Killed(Exception):
    pass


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
    def __init__(self, world, name, peers, base, credentials, takeover, is_relay):
        self.credentials = credentials
        self.is_relay = is_relay
        self._takeover = takeover
        self.held = NOTHING
        self.is_in_office = False
        self.is_disk_full = False
        super().__init__(world, name, peers, True, base)

    @property
    def role(self):
        return "relay" if self.is_relay else "follower" if self.credentials is None else "trainer"

    def open_store(self, base):
        home = Home(self.lab.folder / self.name)
        home.create()
        store = Archive(home, ROOT, 1) if self.is_relay else super().open_store(base)
        record = store.record

        def record_if_there_is_room(*arguments):
            if self.is_disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            record(*arguments)

        store.record = record_if_there_is_room
        return store

    def start(self):
        if self.credentials is not None:
            reserved = self.replica.home.position("reserved")
            self.tenure = self.swarm.appoint(
                self.credentials, reserved, self._takeover, is_guest=self.name != "trainer1"
            )
            self.lab.after(0.05, self._take_office)
        super().start()

    def can_reach(self, other):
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
        assert self.swarm.history.fork is None or self.lab.may_fork, "it reports a fork where there is none"

    def publish(self, state, dies_at=None):
        """The seal, or the error that a caller would get. `dies_at` is the kind of record that is never sent."""
        self.lab.run(until=lambda: self.is_in_office or self.tenure.obstacle() is not None)
        if (obstacle := self.tenure.obstacle()) is not None:
            return obstacle
        last = self.tenure.last_used(self.replica.floor)
        position = last._replace(version=last.version + 1)
        handed_out = self.lab.reserved.setdefault(self.name, set())
        assert position not in handed_out, "a number was used twice"
        handed_out.add(position)
        self._reserve(position)
        return self._seal(state, position, dies_at)

    def _take_office(self):
        if not self.is_running:
            return
        if not self.tenure.is_ready(self.swarm.mesh.untried()):
            self.lab.after(0.25, self._take_office)
            return
        if (position := self.tenure.handover()) is not None and self.tenure.obstacle() is None:
            self._reserve(self.tenure.last_used(self.replica.floor))
            self._seal(self.lab.signed[self.replica.held.digest], position)
            self.lab.seen["handovers"] += 1
        self.is_in_office = True

    def _reserve(self, position):
        self.replica.home.save_position("reserved", position)
        self.tenure.reserve(position)

    def _seal(self, state, position, dies_at=None):
        def announce(record):
            if isinstance(record, Seal):
                self.lab.signed[record.digest] = state
            if dies_at is Seal and isinstance(record, Seal):
                raise Killed
            self.handle(events.Produced(record))
            if dies_at is Part:
                self.lab.run(0.2)  # long enough for the part to spread
                raise Killed

        attempt = self.lab.random.randbytes(16)
        try:
            seal = author(self.replica, state, attempt, announce, position=position, credentials=self.credentials)
        except Killed:
            self.stop()
            return None
        self.jobs.is_maintained = False
        self._report([self.replica.state()])
        return seal
