"""Choosing neighbours: whom to admit, how many more to seek, and when to send some away."""

from collections import Counter

from p2psync.protocol.limits import USUAL_NEIGHBOURS
from p2psync.protocol.messages import NO_WEIGHTS_HOPS, Peers
from p2psync.protocol.reach import Reach
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.events import Connected, DialFault
from p2psync.swarm.peers.address_book import AddressBook, Contact
from p2psync.swarm.peers.bans import Bans
from p2psync.swarm.peers.cut_off import CutOffDetector
from p2psync.swarm.peers.dialler import Dialler, Needs
from p2psync.swarm.peers.hole_punching import HolePuncher
from p2psync.swarm.peers.peer_exchange import PeerExchange
from p2psync.swarm.peers.profiles import share_profile
from p2psync.swarm.peers.quotas import MOST_MATES, SURPLUS, Quotas
from p2psync.swarm.peers.reachability import Reachability
from p2psync.swarm.peers.site_finder import find_site
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

MAX_NEIGHBOURS = 256  # for a relay whose workers can reach nobody else

_BUSY_TRIM_SECONDS = 60.0
_EXTRA_WITHOUT_A_ROUTE = 32  # neighbours beyond the limit, or waiting workers could keep a restarted trainer out
_DIALS_WHILE_LAGGING = 3
_MOST_WHILE_STARVED = 128  # neighbours of a node that looks for the holder of some part
_EXCHANGE_SECONDS = 1.0  # with one neighbour at a time
_WAITING_TOLD = 8  # and with this many more, at a relay without weights
_FORGIVE_SECONDS = 5.0
_VISIT_SECONDS = 10.0  # that a member has for its introductions, at a relay without weights that is full


