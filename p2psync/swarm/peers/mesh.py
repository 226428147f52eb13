"""Choosing neighbours: whom to admit, whom to dial, and whom to send away.

Every node must upload about as much as its uplink can, so its share of the links must match its share of the
bandwidth. Left alone, the nodes that came first would collect most of the links. So a node dials while it has too few
neighbours, and sends some away while it has far too many.
"""

from collections import Counter

from p2psync.protocol.limits import USUAL_NEIGHBOURS
from p2psync.protocol.messages import NO_ROUTE, Peers
from p2psync.swarm.actions import Dial
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.events import Connected, DialFault
from p2psync.swarm.peers.address_book import AddressBook, Contact
from p2psync.swarm.peers.bans import Bans
from p2psync.swarm.peers.cut_off import CutOffDetector
from p2psync.swarm.peers.peer_exchange import PeerExchange
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import TokenBucket

MAX_NEIGHBOURS = 256  # for a relay whose workers can reach nobody else

_MOST_SOUGHT = 64  # neighbours, by a node with a very fast uplink
_SURPLUS = 1.34  # times the target; above this, neighbours are sent away
_FEWEST_TO_BE_SENT_AWAY = 5  # neighbours that the other node must have
_ROUTES_KEPT = 3
_HOPEFUL_SECONDS = 1.5  # a dial that takes longer no longer stands in for a neighbour
_BUSY_TRIM_SECONDS = 60.0
_EXTRA_WITHOUT_A_ROUTE = 32  # neighbours beyond the limit, or waiting workers could keep a restarted trainer out
_MAX_DIALS = 64
_DIALS_WHILE_LAGGING = 3
_EXCHANGE_SECONDS = 1.0  # with one neighbour at a time
_FORGIVE_SECONDS = 5.0
_DIALS_PER_SECOND = 8  # to addresses that peers have named
_DIALS_AT_ONCE = 128


