"""Choosing whom to connect to next, by a dial or by a punch."""

from collections.abc import Callable
from typing import NamedTuple

from p2psync.bounded import BoundedDict
from p2psync.swarm.actions import Dial
from p2psync.swarm.peers.address_book import MAX_CONTACTS, AddressBook, Contact, Prospect
from p2psync.swarm.peers.bans import Bans
from p2psync.swarm.peers.hole_punching import HolePuncher, PunchProspect
from p2psync.swarm.peers.kin import Kin
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.throttling import TokenBucket

_HOPEFUL_SECONDS = 1.5  # a dial that takes longer no longer stands in for a neighbour
_MAX_DIALS = 64
_DIALS_PER_SECOND = 8  # to nodes that peers have named
_DIALS_AT_ONCE = 128
_SCOUTS_PER_SECOND = 1 / 60
_SCOUTS_AT_ONCE = 12
_SCOUT_GAP_SECONDS = 1.0


class Needs(NamedTuple):
    """What `Mesh` asks of the dialler at one tick."""

    mates: int  # more neighbours in this node's site
    others: int  # more neighbours outside it, or anywhere if it has no border
    scouts: bool  # it should look for members of its site that it does not know of
    lacks_route: bool
    fastest_first: bool
    kin: Kin | None = None


class Dialler:
    """Starts dials and punches until enough neighbours can be expected. Only `Mesh` calls it.

    A given address is always dialled again, however many neighbours there are. That is what heals a split.
    """

    def __init__(self, state: SwarmState, contacts: AddressBook, puncher: HolePuncher, bans: Bans) -> None:
        self._state = state
        self._contacts = contacts
        self._puncher = puncher
        self._bans = bans
        self._under_way: list[Prospect] = []
        self._limit = TokenBucket(_DIALS_PER_SECOND, _DIALS_AT_ONCE)
        self._taken: set[str] = set()  # at this tick: the peers that are connected, or will likely be soon
        self._lacks_route = True
        self._scouted = BoundedDict[str, None](MAX_CONTACTS)  # sites, and peers that are in none
        self._scout_limit = TokenBucket(_SCOUTS_PER_SECOND, _SCOUTS_AT_ONCE)
        self._scout_at = 0.0

    def tick(self, needs: Needs) -> None:
        state = self._state
        site = state.site
        self._lacks_route = needs.lacks_route
        self._under_way = [it for it in dict.fromkeys(self._under_way) if it.dialled_at is not None]
        hopeful = [it for it in self._under_way if state.now < (it.dialled_at or 0) + _HOPEFUL_SECONDS]
        self._taken = {state.own_id, *state.neighbours, *(it.peer for it in hopeful if it.peer)}

        def is_mate(prospect: Prospect) -> bool:
            return site.has_border and prospect.site in site.names

        hopeful_mates = sum(map(is_mate, hopeful))
        given = sum(self._connect(it) for it in self._contacts.given)
        self._seek(needs.mates - hopeful_mates, is_mate, fastest_first=False)
        others = needs.others - (len(hopeful) - hopeful_mates) - given
        self._seek(others, lambda it: not is_mate(it), needs.fastest_first)
        if needs.kin is not None and needs.kin.may_lack_any:
            self._seek_kin(needs.kin, hopeful, is_mate)
        if needs.scouts and state.now >= self._scout_at and self._scout_limit.has_some(state.now):
            self._scout_at = state.now + _SCOUT_GAP_SECONDS
            self._scout()

    def _seek_kin(self, kin: Kin, hopeful: list[Prospect], is_mate: Callable[[Prospect], bool]) -> None:
        for prospect in hopeful:
            kin.add(prospect.share_name)
        for prospect in sorted(self._choices(lambda it: not is_mate(it)), key=lambda it: it.rank):
            if kin.lacks(prospect.share_name) and self._connect(prospect):
                kin.add(prospect.share_name)

    def _scout(self) -> None:
        """Connect to one member of a site that this node has not met, or to a node with an address like its own."""
        state = self._state
        for neighbour in state.neighbours.values():
            self._scouted[neighbour.profile.site or neighbour.peer] = None

        def is_new(prospect: Prospect) -> bool:
            is_promising = bool(prospect.site) or prospect.is_close
            return is_promising and (prospect.site or prospect.peer) not in self._scouted

        for prospect in sorted(self._choices(is_new), key=lambda it: (it.rank, not it.is_close)):
            if self._connect(prospect):
                self._scout_limit.charge(state.now)
                return

    def _seek(self, wanted: int, is_eligible: Callable[[Prospect], bool], fastest_first: bool) -> None:
        if wanted <= 0:
            return
        choices = self._choices(is_eligible)
        choices.sort(key=lambda it: (it.rank, not it.is_behind_same_nat, -it.uplink if fastest_first else 0))
        for prospect in choices:
            wanted -= self._connect(prospect)
            if wanted <= 0:
                return

    def _choices(self, is_eligible: Callable[[Prospect], bool]) -> list[Prospect]:
        """The prospects that may be tried now, in random order."""
        known = (*self._contacts.by_address.values(), *self._puncher.ready())
        choices = [it for it in known if self._is_ready(it) and is_eligible(it)]
        self._state.random.shuffle(choices)
        return choices

    def _is_ready(self, prospect: Prospect) -> bool:
        state = self._state
        now = state.now
        if prospect.peer in self._taken:
            return False
        if isinstance(prospect, Contact) and (prospect.dialled_at is not None or prospect.retry_at > now):
            return False
        is_welcome = prospect.unwelcome_until <= now or not state.neighbours or (self._lacks_route and prospect.given)
        return is_welcome and not self._bans.is_banned(prospect.peer or "", now)

    def _connect(self, prospect: Prospect) -> bool:
        """Start a dial or a punch, and return whether it was allowed. An earlier one may have been to the same peer."""
        state = self._state
        if not self._is_ready(prospect):
            return False
        if not prospect.given and (len(self._under_way) >= _MAX_DIALS or not self._limit.take(state.now)):
            return False
        prospect.dialled_at = state.now
        self._under_way.append(prospect)
        self._taken.add(prospect.peer or state.own_id)
        if isinstance(prospect, PunchProspect):
            self._puncher.ask(prospect)
        elif isinstance(prospect, Contact):
            state.actions.append(Dial(prospect.address))
        return True