class Mesh:
    """Keeps the neighbours near their quotas, and explains why there are none.

    It owns the address book, the bans, the peer exchange, the dialler and the hole puncher, and adds neighbours to
    `SwarmState`. `Swarm` calls it for each new connection and at each tick, and removes the neighbours that it names.
    """

    def __init__(self, state: SwarmState, config: SwarmConfig) -> None:
        self._state = state
        self.contacts = AddressBook(state, config.given_peers, config.known_peers)
        for contact in self.contacts.given:
            if config.role == "follower" and contact.peer == state.own_id:
                contact.peer = None  # it may be the node whose home this one is a copy of, which only a dial can show
        self.reachability = Reachability(config.listening)
        self.puncher = HolePuncher(state, self.reachability, [*config.local, *config.listening[:1]])
        self._exchange = PeerExchange(
            state, self.contacts, self.puncher, self.reachability, config.listening, config.local
        )
        self._bans = Bans()
        self._dialler = Dialler(state, self.contacts, self.puncher, self._bans)
        self._cut_off = CutOffDetector(state)
        self._exchange_at = 0.0
        self._exchange_turn = 0
        self._trimmed_at = 0.0
        self._forgive_at = state.now + _FORGIVE_SECONDS
        self._ever_admitted = False

    def admit(self, event: Connected, has_place: bool) -> str | None:
        """Make the peer a neighbour, or count another connection to one. If it is refused, return the reason.

        `has_place` says that another neighbour has just left for it.
        """
        state = self._state
        endpoints = [] if event.endpoints is None else [event.endpoints]
        if event.dialled is not None:
            self.contacts.handle_connected(event.dialled, event.peer)
        if event.endpoints is not None:
            self.reachability.note_connection(event.endpoints)
            self.puncher.handle_connected(event.peer, event.endpoints)
        if refusal := self._refusal_of(event):
            return refusal
        if neighbour := state.neighbours.get(event.peer):
            neighbour.connections += 1
            neighbour.endpoints += endpoints
            neighbour.dialled = neighbour.dialled or event.dialled
            return None
        neighbour = Neighbour(event.peer, event.host, state.now, event.dialled, is_reachable=event.dialled is not None)
        neighbour.connected_at = state.now
        neighbour.endpoints = endpoints
        neighbour.features = event.features
        neighbour.speaks_format_2 = event.format >= 2
        if event.dialled is not None:
            neighbour.addresses.append(event.dialled.without_peer())
        is_full = self._is_full and not has_place and event.peer not in state.colleagues
        share_profile(state, self.reachability, [neighbour])
        self._exchange.send(neighbour, is_parting=is_full)
        if is_full:
            return "this node has all the neighbours that it can serve"
        state.neighbours[event.peer] = neighbour
        self._ever_admitted = True
        return None

    def longest_visitor(self, event: Connected) -> Neighbour | None:
        """The neighbour that leaves a full relay without weights, so that this peer can be introduced in its turn."""
        state = self._state
        if state.holds_weights or not self._is_full or event.peer in state.neighbours or self._refusal_of(event):
            return None
        by_hops = sorted(state.neighbours.values(), key=lambda it: it.status.hops)
        visitors = [it for it in by_hops[1:] if state.now > it.connected_at + _VISIT_SECONDS]  # one is its own route
        leaving = max(visitors, key=lambda it: (it.status.hops < NO_WEIGHTS_HOPS, -it.connected_at), default=None)
        if leaving is not None:
            self._say_goodbye(leaving)
        return leaving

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
            self._note_parting(neighbour)

    def tick(self, hops: int, is_lagging: bool) -> list[Neighbour]:
        """Dial and exchange peers where that is due, and return the neighbours to part from.

        `hops` is this node's distance from the trainer. A node that lags seeks more neighbours, and parts from none.
        """
        state = self._state
        self._cut_off.update(hops)
        self.puncher.tick(self._cut_off.is_stranded)
        awake = [neighbour for neighbour in state.neighbours.values() if not neighbour.is_silent]
        self._review_site(awake)
        quotas = Quotas(state, awake)
        self._dialler.tick(self._needs(quotas, is_lagging))
        if state.now >= self._forgive_at:
            self._forgive_at = state.now + _FORGIVE_SECONDS
            self.contacts.forgive(state.neighbours)
        if state.now < self._exchange_at or not awake:
            return []
        self._exchange_at = state.now + _EXCHANGE_SECONDS
        self._exchange_with_next(awake)
        if state.uplink.pieces_in_flight and state.now < self._trimmed_at + _BUSY_TRIM_SECONDS:
            return []  # a change in the middle of a patch trades a warm connection for a cold one
        self._trimmed_at = state.now
        parting = [] if is_lagging or state.is_starved else quotas.surplus(hops)
        for neighbour in parting:
            self._say_goodbye(neighbour)
        return parting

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

    def why_stranded(self) -> str | None:
        """The problem to show for a node that hears from the trainer, but to which no peer can bring the weights."""
        if not self._cut_off.is_stranded:
            return None
        if self.reachability.reach is Reach.STRICT:
            cause = "this node can only dial out, and reaches no node that has them"
        else:
            cause = "no hole can be punched to a node that has them"
        cure = (
            "run a relay without --no-weights, forward a port to the trainer or to a worker and --announce it, "
            "or use a mirror. Nodes of release 0.1.0 do not punch"
        )
        return f"no peer can send this node the weights: {cause}. To cure that, {cure}"

    def untried(self) -> int:
        """How many addresses have neither answered nor failed yet."""
        contacts = self.contacts.by_address.values()
        neighbours = self._state.neighbours
        return sum(not contact.dial_backoff.failures and contact.peer not in neighbours for contact in contacts)

    def _given(self) -> list[Contact]:
        return [contact for contact in self.contacts.given if contact.peer != self._state.own_id]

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

    def _review_site(self, awake: list[Neighbour]) -> None:
        """Tell new mates of the others at once: until they all know each other, pieces enter the site twice."""
        state = self._state
        earlier = state.site
        find_site(state)
        share_profile(state, self.reachability, awake)
        for neighbour in awake:
            if neighbour.peer in state.site.within_border and neighbour.peer not in earlier.mates:
                self._exchange.send(neighbour)

    def _needs(self, quotas: Quotas, is_lagging: bool) -> Needs:
        state = self._state
        site = state.site
        if not state.holds_weights:  # members come to it, and it only needs a way to the trainer
            lacks_route = not self._cut_off.has_route
            return Needs(0, int(lacks_route), scouts=False, lacks_route=lacks_route, fastest_first=False)
        count = len(quotas.others.members)
        others = quotas.others.lacking
        lacks_route = not self._cut_off.has_route_for_weights
        if is_lagging and count + len(quotas.mates.members) < 2 * USUAL_NEIGHBOURS:
            others = max(others, _DIALS_WHILE_LAGGING)
        if state.is_starved and len(state.neighbours) < _MOST_WHILE_STARVED:
            others = max(others, _DIALS_WHILE_LAGGING)
        if lacks_route and count < int(SURPLUS * quotas.others.target):
            others = max(others, 1)
        # One member scouts for a whole site, and its mates hear of those that it finds.
        is_scout = not site.mates or (state.own_id.endswith(site.name) and len(site.mates) < MOST_MATES)
        return Needs(quotas.mates.lacking, others, is_scout and site.has_outside, lacks_route, is_lagging, quotas.kin)

    def _exchange_with_next(self, awake: list[Neighbour]) -> None:
        """A neighbour that has no way to the weights yet may be waiting for an introduction."""
        state = self._state
        self._exchange_turn += 1
        receivers = [awake[self._exchange_turn % len(awake)]]
        if not state.holds_weights:
            waiting = [it for it in awake if it.status.hops >= NO_WEIGHTS_HOPS and it.profile.holds_weights]
            receivers += state.random.sample(waiting, min(len(waiting), _WAITING_TOLD))
        for receiver in receivers:
            receiver.profile_sent = None  # in case it was lost
            self._exchange.send(receiver)

    def _say_goodbye(self, neighbour: Neighbour) -> None:
        self._exchange.send(neighbour, is_parting=True)
        self._note_parting(neighbour)

    def _note_parting(self, neighbour: Neighbour) -> None:
        self.contacts.handle_parting(neighbour.peer)
        self.puncher.handle_parting(neighbour.peer)
