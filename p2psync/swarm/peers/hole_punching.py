"""Connecting two nodes that are both behind NAT, by TCP's simultaneous open.

A neighbour that they share tells each from which address the other's connection comes. Each then dials that address,
from the port of its own connection to that neighbour. Its router takes the other's packets for the answer.
"""

from dataclasses import dataclass, field

from p2psync.bounded import BoundedDict
from p2psync.protocol.addresses import Address, may_name, parse_if_valid
from p2psync.protocol.handshake import PUNCH
from p2psync.protocol.messages import Introduce, Introduction, NoIntroduction, PeerRecord
from p2psync.protocol.reach import Reach
from p2psync.swarm.actions import Dial, Punch
from p2psync.swarm.events import Endpoints, Origin, PunchFailed
from p2psync.swarm.peers.address_book import MAX_CONTACTS, Prospect
from p2psync.swarm.peers.reachability import Reachability
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import Backoff, TokenBucket

TRIES = 3  # with one peer, before a long rest

_REST_SECONDS = 900.0
_STRANDED_REST_SECONDS = 30.0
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
    introducers: list[str] = field(default_factory=list)  # the one that has named it last comes last
    punches: list[Punch] = field(default_factory=list)  # under way
    introduced_by: str = ""
    through: Endpoints | None = None  # the connection to that neighbour
    failed_at: float = 0.0

    @property
    def rank(self) -> int:
        return self.dial_backoff.failures + (self.reach is Reach.REACHABLE)


