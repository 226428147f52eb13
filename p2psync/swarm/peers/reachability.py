"""Finding out whether this node can be dialled, can be punched, or can only dial out."""

from collections.abc import Sequence

from p2psync.protocol.addresses import Address, are_close, is_loopback, is_private
from p2psync.protocol.reach import Reach
from p2psync.swarm.events import Endpoints, Origin

_FAILURES_TO_BE_STRICT = 3


class Reachability:
    """Sums up how this node's connections came about. `Mesh` tells it of each, and `HolePuncher` of each failure."""

    def __init__(self, listening: Sequence[Address]) -> None:
        self._listens = bool(listening)
        # A user who keeps a node off the network wants no other host to connect to it, by a punch either.
        self.punches = not all(address.is_loopback for address in listening)
        self._from_outside: set[Origin] = set()  # how connections have come about
        self._from_inside: set[Origin] = set()
        self._failures = 0

    @property
    def reach(self) -> Reach:
        """A connection within this node's own network only counts for as long as the swarm seems to lie within that."""
        origins = self._from_outside or self._from_inside
        if Origin.ACCEPTED in origins:
            return Reach.REACHABLE
        if Origin.PUNCHED in origins:
            return Reach.PUNCHED
        return Reach.STRICT if not self._listens or self._failures >= _FAILURES_TO_BE_STRICT else Reach.UNKNOWN

    def note_connection(self, endpoints: Endpoints) -> None:
        (self._from_inside if _is_inside(endpoints) else self._from_outside).add(endpoints.origin)

    def note_failed_punch(self, through: Endpoints, other: Reach) -> None:
        """Count a failure if it is likely this node's: its NAT changes ports, or the other node has been punched."""
        if other is Reach.PUNCHED or not through.keeps_port:
            self._failures += 1


def _is_inside(endpoints: Endpoints) -> bool:
    local = endpoints.local.host
    remote = endpoints.remote.host
    return is_loopback(remote) or are_close(local, remote) or (is_private(local) and is_private(remote))
