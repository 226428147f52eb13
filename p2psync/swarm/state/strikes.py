"""How often in a row each peer has let this node down. It outlasts a connection, which a peer can make anew."""

_PEERS_REMEMBERED = 1024


class Strikes:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}  # the latest last

    def of(self, peer: str) -> int:
        return self._counts.get(peer, 0)

    def add(self, peer: str) -> None:
        self._counts[peer] = self._counts.pop(peer, 0) + 1
        if len(self._counts) > _PEERS_REMEMBERED:
            del self._counts[next(iter(self._counts))]

    def clear(self, peer: str) -> None:
        self._counts.pop(peer, None)