class HolePuncher:
    """Asks for introductions, punches when one comes, and remembers with whom that fails.

    `PeerExchange` tells it whom the neighbours can introduce, `Dialler` chooses among its `ready` prospects, and
    `Swarm` gives it the messages and events. A punch that succeeds costs none of its rate limits.
    """

    def __init__(self, state: SwarmState, reachability: Reachability, local: list[Address]) -> None:
        self._state = state
        self._reachability = reachability
        self._ip_versions = {address.kind for address in local}
        self._prospects = BoundedDict[str, PunchProspect](MAX_CONTACTS)
        self._limit = TokenBucket(_FAILURES_PER_SECOND, _FAILURES_AT_ONCE)
        self._strict_backoff = Backoff(_STRANDED_REST_SECONDS, _REST_SECONDS)
        self._strict_until = 0.0
        self.is_stranded = False  # no weights can reach this node, so it never rests for long

    def learn(self, introducer: Neighbour, lead: PeerRecord, is_close: bool) -> None:
        """Note a node that this neighbour can introduce."""
        if lead.peer not in self._prospects:
            is_dial_hopeless = lead.reach == Reach.PUNCHED and not is_close
            wait = self._state.random.uniform(0, 0.25) + (0 if is_dial_hopeless else _DIAL_FIRST_SECONDS)
            self._prospects[lead.peer] = _new_prospect(lead.peer, self._state.now + wait)
        prospect = self._prospects[lead.peer]
        prospect.describe(lead, is_close)
        others = [peer for peer in prospect.introducers if peer != introducer.peer]
        prospect.introducers = [*others[1 - _INTRODUCERS_KEPT :], introducer.peer]

    def ready(self) -> list[PunchProspect]:
        """The nodes that are worth a punch now. A strict node only tries one now and then, in case it was wrong."""
        state = self._state
        if not self._reachability.listens:
            return []
        is_strict = self._reachability.reach is Reach.STRICT
        if is_strict and state.now < self._strict_until:
            return []
        ready = [
            it
            for it in self._prospects.values()
            if it.peer not in state.neighbours and (it.reach is not Reach.STRICT or self.is_stranded)
            if not it.punches and self._has_rested(it) and self._introducer_of(it) is not None
        ]
        return [state.random.choice(ready)] if is_strict and ready else ready

    def ask(self, prospect: PunchProspect) -> None:
        state = self._state
        introducer = self._introducer_of(prospect)
        assert introducer is not None
        prospect.retry_at = state.now + _ANSWER_SECONDS
        prospect.introducers.remove(introducer.peer)  # until it answers, so that one that never does is not asked again
        state.send(introducer.peer, Introduce(prospect.peer))
        if self._reachability.reach is Reach.STRICT:
            rest = self._strict_backoff.fail()
            self._strict_until = state.now + (_STRANDED_REST_SECONDS if self.is_stranded else rest)

    def handle_introduction(self, introducer: Neighbour, message: Introduction) -> None:
        """Punch, within the limits that keep a faulty introducer from making this node a nuisance to others."""
        state = self._state
        remote = parse_if_valid(message.address)
        own = parse_if_valid(message.own_address)
        through = next((it for it in _punchable(introducer) if it.observed == own), None)
        if remote is None or through is None or remote.kind != through.local.kind:
            return
        if not self._reachability.listens or message.peer in state.neighbours or not may_name(introducer.host, remote):
            return
        prospect = self._prospects.get(message.peer) or _new_prospect(message.peer, state.now)
        punch = Punch(message.peer, through.local, remote)
        is_resting = prospect.dial_backoff.failures >= TRIES and state.now < prospect.failed_at + _STRANDED_REST_SECONDS
        if is_resting or punch in prospect.punches or len(prospect.punches) >= _PUNCHES_WITH_ONE_PEER:
            return
        if introducer.limits.punches.take(state.now) and self._limit.take(state.now):
            self._prospects[message.peer] = prospect
            prospect.punches.append(punch)
            prospect.through = through
            prospect.introduced_by = introducer.peer
            if introducer.peer not in prospect.introducers:
                prospect.introducers = [introducer.peer, *prospect.introducers[1 - _INTRODUCERS_KEPT :]]
            state.actions.append(punch)

    def handle_no_introduction(self, introducer: Neighbour, message: NoIntroduction) -> None:
        """If the two nodes reach the introducer by different IP versions, connect to it by the other one too."""
        state = self._state
        if prospect := self._prospects.get(message.peer):
            prospect.dialled_at = None
        if not message.needs_other_ip_version:
            return
        unused = self._ip_versions - {it.local.kind for it in _punchable(introducer)}
        address = next((it for it in introducer.public_addresses() if it.kind in unused), None)
        if address is not None and introducer.limits.extra_dials.take(state.now, 8):
            state.actions.append(Dial(address._replace(peer=introducer.peer)))
        if prospect is not None and introducer.peer not in prospect.introducers:
            prospect.introducers = [introducer.peer, *prospect.introducers[1 - _INTRODUCERS_KEPT :]]
            self._back_off(prospect)

    def handle_connected(self, peer: str, endpoints: Endpoints) -> None:
        state = self._state
        prospect = self._prospects.get(peer)
        if prospect is None or not self._end(prospect, endpoints.local, endpoints.remote):
            return
        prospect.dial_backoff.reset()
        prospect.retry_at = state.now + _ANSWER_SECONDS  # in case it hangs up at once
        self._limit.give_back(1)
        if introducer := state.neighbours.get(prospect.introduced_by):
            introducer.limits.punches.give_back(1)

    def handle_failed(self, event: PunchFailed) -> None:
        prospect = self._prospects.get(event.peer)
        if prospect is None or not self._end(prospect, event.local, event.remote):
            return
        if event.peer not in self._state.neighbours and prospect.through is not None:
            self._back_off(prospect)
            self._reachability.note_failed_punch(prospect.through, prospect.reach)

    def handle_parting(self, peer: str) -> None:
        if prospect := self._prospects.get(peer):
            prospect.unwelcome_until = self._state.now + prospect.parting_backoff.fail()

    def _end(self, prospect: PunchProspect, local: Address, remote: Address) -> bool:
        """Forget a punch, and return whether it was one of this class's."""
        punch = Punch(prospect.peer, local, remote)
        if punch not in prospect.punches:
            return False
        prospect.punches.remove(punch)
        prospect.dialled_at = None
        return True

    def _back_off(self, prospect: PunchProspect) -> None:
        state = self._state
        delay = prospect.dial_backoff.fail()
        prospect.failed_at = state.now
        if prospect.dial_backoff.failures >= TRIES:
            delay = _REST_SECONDS
        prospect.retry_at = state.now + delay * state.random.uniform(0.7, 1.0)

    def _has_rested(self, prospect: PunchProspect) -> bool:
        now = self._state.now
        if now >= prospect.retry_at:
            return True
        last_try = max(prospect.failed_at, prospect.dialled_at or 0.0)
        return (
            self.is_stranded and prospect.dial_backoff.failures >= TRIES and now > last_try + 2 * _STRANDED_REST_SECONDS
        )

    def _introducer_of(self, prospect: PunchProspect) -> Neighbour | None:
        for peer in reversed(prospect.introducers):
            neighbour = self._state.neighbours.get(peer)
            if neighbour is not None and not neighbour.is_silent and _punchable(neighbour):
                return neighbour
        return None


def _new_prospect(peer: str, retry_at: float) -> PunchProspect:
    return PunchProspect(peer=peer, retry_at=retry_at, dial_backoff=Backoff(1.0, _REST_SECONDS))


def _punchable(introducer: Neighbour) -> list[Endpoints]:
    """The connections to a neighbour from whose ports this node can dial again. A listening port is not shared."""
    if PUNCH not in introducer.features:
        return []
    return [it for it in introducer.endpoints if it.origin is not Origin.ACCEPTED and it.observed is not None]
