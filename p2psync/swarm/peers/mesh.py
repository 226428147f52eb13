"""Who to be connected to.

Every node must upload about as much as its uplink can, so its share of the links must match its share of the
bandwidth. Left alone, the nodes that came first would collect most of the links. So a node dials while it has too few
neighbours, and sends some away while it has far too many.
"""

from collections import Counter

from p2psync.bounded import BoundedDict
from p2psync.protocol.addresses import Address, is_loopback
from p2psync.protocol.limits import USUAL_NEIGHBOURS
from p2psync.protocol.messages import NO_ROUTE, Peers
from p2psync.protocol.records import NOTHING
from p2psync.swarm.actions import Dial
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.events import Connected, DialFault
from p2psync.swarm.peers.address_book import AddressBook, Contact
from p2psync.swarm.peers.peer_exchange import PeerExchange
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import TokenBucket

MOST_SOUGHT = 64
MAX_NEIGHBOURS = 256  # for a relay whose workers can reach nobody else
BAN_SECONDS = 60.0

_SURPLUS = 1.34
_FEWEST_TO_BE_SENT_AWAY = 5
_ROUTES_KEPT = 3
_HOPEFUL_SECONDS = 1.5  # a dial that takes longer no longer stands in for a neighbour
_BUSY_TRIM_SECONDS = 60.0
_ROOM_FOR_A_ROUTE = 32  # beyond the limit, or waiting workers could keep a restarted trainer out
_MAX_DIALS = 64
_DIALS_WHILE_LAGGING = 3
_EXCHANGE_SECONDS = 1.0  # with one neighbour at a time
_FORGIVE_SECONDS = 5.0
_CUT_OFF_SECONDS = 10.0  # longer than a trainer's restart, or the search for a new route
_MAX_BANS = 4096
_BANS_TO_BAR_A_HOST = 8  # more than one, because honest nodes may share its address
_DIALS_PER_SECOND, _DIALS_AT_ONCE = 8, 128  # to addresses that peers have named


