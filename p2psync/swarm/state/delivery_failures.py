"""How often in a row each peer has failed to deliver what this node asked of it."""

from p2psync.bounded import BoundedDict

_PEERS_REMEMBERED = 1024


class DeliveryFailures:
    """A count of failures by peer id, with which `swarm.sync` chooses whom to ask for a manifest or a pin.

    It is kept apart from `Neighbour`, or a peer could clear its record by connecting again.
    """

    def __init__(self) -> None:
        self._counts = BoundedDict[str, int](_PEERS_REMEMBERED)

    def of(self, peer: str) -> int:
        return self._counts.get(peer, 0)

    def add(self, peer: str) -> None:
        self._counts[peer] = self._counts.pop(peer, 0) + 1  # popped, so that it becomes the newest

    def clear(self, peer: str) -> None:
        self._counts.pop(peer, None)
