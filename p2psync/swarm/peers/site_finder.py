"""Finding the neighbours that share this node's site, from round trips and addresses."""

from p2psync.protocol.addresses import is_private
from p2psync.protocol.handshake import SITES
from p2psync.protocol.messages import SITE_NAME_LENGTH
from p2psync.swarm.state.site import Site
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

# A neighbour is near if its round trip is within a few times the shortest. No fixed limit would both join the hosts of
# a loose region, 15 ms apart, and part two data centres with 12 ms between them.
_NEAR_FACTOR = 2.0
_NEAR_SLACK = 0.004  # for scheduling noise, and for the zones of one cloud region
_MOST_NEAR = 0.025


def find_site(state: SwarmState) -> None:
    """Judge each neighbour anew, and update `state.site`. Two nodes are mates if each finds the other near."""
    if not state.holds_weights:
        return
    holders = [it for it in state.neighbours.values() if it.profile.holds_weights and it.round_trip.is_measured]
    shortest = min((it.round_trip.least for it in holders), default=0.0)
    radius = min(_NEAR_FACTOR * shortest + _NEAR_SLACK, _MOST_NEAR)
    near = [it for it in holders if it.round_trip.least <= radius]
    # However short the way through a NAT is, it is the shared line, or the gateway that charges for each byte.
    near = [it for it in near if not _is_beyond_nat(it)] or near
    near_ids = {it.peer for it in near}
    for neighbour in state.neighbours.values():
        neighbour.seems_near = neighbour.peer in near_ids
    mates = [it for it in near if it.profile.is_near or SITES not in it.features]
    if not mates:
        state.site = Site(has_outside=bool(holders))
        return
    name = min(peer[-SITE_NAME_LENGTH:] for peer in (state.own_id, *(it.peer for it in mates)))
    state.site = Site(
        name=name,
        mates=frozenset(it.peer for it in mates),
        has_outside=len(mates) < len(holders),
        names=frozenset({name, *(it.profile.site for it in mates if it.profile.site)}),
    )


def _is_beyond_nat(neighbour: Neighbour) -> bool:
    """Whether the neighbour sees this node at a public address that is neither this node's nor its own."""
    return bool(neighbour.endpoints) and all(
        it.observed is not None
        and it.observed.host not in (it.local.host, it.remote.host)
        and not is_private(it.observed.host)
        for it in neighbour.endpoints
    )