class Mesh:
    def __init__(self, context: SwarmState, own_id: str, member: SwarmConfig) -> None:
        self._context = context
        self._own_id = own_id
        self.contacts = AddressBook(context, own_id, member.given_peers, member.known_peers)
        for contact in self.contacts.given:
            if member.role == "follower" and contact.peer == own_id:
                contact.peer = None  # it may be the node whose home this one is a copy of, which only a dial can show
        self._exchange = PeerExchange(context, self.contacts, member.listening, member.local)
        self._dialling: list[Contact] = []
        self._banned_until = BoundedDict[str, float](_MAX_BANS)
        self._bans_by_host = BoundedDict[str, TokenBucket](_MAX_BANS)
        self._dials = TokenBucket(_DIALS_PER_SECOND, _DIALS_AT_ONCE)
        self._exchange_at = 0.0
        self._trimmed_at = 0.0
        self._forgive_at = context.now + _FORGIVE_SECONDS
        self._routed_at = context.now  # or was alone, which is another problem
        self._head, self._is_fed = NOTHING, False  # versions come though there is no route, as from a peer's mirror
        self._turn = 0
        self._ever_admitted = False
        self._has_route = False

    def take_id(self, own_id: str) -> None:
        self._own_id = own_id
        self.contacts.own_id = own_id

    def admit(self, event: Connected) -> str | None:
        """Make the peer a neighbour, or count another connection to one, or say why not."""
        context = self._context
        if event.dialled is None:
            self._exchange.is_reachable = True
        else:
            self.contacts.handle_connected(event.dialled, event.peer)
        if refusal := self._refusal_of(event):
            return refusal
        if neighbour := context.neighbours.get(event.peer):
            neighbour.connections += 1
            neighbour.dialled = neighbour.dialled or event.dialled
            return None
        neighbour = Neighbour(event.peer, event.host, context.now, event.dialled, event.dialled is not None)
        if event.dialled is not None:
            neighbour.addresses.append(event.dialled.without_peer())
        is_full = self._is_full
        self._exchange.send(neighbour, is_parting=is_full)
        if is_full:
            return "this node has all the neighbours that it can serve"
        context.neighbours[event.peer] = neighbour
        self._ever_admitted = True
        return None

    def crowding_out(self, event: Connected) -> Neighbour | None:
        """Who must make room for this peer. Identities cost nothing, so one host could otherwise take every place."""
        neighbours = self._context.neighbours
        if not self._is_full or event.peer in neighbours or self._refusal_of(event):
            return None
        counts = Counter(neighbour.host for neighbour in neighbours.values())
        host, most = counts.most_common(1)[0]
        if most <= max(MAX_NEIGHBOURS // 2, counts[event.host] + 1):
            return None
        return next(neighbour for neighbour in reversed(neighbours.values()) if neighbour.host == host)

    def ban(self, peer: str) -> None:
        context = self._context
        context.counters.bans += 1
        self._banned_until[peer] = context.now + BAN_SECONDS
        if (neighbour := context.neighbours.get(peer)) and not is_loopback(neighbour.host):
            fresh = TokenBucket(1 / BAN_SECONDS, _BANS_TO_BAR_A_HOST)
            self._bans_by_host.setdefault(neighbour.host, fresh).charge(context.now)

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        self._exchange.handle_peers(neighbour, message)
        if message.is_parting:
            self.contacts.handle_parting(neighbour.peer)

    def tick(self, hops: int, is_lagging: bool) -> list[Neighbour]:
        """Returns the neighbours to part from. `hops` is this node's distance from the trainer."""
        context = self._context
        cut_off = hops == NO_ROUTE
        self._has_route = not cut_off
        self._review_route()
        awake = [neighbour for neighbour in context.neighbours.values() if not neighbour.is_silent]
        target = self._target(awake)
        wanted = target - len(awake)
        if is_lagging and len(awake) < 2 * USUAL_NEIGHBOURS:
            wanted = max(wanted, _DIALS_WHILE_LAGGING)
        self._dial(wanted, cut_off, fastest_first=is_lagging)
        if context.now >= self._forgive_at:
            self._forgive_at = context.now + _FORGIVE_SECONDS
            self.contacts.forgive(context.neighbours)
        if context.now < self._exchange_at or not awake:
            return []
        self._exchange_at, self._turn = context.now + _EXCHANGE_SECONDS, self._turn + 1
        self._exchange.send(awake[self._turn % len(awake)])
        if context.uplink.pieces_in_flight and context.now < self._trimmed_at + _BUSY_TRIM_SECONDS:
            return []  # a change in the middle of a patch trades a warm connection for a cold one
        self._trimmed_at = context.now
        return [] if is_lagging else self._surplus(awake, int(_SURPLUS * target), hops)

    def problem(self) -> tuple[str, bool] | None:
        """Why there is no neighbour, and whether waiting is pointless."""
        if self._context.neighbours or not (causes := self._causes()):
            return None
        refused = all(contact.failure and contact.failure.fault is DialFault.REFUSED for contact in self._given())
        if refused and not self._ever_admitted:
            return f"the invite was refused ({causes})", True
        return f"no peer can be reached ({causes})", False

    @property
    def is_cut_off(self) -> bool:
        """It has neighbours, and for a while none has had a route to the trainer."""
        return bool(self._context.neighbours) and self._context.now >= self._routed_at + _CUT_OFF_SECONDS

    def why_cut_off(self) -> str | None:
        """Nodes that reach only each other would otherwise all pass for being at the head."""
        if self._is_fed or not self.is_cut_off:
            return None
        return "no peer has a route to the trainer" + (f" ({causes})" if (causes := self._causes()) else "")

    def untried(self) -> int:
        """Addresses that have neither answered nor failed yet."""
        contacts = self.contacts.by_address.values()
        neighbours = self._context.neighbours
        return sum(not contact.dial_backoff.failures and contact.peer not in neighbours for contact in contacts)

    def addresses_to_remember(self) -> list[Address]:
        return [address for neighbour in self._context.neighbours.values() for address in neighbour.addresses[:1]]

    def _review_route(self) -> None:
        context = self._context
        head = max((neighbour.status.head for neighbour in context.neighbours.values()), default=NOTHING)
        if self._has_route or not context.neighbours:
            self._routed_at = context.now
            self._is_fed = False
        elif head > self._head and self.is_cut_off:
            self._is_fed = True
        self._head = max(head, self._head)

    def _given(self) -> list[Contact]:
        return [contact for contact in self.contacts.given if contact.peer != self._own_id]

    def _causes(self) -> str:
        failures = [contact.failure for contact in self._given() if contact.failure is not None]
        return "; ".join(f"{failure.address.without_peer()}: {failure.reason}" for failure in failures[:3])

    @property
    def _is_full(self) -> bool:
        return len(self._context.neighbours) >= MAX_NEIGHBOURS + (0 if self._has_route else _ROOM_FOR_A_ROUTE)

    def _refusal_of(self, event: Connected) -> str | None:
        context = self._context
        bans = self._bans_by_host.get(event.host)
        if self._banned_until.get(event.peer, 0.0) > context.now:
            return "it is banned"
        is_unknown = event.dialled is None and event.peer not in context.neighbours
        if is_unknown and bans is not None and not bans.has_some(context.now):
            return "too many peers at its address have been banned"
        return None

    def _target(self, awake: list[Neighbour]) -> int:
        rates = sorted(neighbour.status.uplink for neighbour in awake if neighbour.status.uplink)
        if 2 * len(rates) <= len(awake):
            return USUAL_NEIGHBOURS
        advantage = self._context.uplink.bytes_per_second / rates[len(rates) // 2]
        return min(int(USUAL_NEIGHBOURS * max(advantage / 2, 1)), MOST_SOUGHT)  # estimates differ by chance too

    def _surplus(self, awake: list[Neighbour], most: int, hops: int) -> list[Neighbour]:
        """Those with the most other neighbours and nothing under way, but never the last few routes to the trainer."""
        if len(awake) <= most:
            return []
        routes = [it.peer for it in awake if it.status.hops < hops][:_ROUTES_KEPT]
        spare = [
            it
            for it in awake
            if it.status.neighbours >= _FEWEST_TO_BE_SENT_AWAY and it.peer not in routes
            if not (it.chunks.pending or it.segments.pending or it.outbox.flights)
        ]
        own_rate = self._context.uplink.bytes_per_second or 1
        spare.sort(key=lambda it: it.status.neighbours / max(it.status.uplink / own_rate, 1), reverse=True)
        parting = spare[: (len(awake) - most + 1) // 2]
        for neighbour in parting:
            self._exchange.send(neighbour, is_parting=True)
            self.contacts.handle_parting(neighbour.peer)
        return parting

    def _dial(self, wanted: int, cut_off: bool, fastest_first: bool) -> None:
        """A given address is always dialled again, however many neighbours there are. That is what heals a split."""
        context = self._context
        now = self._context.now
        self._dialling = [contact for contact in self._dialling if contact.dialled_at is not None]
        hopeful = [it for it in self._dialling if it.dialled_at is not None and now < it.dialled_at + _HOPEFUL_SECONDS]
        if cut_off and len(context.neighbours) < int(_SURPLUS * USUAL_NEIGHBOURS):
            wanted = max(wanted, 1)
        wanted = min(wanted - len(hopeful), _MAX_DIALS - len(self._dialling))
        taken = {self._own_id, *context.neighbours, *(contact.peer for contact in hopeful if contact.peer)}

        def is_ready(contact: Contact) -> bool:
            is_free = contact.dialled_at is None and contact.retry_at <= now and contact.peer not in taken
            is_welcome = contact.unwelcome_until <= now or not context.neighbours or (cut_off and contact.given)
            return is_free and is_welcome and self._banned_until.get(contact.peer or "", 0.0) <= now

        needed = list(filter(is_ready, self.contacts.given))
        others = list(filter(is_ready, self.contacts.by_address.values())) if wanted > len(needed) else []
        context.random.shuffle(others)
        others.sort(key=lambda contact: (contact.dial_backoff.failures, -contact.uplink * fastest_first))
        for number, contact in enumerate([*needed, *others]):
            if number >= len(needed) and wanted <= 0:
                return
            if is_ready(contact) and (contact.given or self._dials.take(now)):
                contact.dialled_at = now
                wanted = wanted - 1
                self._dialling.append(contact)
                taken.add(contact.peer or self._own_id)
                context.actions.append(Dial(contact.address))
