"""Finding out whether this node can be dialled, can be punched, or can only dial out."""

from p2psync.protocol.addresses import are_close, is_loopback, is_private
from p2psync.protocol.reach import Reach
from p2psync.swarm.events import Endpoints, Origin

_FAILURES_TO_BE_STRICT = 3


class Reachability:
    """Sums up how this node's connections came about. `Mesh` tells it of each, and `HolePuncher` of each failure."""

    def __init__(self, listens: bool) -> None:
        self.listens = listens  # a user who turns that off wants no node to connect to this one, by a punch either
        self._was_dialled_from_outside = False
        self._was_dialled_from_inside = False
        self._knows_outside = False
        self._was_punched = False
        self._failures = 0

    @property
    def reach(self) -> Reach:
        """A dial from this node's own network only counts for as long as the swarm seems to lie within that."""
        if self._was_dialled_from_outside or (self._was_dialled_from_inside and not self._knows_outside):
            return Reach.REACHABLE
        if not self.listens or self._failures >= _FAILURES_TO_BE_STRICT:
            return Reach.STRICT
        return Reach.PUNCHED if self._was_punched else Reach.UNKNOWN

    def note_connection(self, endpoints: Endpoints) -> None:
        is_inside = _is_inside(endpoints)
        self._knows_outside |= not is_inside
        if endpoints.origin is Origin.ACCEPTED:
            self._was_dialled_from_inside |= is_inside
            self._was_dialled_from_outside |= not is_inside
        elif endpoints.origin is Origin.PUNCHED:
            self._was_punched = True
            self._failures = 0

    def note_failed_punch(self, through: Endpoints, other: Reach) -> None:
        """Count a failure if it is likely this node's: its NAT changes ports, or the other node has been punched."""
        if not self._was_punched and (other is Reach.PUNCHED or not through.keeps_port):
            self._failures += 1


def _is_inside(endpoints: Endpoints) -> bool:
    local = endpoints.local.host
    remote = endpoints.remote.host
    return is_loopback(remote) or are_close(local, remote) or (is_private(local) and is_private(remote))
