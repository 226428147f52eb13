"""How often in a row each peer has let this node down. It outlasts a connection, which a peer can make anew."""

from p2psync.bounded import BoundedDict

_PEERS_REMEMBERED = 1024


class Strikes:
    def __init__(self) -> None:
        self._counts = BoundedDict[str, int](_PEERS_REMEMBERED)

    def of(self, peer: str) -> int:
        return self._counts.get(peer, 0)

    def add(self, peer: str) -> None:
        self._counts[peer] = self._counts.pop(peer, 0) + 1

    def clear(self, peer: str) -> None:
        self._counts.pop(peer, None)
