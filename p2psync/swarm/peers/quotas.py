"""How many neighbours of each kind a node seeks, and which to send away when it has far more.

Every node must upload about as much as its uplink can, so its share of the links must match its share of the
bandwidth. Left alone, the nodes that came first would collect most of the links.
"""

from dataclasses import dataclass

from p2psync.protocol.limits import USUAL_NEIGHBOURS
from p2psync.protocol.messages import NO_WEIGHTS_HOPS
from p2psync.protocol.reach import Reach
from p2psync.swarm.peers.kin import Kin
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

SURPLUS = 1.34  # times a target; above this, neighbours are sent away
MOST_MATES = 23  # up to this size, all members of a site are each other's neighbours

_MOST_SOUGHT = 64  # by a node with a very fast uplink
_FEWEST_OUTSIDE = 6  # so that losing some never cuts a site off
_KEPT_WITHOUT_WEIGHTS = 48  # as a fair sample of the swarm, to introduce newcomers to
_ROUTES_KEPT = 3


@dataclass
class NeighbourQuota:
    """The neighbours of one kind, and how many of them this node should have."""

    members: list[Neighbour]
    target: int

    @property
    def lacking(self) -> int:
        return self.target - len(self.members)


class Quotas:
    """The awake neighbours at one tick, by kind. `Mesh` makes it, to decide whom to seek and whom to send away.

    A strict node has few others to ask, so it mostly takes, and never stands in for a neighbour that gives.
    A relay without weights counts as none of the kinds.
    """

    def __init__(self, state: SwarmState, awake: list[Neighbour]) -> None:
        self._state = state
        site = state.site
        self.kin = Kin(state, awake)
        holders = [it for it in awake if it.profile.holds_weights]
        mates = [it for it in holders if it.peer in site.within_border]
        outside = [it for it in holders if it.peer not in site.within_border and it.peer not in self.kin.members]
        target = self._target(holders) if state.holds_weights else _KEPT_WITHOUT_WEIGHTS
        self.mates = NeighbourQuota(mates, MOST_MATES if site.has_border else 0)
        self.strict = NeighbourQuota([it for it in outside if it.profile.reach == Reach.STRICT], target)
        self.others = NeighbourQuota(
            [it for it in outside if it.profile.reach != Reach.STRICT], max(target - len(mates), _FEWEST_OUTSIDE)
        )

    def surplus(self, hops: int) -> list[Neighbour]:
        """Half of the neighbours beyond each quota's limit.

        They are those with the most other neighbours and nothing under way, but never the last routes to the trainer.
        """
        own_rate = self._state.uplink.bytes_per_second or 1
        parting = []
        for quota in (self.mates, self.others, self.strict):
            excess = len(quota.members) - int(SURPLUS * quota.target)
            if excess <= 0:
                continue
            routes = [it.peer for it in quota.members if it.status.hops < min(hops, NO_WEIGHTS_HOPS)][:_ROUTES_KEPT]
            spare = [it for it in quota.members if it.peer not in routes and self._can_do_without(it)]
            spare.sort(key=lambda it: it.status.neighbours / max(it.status.uplink / own_rate, 1), reverse=True)
            parting += spare[: (excess + 1) // 2]
        return parting

    def _can_do_without(self, neighbour: Neighbour) -> bool:
        is_busy = neighbour.chunks.pending or neighbour.segments.pending or neighbour.outbox.flights
        return not (neighbour.has_few_sources or is_busy or neighbour.peer in self.kin.members)

    def _target(self, holders: list[Neighbour]) -> int:
        """More than usual if this node's uplink is over twice its neighbours' median."""
        rates = sorted(neighbour.status.uplink for neighbour in holders if neighbour.status.uplink)
        if 2 * len(rates) <= len(holders):
            return USUAL_NEIGHBOURS
        advantage = self._state.uplink.bytes_per_second / rates[len(rates) // 2]
        return min(int(USUAL_NEIGHBOURS * max(advantage / 2, 1)), _MOST_SOUGHT)  # estimates differ by chance too
