"""Peer exchange: telling neighbours of other nodes, and making sense of what they tell."""

import math
from collections.abc import Sequence
from functools import lru_cache

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address, address_at, is_loopback, parse_address
from p2psync.protocol.messages import MAX_ADDRESSES, PeerRecord, Peers
from p2psync.swarm.peers.address_book import AddressBook
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_LEADS = 16
_MAX_AGE_SECONDS = 60.0


class PeerExchange:
    def __init__(
        self, context: SwarmState, contacts: AddressBook, own: Sequence[Address], local: Sequence[Address]
    ) -> None:
        self._context = context
        self._contacts = contacts
        self._own = list(map(str, own[:MAX_ADDRESSES]))
        self._local = list(map(str, local[:MAX_ADDRESSES]))
        self.is_reachable = False

    def send(self, receiver: Neighbour, is_parting: bool = False) -> None:
        """Neighbours, and nodes further off. With neighbours alone the mesh would close into cliques."""
        context = self._context
        random = self._context.random
        others = [it for it in context.neighbours.values() if it is not receiver and it.addresses and not it.is_silent]
        random.shuffle(others)
        untried = [it for it in others if not it.is_reachable]
        tried = [it for it in others if it.is_reachable]
        contacts = list(self._contacts.by_address.values())
        far = [
            PeerRecord(it.peer, [str(it.address.without_peer())], int(context.now - it.reachable_at) + 1, it.uplink)
            for it in random.sample(contacts, min(len(contacts), _LEADS))
            if it.peer and it.peer != receiver.peer and it.peer not in context.neighbours and it.failure is None
            if context.now - it.reachable_at < _MAX_AGE_SECONDS
        ][: _LEADS // 2]
        room = _LEADS - len(far)
        near = untried[: max(room // 2, room - len(tried))]
        near += tried[: room - len(near)]
        leads = [_lead_to(neighbour, receiver) for neighbour in near]
        context.send(receiver.peer, Peers(self._own, leads + far, self.is_reachable, is_parting, self._local))

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        now = self._context.now
        is_local = is_loopback(neighbour.host)
        if not neighbour.budget.peer_lists.take(now):
            return
        own = _usable(message.own, is_local, wildcard_host=neighbour.host)
        dialled = [] if neighbour.dialled is None else [neighbour.dialled.without_peer()]
        neighbour.addresses = list(dict.fromkeys([*dialled, *own]))[:MAX_ADDRESSES]
        neighbour.local_addresses = _usable(message.local, is_local)
        neighbour.is_reachable = neighbour.dialled is not None or message.is_reachable
        for address in own:
            self._contacts.learn(neighbour, neighbour.peer, address, now if neighbour.is_reachable else -math.inf, 0)
        for lead in message.others[:_LEADS]:
            if lead.peer != self._contacts.own_id:
                reachable_at = -math.inf if lead.age is None else now - lead.age
                for address in _usable(lead.addresses, is_local):
                    self._contacts.learn(neighbour, lead.peer, address, reachable_at, lead.uplink)


def _lead_to(neighbour: Neighbour, receiver: Neighbour) -> PeerRecord:
    """Two nodes that connect from one address are behind one NAT, and can reach each other inside it."""
    is_same_site = neighbour.host == receiver.host and not is_loopback(neighbour.host)
    addresses = dict.fromkeys([*(neighbour.local_addresses if is_same_site else []), *neighbour.addresses])
    return PeerRecord(
        neighbour.peer,
        list(map(str, addresses))[:MAX_ADDRESSES],
        0 if neighbour.is_reachable else None,
        neighbour.status.uplink,
    )


def _usable(texts: list[str], is_local: bool, wildcard_host: str | None = None) -> list[Address]:
    """A loopback address means something only between nodes on one host."""
    usable = []
    for text in texts:
        address = _parse(text)
        if address is not None and address.is_wildcard and wildcard_host is not None:
            seen = address_at(wildcard_host, address.port)
            address = seen if seen.kind == address.kind else None
        if address is not None and address.port and not address.is_wildcard and (is_local or not address.is_loopback):
            usable.append(address)
    return usable


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    try:
        return parse_address(text).without_peer()
    except NetworkError:
        return None  # perhaps a transport from a later release
