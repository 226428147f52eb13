"""Introducing two neighbours to each other, so that they can punch a hole."""

from p2psync.protocol.addresses import is_private
from p2psync.protocol.handshake import PUNCH
from p2psync.protocol.messages import Introduce, Introduction, NoIntroduction
from p2psync.swarm.events import Endpoints, Origin
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState


def introduce(state: SwarmState, asker: Neighbour, message: Introduce) -> None:
    """Tell each of the two where the other's connection to this node comes from.

    Neither names an address itself, so neither can aim the other at a third party.
    """
    if not asker.limits.introductions_asked.take(state.now):
        return
    other = state.neighbours.get(message.peer)
    if other is None or other is asker or not (can_introduce(other, to=asker) and can_introduce(asker, to=other)):
        state.send(asker.peer, NoIntroduction(message.peer))
        return
    of_asker = _by_ip_version(asker)
    of_other = _by_ip_version(other)
    shared = sorted(of_asker.keys() & of_other.keys())
    if not shared:
        state.send(asker.peer, NoIntroduction(other.peer, needs_other_ip_version=True))
        state.send(other.peer, NoIntroduction(asker.peer, needs_other_ip_version=True))
        return
    kind = state.random.choice(shared)  # so that a second try may take the other
    asker_address = str(of_asker[kind].remote)
    other_address = str(of_other[kind].remote)
    state.send(other.peer, Introduction(asker.peer, asker_address, other_address))
    state.send(asker.peer, Introduction(other.peer, other_address, asker_address))


def can_introduce(neighbour: Neighbour, to: Neighbour) -> bool:
    """A private address means nothing to a node that is not on that network."""
    if is_private(neighbour.host) != is_private(to.host):
        return False
    is_willing = PUNCH in neighbour.features and neighbour.profile.punches
    return is_willing and not neighbour.is_silent and bool(_by_ip_version(neighbour))


def _by_ip_version(neighbour: Neighbour) -> dict[str, Endpoints]:
    """The oldest connection of each IP version that the neighbour has made from a port which it can dial from again."""
    return {it.remote.kind: it for it in reversed(neighbour.endpoints) if it.origin is not Origin.DIALLED}
