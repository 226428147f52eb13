"""Peer exchange: telling neighbours of other nodes, and making sense of what they tell."""

import math
from collections.abc import Sequence

from p2psync.protocol.addresses import Address, address_at, are_close, is_loopback, is_private, parse_if_valid
from p2psync.protocol.messages import MAX_ADDRESSES, PeerRecord, Peers
from p2psync.protocol.reach import Reach
from p2psync.swarm.peers.address_book import AddressBook
from p2psync.swarm.peers.hole_punching import HolePuncher
from p2psync.swarm.peers.introductions import can_introduce
from p2psync.swarm.peers.reachability import Reachability
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_LEADS = 16  # nodes named in one message
_MAX_AGE_SECONDS = 60.0


class PeerExchange:
    """Writes and reads `Peers` messages for `Mesh`. What it learns goes to the address book and the hole puncher."""

    def __init__(
        self,
        state: SwarmState,
        contacts: AddressBook,
        puncher: HolePuncher,
        reachability: Reachability,
        own: Sequence[Address],
        local: Sequence[Address],
    ) -> None:
        self._state = state
        self._contacts = contacts
        self._puncher = puncher
        self._reachability = reachability
        self._own = list(map(str, own[:MAX_ADDRESSES]))
        self._local = list(map(str, local[:MAX_ADDRESSES]))

    def send(self, receiver: Neighbour, is_parting: bool = False) -> None:
        """Tell a neighbour this node's own addresses, and those of some neighbours and of some nodes further off.

        With neighbours alone the mesh would close into cliques. The receiver's likely mates come first.
        """
        state = self._state
        others = [it for it in state.neighbours.values() if it is not receiver and it.addresses and not it.is_silent]
        others = [it for it in others if it.profile.holds_weights]
        state.random.shuffle(others)
        near = [it for it in others if self._may_be_mates(it, receiver)][: _LEADS // 2]
        chosen = {it.peer for it in near}
        untried = [it for it in others if not it.is_reachable and it.peer not in chosen]
        tried = [it for it in others if it.is_reachable and it.peer not in chosen]
        far = self._far_leads(receiver)[: (_LEADS - len(near)) // 2]
        places = _LEADS - len(far) - len(near)
        near += untried[: max(places // 2, places - len(tried))]
        near += tried[: _LEADS - len(far) - len(near)]
        leads = [_lead_to(neighbour, receiver) for neighbour in near]
        is_reachable = self._reachability.reach is Reach.REACHABLE
        state.send(receiver.peer, Peers(self._own, leads + far, is_reachable, is_parting, self._local))

    def handle_peers(self, neighbour: Neighbour, message: Peers) -> None:
        now = self._state.now
        is_local = is_loopback(neighbour.host)
        if not neighbour.limits.peer_lists.take(now):
            return
        neighbour.local_addresses = _usable(message.local, is_local)
        own = _usable(message.own, is_local, wildcard_hosts=_hosts_of(neighbour))
        dialled = [] if neighbour.dialled is None else [neighbour.dialled.without_peer()]
        neighbour.addresses = list(dict.fromkeys([*dialled, *own]))[:MAX_ADDRESSES]
        neighbour.is_reachable = neighbour.dialled is not None or message.is_reachable
        reachable_at = now if neighbour.is_reachable else -math.inf
        for address in own if neighbour.profile.holds_weights else []:
            if contact := self._contacts.learn(neighbour, neighbour.peer, address, reachable_at):
                contact.share_name = neighbour.profile.share_name
        for lead in message.others[:_LEADS]:
            if lead.peer != self._state.own_id:
                self._learn(neighbour, lead, _usable(lead.addresses, is_local))

    def _learn(self, source: Neighbour, lead: PeerRecord, addresses: list[Address]) -> None:
        reachable_at = -math.inf if lead.age is None else self._state.now - lead.age
        inner = {it.local.host for it in source.endpoints}
        outer = {it.observed.host for it in source.endpoints if it.observed is not None} - inner
        is_close = any(are_close(it.host, host) for it in addresses for host in inner | outer)
        shares_nat = any(it.host in outer for it in addresses)
        for address in addresses:
            if contact := self._contacts.learn(source, lead.peer, address, reachable_at):
                contact.describe(lead, is_close)
                contact.is_behind_same_nat |= shares_nat and address.host not in outer
        if lead.can_introduce:
            self._puncher.learn(source, lead, is_close)

    def _may_be_mates(self, one: Neighbour, other: Neighbour) -> bool:
        site = self._state.site
        if one.peer in site.mates and other.peer in site.mates:
            return site.has_border
        is_same_name = bool(one.profile.site) and one.profile.site == other.profile.site
        return is_same_name or are_close(one.host, other.host)

    def _far_leads(self, receiver: Neighbour) -> list[PeerRecord]:
        """A random few of the nodes that are not neighbours, and have lately accepted connections."""
        state = self._state
        contacts = list(self._contacts.by_address.values())
        leads = []
        for contact in state.random.sample(contacts, min(len(contacts), _LEADS)):
            if not contact.peer or contact.peer == receiver.peer or contact.peer in state.neighbours:
                continue
            age = state.now - contact.reachable_at
            if contact.failure is None and age < _MAX_AGE_SECONDS and not contact.is_behind_same_nat:
                address = str(contact.address.without_peer())
                lead = PeerRecord(
                    contact.peer,
                    [address],
                    int(age) + 1,
                    contact.uplink,
                    int(contact.reach),
                    contact.site,
                    False,
                    contact.share_name,
                )
                leads.append(lead)
        return leads


def _lead_to(neighbour: Neighbour, receiver: Neighbour) -> PeerRecord:
    """Describe a neighbour to the receiver."""
    # Two nodes that connect from one address are behind one NAT, and can reach each other inside it.
    is_behind_same_nat = neighbour.host == receiver.host and not is_loopback(neighbour.host)
    local = neighbour.local_addresses if is_behind_same_nat else []
    addresses = dict.fromkeys([*local[: MAX_ADDRESSES - 1], *neighbour.addresses])
    return PeerRecord(
        neighbour.peer,
        list(map(str, addresses))[:MAX_ADDRESSES],
        0 if neighbour.is_reachable else None,
        neighbour.status.uplink,
        neighbour.profile.reach,
        neighbour.profile.site,
        can_introduce(neighbour, to=receiver),
        neighbour.profile.share_name,
    )


def _hosts_of(neighbour: Neighbour) -> list[str]:
    """Where its connections come from, and its public interfaces of an IP version that none of those uses."""
    seen = list(dict.fromkeys([neighbour.host, *(it.remote.host for it in neighbour.endpoints)]))
    kinds = {address_at(host, 0).kind for host in seen}
    if is_loopback(neighbour.host):
        return seen
    return seen + [it.host for it in neighbour.local_addresses if it.kind not in kinds and not is_private(it.host)]


def _usable(texts: list[str], is_local: bool, wildcard_hosts: Sequence[str] = ()) -> list[Address]:
    """Parse a peer's addresses, and keep those that this node could dial.

    A loopback address means something only if the peer `is_local`. A wildcard stands for those of `wildcard_hosts` that
    have its IP version.
    """
    addresses = []
    for address in filter(None, map(parse_if_valid, texts)):
        if address.is_wildcard:
            seen = (address_at(host, address.port) for host in wildcard_hosts)
            addresses += [it for it in seen if it.kind == address.kind]
        else:
            addresses.append(address)
    usable = [it for it in addresses if it.port and not it.is_wildcard and (is_local or not it.is_loopback)]
    return usable[:MAX_ADDRESSES]