class Mesh:
    """Keeps the number of neighbours near its target, and explains why there are none.

    It owns the address book, the bans and the peer exchange, and adds neighbours to `SwarmState`. `Swarm` calls it for
    each new connection and at each tick, and removes the neighbours that it names.
    """

    def __init__(self, state: SwarmState, own_id: str, config: SwarmConfig) -> None:
        self._state = state
        self._own_id = own_id
        self.contacts = AddressBook(state, own_id, config.given_peers, config.known_peers)
        for contact in self.contacts.given:
            if config.role == "follower" and contact.peer == own_id:
                contact.peer = None  # it may be the node whose home this one is a copy of, which only a dial can show
        self._exchange = PeerExchange(state, self.contacts, config.listening, config.local)
        self._bans = Bans()
        self._cut_off = CutOffDetector(state)
        self._dialling: list[Contact] = []
        self._dial_limit = TokenBucket(_DIALS_PER_SECOND, _DIALS_AT_ONCE)
        self._exchange_at = 0.0
        self._exchange_turn = 0
        self._trimmed_at = 0.0
        self._forgive_at = state.now + _FORGIVE_SECONDS
        self._ever_admitted = False

    def take_id(self, own_id: str) -> None:
        """Go on under a new peer id, as a node does that has found its twin."""
        self._own_id = own_id
        self.contacts.own_id = own_id

    def admit(self, event: Connected) -> str | None:
        """Make the peer a neighbour, or count another connection to one. If it is refused, return the reason."""
        state = self._state
        if event.dialled is None:
            self._exchange.is_reachable = True
        else:
            self.contacts.handle_connected(event.dialled, event.peer)
        if refusal := self._refusal_of(event):
            return refusal
        if neighbour := state.neighbours.get(event.peer):
            neighbour.connections += 1
            neighbour.dialled = neighbour.dialled or event.dialled
            return None
        neighbour = Neighbour(event.peer, event.host, state.now, event.dialled, is_reachable=event.dialled is not None)
        if event.dialled is not None:
            neighbour.addresses.append(event.dialled.without_peer())
        is_full = self._is_full
        self._exchange.send(neighbour, is_parting=is_full)
        if is_full:
            return "this node has all the neighbours that it can serve"
        state.neighbours[event.peer] = neighbour
        self._ever_admitted = True
        return None

    def crowding_out(self, event: Connected) -> Neighbour | None:
        """The neighbour that must leave so that this peer can be admitted, if one host has most of the places.

        Identities cost nothing, so that host could otherwise take them all.
        """
        neighbours = self._state.neighbours
        if not self._is_full or event.peer in neighbours or self._refusal_of(event):
            return None
        counts = Counter(neighbour.host for neighbour in neighbours.values())
        host, most = counts.most_common(1)[0]
        if most <= max(MAX_NEIGHBOURS // 2, counts[event.host] + 1):
            return None
        return next(neighbour for neighbour in reversed(neighbours.values()) if neighbour.host == host)

    def ban(self, peer: str) -> None:
        state = self._state
        state.counters.bans += 1
        neighbour = state.neighbours.get(peer)
        self._bans.add(peer, None if neighbour is None else neighbour.host, state.now)

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        self._exchange.handle_peers(neighbour, message)
        if message.is_parting:
            self.contacts.handle_parting(neighbour.peer)

    def tick(self, hops: int, is_lagging: bool) -> list[Neighbour]:
        """Dial and exchange peers where that is due, and return the neighbours to part from.

        `hops` is this node's distance from the trainer. A node that lags seeks more neighbours, and parts from none.
        """
        state = self._state
        self._cut_off.update(has_route=hops != NO_ROUTE)
        awake = [neighbour for neighbour in state.neighbours.values() if not neighbour.is_silent]
        target = self._target(awake)
        wanted = target - len(awake)
        if is_lagging and len(awake) < 2 * USUAL_NEIGHBOURS:
            wanted = max(wanted, _DIALS_WHILE_LAGGING)
        self._dial(wanted, fastest_first=is_lagging)
        if state.now >= self._forgive_at:
            self._forgive_at = state.now + _FORGIVE_SECONDS
            self.contacts.forgive(state.neighbours)
        if state.now < self._exchange_at or not awake:
            return []
        self._exchange_at = state.now + _EXCHANGE_SECONDS
        self._exchange_turn += 1
        self._exchange.send(awake[self._exchange_turn % len(awake)])
        if state.uplink.pieces_in_flight and state.now < self._trimmed_at + _BUSY_TRIM_SECONDS:
            return []  # a change in the middle of a patch trades a warm connection for a cold one
        self._trimmed_at = state.now
        if is_lagging:
            return []
        return self._send_surplus_away(awake, int(_SURPLUS * target), hops)

    def problem(self) -> tuple[str, bool] | None:
        """Why there is no neighbour, and whether waiting is pointless."""
        if self._state.neighbours:
            return None
        causes = self._causes()
        if not causes:
            return None
        refused = all(contact.failure and contact.failure.fault is DialFault.REFUSED for contact in self._given())
        if refused and not self._ever_admitted:
            return f"the invite was refused ({causes})", True
        return f"no peer can be reached ({causes})", False

    @property
    def is_cut_off(self) -> bool:
        """Whether this node has neighbours, and for a while none has had a route to the trainer."""
        return self._cut_off.is_cut_off

    def why_cut_off(self) -> str | None:
        """The problem to show for a node that is cut off, unless new versions reach it all the same."""
        if self._cut_off.still_gets_versions or not self.is_cut_off:
            return None
        problem = "no peer has a route to the trainer"
        causes = self._causes()
        return f"{problem} ({causes})" if causes else problem

    def untried(self) -> int:
        """How many addresses have neither answered nor failed yet."""
        contacts = self.contacts.by_address.values()
        neighbours = self._state.neighbours
        return sum(not contact.dial_backoff.failures and contact.peer not in neighbours for contact in contacts)

    def _given(self) -> list[Contact]:
        return [contact for contact in self.contacts.given if contact.peer != self._own_id]

    def _causes(self) -> str:
        """Why the first few of the given addresses could not be reached."""
        failures = [contact.failure for contact in self._given() if contact.failure is not None]
        return "; ".join(f"{failure.address.without_peer()}: {failure.reason}" for failure in failures[:3])

    @property
    def _is_full(self) -> bool:
        extra = 0 if self._cut_off.has_route else _EXTRA_WITHOUT_A_ROUTE
        return len(self._state.neighbours) >= MAX_NEIGHBOURS + extra

    def _refusal_of(self, event: Connected) -> str | None:
        state = self._state
        if self._bans.is_banned(event.peer, state.now):
            return "it is banned"
        is_unknown = event.dialled is None and event.peer not in state.neighbours
        if is_unknown and self._bans.is_host_barred(event.host, state.now):
            return "too many peers at its address have been banned"
        return None

    def _target(self, awake: list[Neighbour]) -> int:
        """How many neighbours to seek: more than usual if this node's uplink is over twice their median."""
        rates = sorted(neighbour.status.uplink for neighbour in awake if neighbour.status.uplink)
        if 2 * len(rates) <= len(awake):
            return USUAL_NEIGHBOURS
        advantage = self._state.uplink.bytes_per_second / rates[len(rates) // 2]
        return min(int(USUAL_NEIGHBOURS * max(advantage / 2, 1)), _MOST_SOUGHT)  # estimates differ by chance too

    def _send_surplus_away(self, awake: list[Neighbour], most: int, hops: int) -> list[Neighbour]:
        """Say goodbye to half of the neighbours beyond `most`, and return them.

        They are those with the most other neighbours and nothing under way, but never the last routes to the trainer.
        """
        if len(awake) <= most:
            return []
        routes = [it.peer for it in awake if it.status.hops < hops][:_ROUTES_KEPT]
        spare = [
            it
            for it in awake
            if it.status.neighbours >= _FEWEST_TO_BE_SENT_AWAY and it.peer not in routes
            if not (it.chunks.pending or it.segments.pending or it.outbox.flights)
        ]
        own_rate = self._state.uplink.bytes_per_second or 1
        spare.sort(key=lambda it: it.status.neighbours / max(it.status.uplink / own_rate, 1), reverse=True)
        parting = spare[: (len(awake) - most + 1) // 2]
        for neighbour in parting:
            self._exchange.send(neighbour, is_parting=True)
            self.contacts.handle_parting(neighbour.peer)
        return parting

    def _dial(self, wanted: int, fastest_first: bool) -> None:
        """Dial until `wanted` more neighbours can be expected.

        A given address is always dialled again, however many neighbours there are. That is what heals a split.
        """
        state = self._state
        now = state.now
        lacks_route = not self._cut_off.has_route
        self._dialling = [contact for contact in self._dialling if contact.dialled_at is not None]
        hopeful = [it for it in self._dialling if it.dialled_at is not None and now < it.dialled_at + _HOPEFUL_SECONDS]
        if lacks_route and len(state.neighbours) < int(_SURPLUS * USUAL_NEIGHBOURS):
            wanted = max(wanted, 1)
        wanted = min(wanted - len(hopeful), _MAX_DIALS - len(self._dialling))
        taken = {self._own_id, *state.neighbours, *(contact.peer for contact in hopeful if contact.peer)}

        def is_ready(contact: Contact) -> bool:
            is_free = contact.dialled_at is None and contact.retry_at <= now and contact.peer not in taken
            is_welcome = contact.unwelcome_until <= now or not state.neighbours or (lacks_route and contact.given)
            return is_free and is_welcome and not self._bans.is_banned(contact.peer or "", now)

        given = list(filter(is_ready, self.contacts.given))
        others = []
        if wanted > len(given):
            others = list(filter(is_ready, self.contacts.by_address.values()))
        state.random.shuffle(others)
        others.sort(key=lambda contact: (contact.dial_backoff.failures, -contact.uplink if fastest_first else 0))
        for number, contact in enumerate([*given, *others]):
            if number >= len(given) and wanted <= 0:
                return
            # It is checked again because an earlier dial in this loop may be to the same peer.
            if is_ready(contact) and (contact.given or self._dial_limit.take(now)):
                contact.dialled_at = now
                wanted -= 1
                self._dialling.append(contact)
                taken.add(contact.peer or self._own_id)
                state.actions.append(Dial(contact.address))
