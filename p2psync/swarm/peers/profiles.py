"""The `Profile` message, which tells a neighbour how this node can be reached, and which site it is in."""

from p2psync.protocol.messages import Profile
from p2psync.swarm.peers.reachability import Reachability
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState


def share_profile(state: SwarmState, reachability: Reachability, neighbours: list[Neighbour]) -> None:
    """Send the profile to each of these neighbours that does not have it as it is now."""
    site = state.site
    far, near = (
        Profile(
            int(reachability.reach),
            reachability.punches,
            state.holds_weights,
            site.name,
            site.has_outside,
            is_near,
            state.share_name,
        )
        for is_near in (False, True)
    )
    for neighbour in neighbours:
        profile = near if neighbour.seems_near else far
        if neighbour.features and profile != neighbour.profile_sent:
            neighbour.profile_sent = profile
            state.send(neighbour.peer, profile)
