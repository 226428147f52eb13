"""Who to be connected to: known addresses, dialling and redialling, peer exchange and bans."""

from collections.abc import Iterable
from dataclasses import dataclass

from p2psync.errors import NetworkError
from p2psync.protocol.actions import Dial
from p2psync.protocol.addresses import Address, address_at, is_loopback, parse_address
from p2psync.protocol.context import Context, Neighbour
from p2psync.protocol.events import Connected, DialFailed, DialFault
from p2psync.protocol.messages import Peers

DIALLED_NEIGHBOURS = 8
MAX_NEIGHBOURS = 64
MAX_CONTACTS = 1024
BAN_SECONDS = 60.0

_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 10.0
_FAILURES_TO_FORGET = 6
_EXCHANGE_SECONDS = 5.0
_PEERS_PER_EXCHANGE = 16
_MAX_BANS = 4096


@dataclass
class Contact:
    address: Address
    given: bool  # by the user or the invite, so never forgotten
    peer: str | None = None
    dialling: bool = False
    failures: int = 0
    retry_at: float = 0.0
    failure: DialFailed | None = None


class Mesh:
    def __init__(
        self, context: Context, own_id: str, own: list[Address], given: Iterable[Address], known: Iterable[Address]
    ) -> None:
        self._context, self._own_id, self._own = context, own_id, own
        self._contacts = {address: Contact(address, given=False) for address in known}
        self._contacts |= {address: Contact(address, given=True, peer=address.peer) for address in given}
        self._banned_until: dict[str, float] = {}
        self._exchange_at = 0.0
        self._ever_admitted = False

    def admit(self, event: Connected) -> str | None:
        """Make the peer a neighbour, or say why not."""
        context, contact = self._context, None if event.dialled is None else self._contacts.get(event.dialled)
        if contact is not None:
            contact.peer, contact.dialling, contact.failure = event.peer, False, None
            self._back_off(contact)  # in case the peer hangs up at once; `tick` clears it when the peer stays
        if self._banned_until.get(event.peer, 0.0) > context.now:
            return "it is banned"
        if event.peer not in context.neighbours:
            neighbour = Neighbour(event.peer, event.host, event.dialled is not None, context.now)
            if event.dialled is not None:
                neighbour.addresses.append(event.dialled.without_peer())
            self._send_peers(neighbour)
            if len(context.neighbours) >= MAX_NEIGHBOURS:
                return "this node has all the neighbours that it can serve"
            context.neighbours[event.peer] = neighbour
        self._ever_admitted = True
        return None

    def ban(self, peer: str) -> None:
        self._context.counters.bans += 1
        self._banned_until[peer] = self._context.now + BAN_SECONDS
        if len(self._banned_until) > _MAX_BANS:
            del self._banned_until[next(iter(self._banned_until))]

    def handle_dial_failed(self, event: DialFailed) -> None:
        contact = self._contacts.get(event.address)
        if contact is None:
            return
        contact.dialling, contact.failure = False, event
        self._back_off(contact)
        if event.fault is DialFault.OWN_ADDRESS:
            contact.peer, contact.failure = self._own_id, None
        elif not contact.given and contact.failures >= _FAILURES_TO_FORGET:
            del self._contacts[event.address]

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        own = self._usable(message.own, neighbour, wildcard_host=neighbour.host)
        neighbour.addresses = list(dict.fromkeys([*neighbour.addresses[:1], *own]))[:8]
        self._learn(neighbour.peer, own)
        for peer, addresses in message.others[:_PEERS_PER_EXCHANGE]:
            if peer != self._own_id:
                self._learn(peer, self._usable(addresses, neighbour))

    def tick(self, cut_off: bool) -> None:
        """`cut_off`: no neighbour has a route to the trainer, so more of them are worth trying."""
        context = self._context
        self._dial(MAX_NEIGHBOURS // 4 if cut_off else DIALLED_NEIGHBOURS, given_regardless=cut_off)
        if context.now >= self._exchange_at:
            self._exchange_at = context.now + _EXCHANGE_SECONDS
            for neighbour in context.neighbours.values():
                self._send_peers(neighbour)
            for contact in self._contacts.values():
                if contact.peer in context.neighbours:
                    contact.failures = 0

    def problem(self) -> tuple[str, bool] | None:
        """Why there is no neighbour, and whether waiting is pointless."""
        given = [contact for contact in self._contacts.values() if contact.given and contact.peer != self._own_id]
        failures = [contact.failure for contact in given if contact.failure is not None]
        if self._context.neighbours or not failures:
            return None
        refused = all(contact.failure and contact.failure.fault is DialFault.REFUSED for contact in given)
        causes = "; ".join(f"{failure.address.without_peer()}: {failure.reason}" for failure in failures[:3])
        if refused and not self._ever_admitted:
            return f"the invite was refused ({causes})", True
        return f"no peer can be reached ({causes})", False

    def untried(self) -> int:
        """Addresses that have neither answered nor failed yet."""
        contacts, neighbours = self._contacts.values(), self._context.neighbours
        return sum(not contact.failures and contact.peer not in neighbours for contact in contacts)

    def addresses_to_remember(self) -> list[Address]:
        return [address for neighbour in self._context.neighbours.values() for address in neighbour.addresses[:1]]

    def _dial(self, target: int, given_regardless: bool) -> None:
        context, contacts = self._context, self._contacts.values()
        dialling = [contact for contact in contacts if contact.dialling]
        wanted = target - len(dialling) - sum(neighbour.outbound for neighbour in context.neighbours.values())
        if len(context.neighbours) >= MAX_NEIGHBOURS or (wanted <= 0 and not given_regardless):
            return
        taken = {self._own_id, *context.neighbours, *(contact.peer for contact in dialling)}
        taken |= {peer for peer, until in self._banned_until.items() if until > context.now}
        ready = [contact for contact in contacts if not contact.dialling and contact.retry_at <= context.now]
        context.random.shuffle(ready)
        for contact in sorted(ready, key=lambda contact: (contact.failures, not contact.given)):
            is_free = contact.peer is None or contact.peer not in taken
            if is_free and (wanted > 0 or (given_regardless and contact.given)):
                contact.dialling, wanted = True, wanted - 1
                taken.add(contact.peer)
                context.actions.append(Dial(contact.address))

    def _back_off(self, contact: Contact) -> None:
        delay = min(_FIRST_BACKOFF * 2 ** min(contact.failures, 8), _MAX_BACKOFF)
        contact.failures += 1
        contact.retry_at = self._context.now + delay * self._context.random.uniform(0.7, 1.0)

    def _learn(self, peer: str, addresses: list[Address]) -> None:
        for address in addresses:
            if address not in self._contacts and len(self._contacts) < MAX_CONTACTS:
                # Two nodes that hear of each other at once would both dial; a random wait lets one of them win.
                retry_at = self._context.now + self._context.random.uniform(0.0, _FIRST_BACKOFF)
                self._contacts[address] = Contact(address, given=False, peer=peer, retry_at=retry_at)

    def _usable(self, texts: list[str], teller: Neighbour, wildcard_host: str | None = None) -> list[Address]:
        """A loopback address means something only between nodes on one host."""
        usable = []
        for text in texts:
            try:
                address = parse_address(text).without_peer()
            except NetworkError:
                continue  # perhaps a transport from a later release
            if address.is_wildcard and wildcard_host is not None:
                address = address_at(wildcard_host, address.port)
            if address.port and not address.is_wildcard and (is_loopback(teller.host) or not address.is_loopback):
                usable.append(address)
        return usable

    def _send_peers(self, receiver: Neighbour) -> None:
        others = [other for other in self._context.neighbours.values() if other is not receiver and other.addresses]
        sample = self._context.random.sample(others, min(len(others), _PEERS_PER_EXCHANGE))
        entries = [(other.peer, list(map(str, other.addresses))) for other in sample]
        self._context.send(receiver.peer, Peers(list(map(str, self._own[:8])), entries))
