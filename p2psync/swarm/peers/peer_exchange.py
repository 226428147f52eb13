"""Peer exchange: telling neighbours of other nodes, and making sense of what they tell."""

import math
from collections.abc import Sequence
from functools import lru_cache

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address, address_at, is_loopback, parse_address
from p2psync.protocol.messages import MAX_ADDRESSES, PeerRecord, Peers
from p2psync.swarm.peers.address_book import AddressBook
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_LEADS = 16  # nodes named in one message
_MAX_AGE_SECONDS = 60.0


class PeerExchange:
    """Writes and reads `Peers` messages for `Mesh`, and puts the addresses that it learns in the address book."""

    def __init__(
        self, state: SwarmState, contacts: AddressBook, own: Sequence[Address], local: Sequence[Address]
    ) -> None:
        self._state = state
        self._contacts = contacts
        self._own = list(map(str, own[:MAX_ADDRESSES]))
        self._local = list(map(str, local[:MAX_ADDRESSES]))
        self.is_reachable = False  # some peer has dialled this node

    def send(self, receiver: Neighbour, is_parting: bool = False) -> None:
        """Tell a neighbour this node's own addresses, and those of some neighbours and of some nodes further off.

        With neighbours alone the mesh would close into cliques.
        """
        state = self._state
        others = [it for it in state.neighbours.values() if it is not receiver and it.addresses and not it.is_silent]
        state.random.shuffle(others)
        untried = [it for it in others if not it.is_reachable]
        tried = [it for it in others if it.is_reachable]
        far = self._far_leads(receiver)
        places = _LEADS - len(far)
        near = untried[: max(places // 2, places - len(tried))]
        near += tried[: places - len(near)]
        leads = [_lead_to(neighbour, receiver) for neighbour in near]
        state.send(receiver.peer, Peers(self._own, leads + far, self.is_reachable, is_parting, self._local))

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        now = self._state.now
        is_local = is_loopback(neighbour.host)
        if not neighbour.limits.peer_lists.take(now):
            return
        own = _usable(message.own, is_local, wildcard_host=neighbour.host)
        dialled = [] if neighbour.dialled is None else [neighbour.dialled.without_peer()]
        neighbour.addresses = list(dict.fromkeys([*dialled, *own]))[:MAX_ADDRESSES]
        neighbour.local_addresses = _usable(message.local, is_local)
        neighbour.is_reachable = neighbour.dialled is not None or message.is_reachable
        reachable_at = now if neighbour.is_reachable else -math.inf
        for address in own:
            self._contacts.learn(neighbour, neighbour.peer, address, reachable_at, uplink=0)
        for lead in message.others[:_LEADS]:
            if lead.peer != self._contacts.own_id:
                reachable_at = -math.inf if lead.age is None else now - lead.age
                for address in _usable(lead.addresses, is_local):
                    self._contacts.learn(neighbour, lead.peer, address, reachable_at, lead.uplink)

    def _far_leads(self, receiver: Neighbour) -> list[PeerRecord]:
        """A random few of the nodes that are not neighbours, and have lately accepted connections."""
        state = self._state
        contacts = list(self._contacts.by_address.values())
        leads = []
        for contact in state.random.sample(contacts, min(len(contacts), _LEADS)):
            if not contact.peer or contact.peer == receiver.peer or contact.peer in state.neighbours:
                continue
            age = state.now - contact.reachable_at
            if contact.failure is None and age < _MAX_AGE_SECONDS:
                address = str(contact.address.without_peer())
                leads.append(PeerRecord(contact.peer, [address], int(age) + 1, contact.uplink))
        return leads[: _LEADS // 2]


def _lead_to(neighbour: Neighbour, receiver: Neighbour) -> PeerRecord:
    """Describe a neighbour to the receiver."""
    # Two nodes that connect from one address are behind one NAT, and can reach each other inside it.
    is_same_site = neighbour.host == receiver.host and not is_loopback(neighbour.host)
    local = neighbour.local_addresses if is_same_site else []
    addresses = dict.fromkeys([*local, *neighbour.addresses])
    return PeerRecord(
        neighbour.peer,
        list(map(str, addresses))[:MAX_ADDRESSES],
        0 if neighbour.is_reachable else None,
        neighbour.status.uplink,
    )


def _usable(texts: list[str], is_local: bool, wildcard_host: str | None = None) -> list[Address]:
    """Parse a peer's addresses, and keep those that this node could dial.

    A loopback address means something only if the peer `is_local`. A wildcard stands for `wildcard_host`.
    """
    usable = []
    for text in texts:
        address = _parse(text)
        if address is None:
            continue
        if address.is_wildcard and wildcard_host is not None:
            seen = address_at(wildcard_host, address.port)
            if seen.kind != address.kind:
                continue
            address = seen
        if address.port and not address.is_wildcard and (is_local or not address.is_loopback):
            usable.append(address)
    return usable


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    try:
        return parse_address(text).without_peer()
    except NetworkError:
        return None  # perhaps a transport from a later release
