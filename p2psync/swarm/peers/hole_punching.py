"""Connecting two nodes that are both behind NAT, by TCP's simultaneous open.

A neighbour that they share tells each from which address the other's connection comes. Each then dials that address,
from the port of its own connection to that neighbour. Its router takes the other's packets for the answer.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync.bounded import BoundedDict
from p2psync.protocol.addresses import Address, may_name, parse_if_valid
from p2psync.protocol.handshake import PUNCH
from p2psync.protocol.messages import Introduce, Introduction, NoIntroduction, PeerRecord
from p2psync.protocol.reach import Reach
from p2psync.swarm.actions import Dial, Punch
from p2psync.swarm.events import Endpoints, Origin, PunchFailed
from p2psync.swarm.peers.address_book import MAX_CONTACTS, MAX_LEADS, Prospect
from p2psync.swarm.peers.reachability import Reachability
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import Backoff, TokenBucket

TRIES = 3  # that this node asks for with one peer, before a long rest

_REST_SECONDS = 900.0
_STRANDED_REST_SECONDS = 60.0
_FIRST_STRICT_SECONDS = 30.0  # between the tries of a strict node, with anybody
_DIAL_FIRST_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_INTRODUCERS_KEPT = 4
_PUNCHES_WITH_ONE_PEER = 2  # both may have asked at once, through different neighbours
_FAILURES_PER_SECOND = 2
_FAILURES_AT_ONCE = 64


@dataclass(slots=True, kw_only=True, eq=False)
class PunchProspect(Prospect):
    """A node to which some neighbours can introduce this one."""

    peer: str
    dial_backoff: Backoff = field(default_factory=lambda: Backoff(1.0, _REST_SECONDS))
    introducers: list[str] = field(default_factory=list)  # the last is asked first
    failed_at: float = 0.0

    @property
    def rank(self) -> int:
        return self.dial_backoff.failures + (self.reach is Reach.REACHABLE)

    def add_introducer(self, peer: str, is_preferred: bool) -> None:
        others = [it for it in self.introducers if it != peer][1 - _INTRODUCERS_KEPT :]
        self.introducers = [*others, peer] if is_preferred else [peer, *others]


class _PunchUnderWay(NamedTuple):
    """A punch that is under way."""

    introducer: str
    through: Endpoints  # the connection to that neighbour
    asked_for: PunchProspect | None  # None if the other node asked


class HolePuncher:
    """Asks for introductions, punches when one comes, and remembers with whom that fails.

    `PeerExchange` tells it whom the neighbours can introduce, `Dialler` chooses among its `ready` prospects, and
    `Swarm` gives it the messages and events. A punch that succeeds costs none of its rate limits.

    Only the tries that this node asked for count against a peer, or anybody could keep two nodes apart.
    """

    def __init__(self, state: SwarmState, reachability: Reachability, local: list[Address]) -> None:
        self._state = state
        self._reachability = reachability
        self._ip_versions = {address.kind for address in local}
        self._prospects = BoundedDict[str, PunchProspect](MAX_CONTACTS)
        self._asked: dict[PunchProspect, str] = {}  # whose introducer has yet to answer, and which that is
        self._attempts: dict[Punch, _PunchUnderWay] = {}
        self.limit = TokenBucket(_FAILURES_PER_SECOND, _FAILURES_AT_ONCE)  # each punch takes a token
        self._strict_backoff = Backoff(_FIRST_STRICT_SECONDS, _REST_SECONDS)
        self._strict_until = 0.0
        self._is_stranded = False  # no weights can reach this node, so it never rests for long

    def learn(self, introducer: Neighbour, lead: PeerRecord, is_close: bool) -> None:
        """Note a node that this neighbour can introduce."""
        if lead.peer not in self._prospects:
            is_dial_hopeless = lead.reach == Reach.PUNCHED and not is_close
            wait = self._state.random.uniform(0, 0.25) + (0 if is_dial_hopeless else _DIAL_FIRST_SECONDS)
            self._prospects[lead.peer] = PunchProspect(peer=lead.peer, retry_at=self._state.now + wait)
            self._charge_for_lead(introducer, lead.peer)
        prospect = self._prospects[lead.peer]
        prospect.describe(lead, is_close)
        prospect.add_introducer(introducer.peer, is_preferred=True)

    def tick(self, is_stranded: bool) -> None:
        """Give up the requests that have led to no punch. Those count against the introducer too."""
        state = self._state
        self._is_stranded = is_stranded
        for prospect, peer in list(self._asked.items()):
            if state.now >= prospect.retry_at:
                del self._asked[prospect]
                self._back_off(prospect)
                if introducer := state.neighbours.get(peer):
                    introducer.limits.punches.charge(state.now)

    def ready(self) -> list[PunchProspect]:
        """The nodes that are worth a punch now. A strict node only tries one now and then, in case it was wrong."""
        state = self._state
        is_strict = self._reachability.reach is Reach.STRICT
        if not self._reachability.punches or (is_strict and state.now < self._strict_until):
            return []
        busy = {punch.peer for punch in self._attempts} | state.neighbours.keys()
        ready = [
            it
            for it in self._prospects.values()
            if it.peer not in busy and it.dialled_at is None and (it.reach is not Reach.STRICT or self._is_stranded)
            if self._has_rested(it) and self._introducer_of(it) is not None
        ]
        return [state.random.choice(ready)] if is_strict and ready else ready

    def ask(self, prospect: PunchProspect) -> None:
        """Ask for an introduction to one of the `ready` prospects."""
        state = self._state
        introducer = self._introducer_of(prospect)
        assert introducer is not None
        prospect.retry_at = state.now + _ANSWER_SECONDS
        prospect.add_introducer(introducer.peer, is_preferred=False)  # so that a second try takes another
        self._asked[prospect] = introducer.peer
        state.send(introducer.peer, Introduce(prospect.peer))
        if self._reachability.reach is Reach.STRICT:
            rest = self._strict_backoff.fail()
            self._strict_until = state.now + (_FIRST_STRICT_SECONDS if self._is_stranded else rest)

    def handle_introduction(self, introducer: Neighbour, message: Introduction) -> None:
        """Punch, within the limits that keep a faulty introducer from making this node a nuisance to others."""
        state = self._state
        asked_for = self._take_request(introducer, message.peer)
        own = parse_if_valid(message.own_address)
        through = next((it for it in _punchable(introducer) if it.observed == own), None)
        punch = None if through is None else self._punch_for(introducer, through, message)
        if through is not None and punch in self._attempts and asked_for is not None:  # both asked at once
            self._attempts[punch] = self._attempts[punch]._replace(asked_for=asked_for)
        elif through is not None and punch is not None and self._may_start(introducer, punch):
            self._attempts[punch] = _PunchUnderWay(introducer.peer, through, asked_for)
            state.actions.append(punch)
        elif asked_for is not None:
            self._back_off(asked_for)

    def handle_no_introduction(self, introducer: Neighbour, message: NoIntroduction) -> None:
        """If the two nodes reach the introducer by different IP versions, connect to it by the other one too."""
        state = self._state
        if prospect := self._take_request(introducer, message.peer):
            prospect.dialled_at = None
            if message.needs_other_ip_version:
                self._back_off(prospect)
            elif introducer.peer in prospect.introducers:
                prospect.introducers.remove(introducer.peer)
        if message.needs_other_ip_version:
            unused = self._ip_versions - {it.local.kind for it in _punchable(introducer)}
            address = next((it for it in introducer.addresses if it.kind in unused), None)
            if address is not None and introducer.limits.extra_dials.take(state.now, 8):
                state.actions.append(Dial(address._replace(peer=introducer.peer)))

    def handle_connected(self, peer: str, endpoints: Endpoints) -> None:
        state = self._state
        if endpoints.origin is Origin.PUNCHED:
            self.limit.give_back(1)
        attempt = self._attempts.pop(Punch(peer, endpoints.local, endpoints.remote), None)
        if attempt is None:
            return
        if prospect := attempt.asked_for or self._prospects.get(peer):
            prospect.dialled_at = None
            prospect.dial_backoff.reset()
            prospect.retry_at = state.now + _ANSWER_SECONDS  # in case it hangs up at once
        if introducer := state.neighbours.get(attempt.introducer):
            introducer.limits.punches.give_back(1)

    def handle_failed(self, event: PunchFailed) -> None:
        attempt = self._attempts.pop(Punch(event.peer, event.local, event.remote), None)
        if attempt is None or attempt.asked_for is None:
            return
        attempt.asked_for.dialled_at = None
        if event.peer not in self._state.neighbours:
            self._back_off(attempt.asked_for)
            self._reachability.note_failed_punch(attempt.through, attempt.asked_for.reach)

    def handle_parting(self, peer: str) -> None:
        if prospect := self._prospects.get(peer):
            prospect.unwelcome_until = self._state.now + prospect.parting_backoff.fail()

    def _charge_for_lead(self, introducer: Neighbour, peer: str) -> None:
        """Let a flood of made-up peers push out only those that nobody else has named."""
        introducer.punch_leads.append(peer)
        if len(introducer.punch_leads) > MAX_LEADS:
            oldest = self._prospects.get(introducer.punch_leads.popleft())
            if oldest is not None and oldest.peer != peer and set(oldest.introducers) <= {introducer.peer}:
                del self._prospects[oldest.peer]

    def _take_request(self, introducer: Neighbour, peer: str) -> PunchProspect | None:
        """The prospect about which this neighbour was asked, if it was."""
        prospect = self._prospects.get(peer)
        if prospect is None or self._asked.get(prospect) != introducer.peer:
            return None
        del self._asked[prospect]
        return prospect

    def _punch_for(self, introducer: Neighbour, through: Endpoints, message: Introduction) -> Punch | None:
        """None if the introduction makes no sense. A neighbour that is silent may be back, as after a reboot."""
        remote = parse_if_valid(message.address)
        if remote is None or remote.kind != through.local.kind or not may_name(introducer.host, remote):
            return None
        known = self._state.neighbours.get(message.peer)
        is_needed = known is None or known.is_silent
        return Punch(message.peer, through.local, remote) if is_needed and self._reachability.punches else None

    def _may_start(self, introducer: Neighbour, punch: Punch) -> bool:
        now = self._state.now
        if punch in self._attempts or sum(it.peer == punch.peer for it in self._attempts) >= _PUNCHES_WITH_ONE_PEER:
            return False
        return introducer.limits.punches.take(now) and self.limit.take(now)

    def _back_off(self, prospect: PunchProspect) -> None:
        state = self._state
        delay = prospect.dial_backoff.fail()
        if prospect.dial_backoff.failures >= TRIES:
            delay = _REST_SECONDS
        prospect.dialled_at = None
        prospect.failed_at = state.now
        prospect.retry_at = state.now + delay * state.random.uniform(0.7, 1.0)

    def _has_rested(self, prospect: PunchProspect) -> bool:
        now = self._state.now
        is_long_rest = prospect.retry_at > now + _STRANDED_REST_SECONDS
        is_cut_short = self._is_stranded and is_long_rest and now > prospect.failed_at + _STRANDED_REST_SECONDS
        return now >= prospect.retry_at or is_cut_short

    def _introducer_of(self, prospect: PunchProspect) -> Neighbour | None:
        state = self._state
        for neighbour in filter(None, map(state.neighbours.get, reversed(prospect.introducers))):
            if not neighbour.is_silent and neighbour.limits.punches.has_some(state.now) and _punchable(neighbour):
                return neighbour
        return None


def _punchable(introducer: Neighbour) -> list[Endpoints]:
    """The connections to a neighbour from whose ports this node can dial again. A listening port is not shared."""
    if PUNCH not in introducer.features:
        return []
    return [it for it in introducer.endpoints if it.origin is not Origin.ACCEPTED and it.observed is not None]
