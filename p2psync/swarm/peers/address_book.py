"""The addresses that this node knows of, and when each is worth dialling."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import PeerRecord
from p2psync.protocol.reach import Reach
from p2psync.swarm.events import DialFailed, DialFault
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import Backoff

MAX_CONTACTS = 1024
MAX_LEADS = 128  # addresses for which there is only one neighbour's word

_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 10.0
_FAILURES_TO_SUSPEND = 4
_SUSPENDED_SECONDS = 300.0  # not forgotten, or each exchange would bring back the addresses of nodes behind NAT
_FIRST_PARTING_SECONDS = 20.0
_MAX_PARTING_SECONDS = 600.0


@dataclass(slots=True, kw_only=True, eq=False)
class Prospect:
    """One way to connect to a node, with what is known of that node and of the earlier tries."""

    peer: str | None = None
    given: bool = False  # by the user or the invite, so never given up
    dialled_at: float | None = None  # while a try is under way
    dial_backoff: Backoff = field(default_factory=lambda: Backoff(_FIRST_BACKOFF, _MAX_BACKOFF))
    retry_at: float = 0.0
    uplink: int = 0  # bytes a second; 0 if it is not known
    reach: Reach = Reach.UNKNOWN
    site: str = ""
    share_name: str = ""
    is_close: bool = False  # it has an address that begins like one of this node's
    is_behind_same_nat: bool = False  # and this is the way to it on the inside
    parting_backoff: Backoff = field(default_factory=lambda: Backoff(_FIRST_PARTING_SECONDS, _MAX_PARTING_SECONDS))
    unwelcome_until: float = 0.0  # after one of the two nodes sent the other away for having too many neighbours

    @property
    def rank(self) -> int:
        """Prospects with a lower rank are tried first."""
        return self.dial_backoff.failures

    def describe(self, lead: PeerRecord, is_close: bool) -> None:
        """Take over what a neighbour says of the node."""
        self.uplink = lead.uplink or self.uplink
        self.reach = Reach.of(lead.reach) or self.reach
        self.site = lead.site or self.site
        self.share_name = lead.share_name or self.share_name
        self.is_close |= is_close


@dataclass(slots=True, kw_only=True, eq=False)
class Contact(Prospect):
    """An address to dial."""

    address: Address
    failure: DialFailed | None = None  # of the last dial
    learnt_at: float = 0.0  # when a neighbour last named it
    reachable_at: float = -math.inf  # when it was last known to accept connections
    only_from: str | None = None  # the one neighbour that has named it, until a dial succeeds

    @property
    def rank(self) -> int:
        """A node that says it is behind NAT is still dialled in the end, or it could never learn that it is not."""
        is_hidden = self.reach in (Reach.PUNCHED, Reach.STRICT) and not self.is_behind_same_nat
        return self.dial_backoff.failures + is_hidden


class AddressBook:
    """A bounded set of contacts: the given addresses, those from the last run, and those that neighbours have named.

    `PeerExchange` adds to it, `Dialler` chooses from it, and the outcome of each dial sets when the next may be made.
    """

    def __init__(self, state: SwarmState, given: Iterable[Address], known: Iterable[Address]) -> None:
        self._state = state
        self.by_address = {address: Contact(address=address) for address in known}
        self.by_address |= {address: Contact(address=address, given=True, peer=address.peer) for address in given}
        self.given = [contact for contact in self.by_address.values() if contact.given]

    def learn(self, source: Neighbour, peer: str, address: Address, reachable_at: float) -> Contact | None:
        """Add or update an address that the neighbour `source` has named. Returns None if the book has no room."""
        state = self._state
        contact = self.by_address.get(address)
        if contact is None:
            if len(self.by_address) >= MAX_CONTACTS and not self._evict_stalest():
                return None
            # Two nodes that hear of each other at once would both dial; a random wait lets one of them win.
            retry_at = state.now + state.random.uniform(0.0, _FIRST_BACKOFF)
            contact = Contact(address=address, peer=peer, retry_at=retry_at)
            self.by_address[address] = contact
            self._note_lead(source, contact)
        elif not contact.given and (contact.peer != peer or reachable_at > contact.reachable_at + _MAX_BACKOFF):
            # Another node has the address now, or this one is back.
            contact.peer = peer
            contact.retry_at = min(contact.retry_at, state.now + _MAX_BACKOFF)
        if contact.only_from != source.peer:
            contact.only_from = None
        contact.learnt_at = state.now
        contact.reachable_at = max(contact.reachable_at, reachable_at)
        return contact

    def handle_connected(self, address: Address, peer: str) -> None:
        if contact := self.by_address.get(address):
            contact.peer = peer
            contact.dialled_at = None
            contact.failure = None
            contact.reachable_at = self._state.now
            contact.only_from = None
            self._back_off(contact)  # in case the peer hangs up at once; it is cleared when the peer stays

    def handle_dial_failed(self, event: DialFailed) -> None:
        if contact := self.by_address.get(event.address):
            contact.dialled_at = None
            contact.failure = event
            self._back_off(contact)
            if event.fault is DialFault.OWN_ADDRESS:
                contact.peer = self._state.own_id
                contact.failure = None
            elif not contact.given and contact.dial_backoff.failures >= _FAILURES_TO_SUSPEND:
                contact.retry_at = self._state.now + _SUSPENDED_SECONDS

    def handle_parting(self, peer: str) -> None:
        """Leave a peer alone for a while, after one side has sent the other away for having too many neighbours."""
        for contact in self.by_address.values():
            if contact.peer == peer:
                rest = contact.parting_backoff.fail()
                if contact.given:  # every node has the invite's addresses, so those rest longest
                    rest = _MAX_PARTING_SECONDS * self._state.random.uniform(0.5, 1)
                contact.unwelcome_until = self._state.now + rest

    def forgive(self, peers: Iterable[str]) -> None:
        """Reset the dial backoff of these peers, which have stayed connected."""
        connected = set(peers)
        for contact in self.by_address.values():
            if contact.peer in connected and contact.failure is None:
                contact.dial_backoff.reset()

    def _note_lead(self, source: Neighbour, contact: Contact) -> None:
        """Charge a new address to the neighbour that named it, so that a flood pushes out only its own addresses."""
        contact.only_from = source.peer
        source.leads.append(contact.address)
        if len(source.leads) > MAX_LEADS:
            oldest = self.by_address.get(source.leads.popleft())
            if oldest is not None and oldest.only_from == source.peer and oldest.dialled_at is None:
                del self.by_address[oldest.address]

    def _back_off(self, contact: Contact) -> None:
        delay = contact.dial_backoff.fail()
        contact.retry_at = self._state.now + delay * self._state.random.uniform(0.7, 1.0)

    def _evict_stalest(self) -> bool:
        """Drop the addresses that nobody has named for longest, and return whether any could go.

        Workers come and go at ever new addresses, so a full book must not stay as it is.
        """
        spare = [contact for contact in self.by_address.values() if not contact.given and contact.dialled_at is None]
        for contact in sorted(spare, key=lambda contact: contact.learnt_at)[: MAX_CONTACTS // 8]:
            del self.by_address[contact.address]
        return bool(spare)
