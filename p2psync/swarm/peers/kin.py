"""Which neighbours a node needs in a swarm that has partial nodes, beside those that it takes at random.

A chunk spreads only among the nodes that want it. So partial workers with one share must be linked to each other, and
each owner to some workers of every share.
"""

from collections import Counter

from p2psync.protocol.messages import OWNER, SIGNER
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

WHOLE = ""  # as a share's name

_OF_OWN_SHARE = 8  # for a partial worker, outside its site
_OF_EACH_SHARE = 3  # for an owner, or for a whole worker among partial ones
_ENOUGH_WHOLE = 6
_MOST_KIN = 64


class Kin:
    """The awake neighbours that a node keeps for their shares, at one tick. They count towards no quota."""

    def __init__(self, state: SwarmState, awake: list[Neighbour]) -> None:
        self._own_name = state.share_name
        holders = [it for it in awake if it.profile.holds_weights]
        self._is_among_partial = any(it.profile.share_name for it in holders)
        self._has_enough_whole = sum(not it.profile.share_name for it in holders) >= _ENOUGH_WHOLE
        self._counts = Counter[str]()
        self._is_full = False
        self.members = set(state.colleagues)
        for neighbour in holders if self._own_name or self._is_among_partial else []:
            name = neighbour.profile.share_name
            is_outside = neighbour.peer not in state.site.within_border
            if not self._is_full and (name in (OWNER, SIGNER) or (is_outside and self.lacks(name))):
                self.add(name)
                self.members.add(neighbour.peer)

    @property
    def may_lack_any(self) -> bool:
        return bool(self._own_name) or (self._is_among_partial and not self._has_enough_whole)

    def lacks(self, name: str) -> bool:
        """Whether this node needs another neighbour with this share."""
        if self._is_full or name in (OWNER, SIGNER) or self._own_name == SIGNER or not self.may_lack_any:
            return False
        if self._own_name in (OWNER, WHOLE):
            return self._counts[name] < _OF_EACH_SHARE
        return name in (self._own_name, WHOLE) and self._counts[self._own_name] + self._counts[WHOLE] < _OF_OWN_SHARE

    def add(self, name: str) -> None:
        """Count a neighbour, or one that is being dialled."""
        self._counts[name] += 1
        self._is_full = self._counts.total() >= _MOST_KIN
