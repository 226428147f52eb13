"""Passing on the only copy of a chunk without being asked.

To announce a chunk and wait for requests costs a round trip. That is needless while no other node has the chunk,
because nobody can have asked for it elsewhere.
"""

from collections import deque
from dataclasses import dataclass

from p2psync.protocol.handshake import PASS_ON
from p2psync.protocol.messages import Piece, Pushing
from p2psync.swarm.state.patch_transfer import PatchTransfer
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_MOST_WAITING = 256


@dataclass
class _OnlyCopy:
    """A chunk that the trainer has pushed to this node alone."""

    transfer: PatchTransfer
    index: int
    takers: list[Neighbour]
    until: float  # later, a promise could cross a request to one of the first takers


class ChunkPasser:
    """Offers `Uploader` pushes of the chunks that `ChunkExchange` has had from the trainer as only copies.

    What the uplink has no room for at once is left to requests, so a busy node hardly pushes at all.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._waiting: deque[_OnlyCopy] = deque(maxlen=_MOST_WAITING)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, transfer: PatchTransfer, index: int) -> None:
        state = self._state
        takers = [it for it in state.neighbours.values() if self._takes(it, transfer)]
        takers = [it for it in takers if it.chunks_wanted(transfer) >> index & 1]
        if takers:
            state.random.shuffle(takers)
            until = state.now + min(it.round_trip.rtt for it in takers) / 2
            self._waiting.append(_OnlyCopy(transfer, index, takers, until))

    def next_push(self) -> tuple[Neighbour, Piece] | None:
        """Promise the oldest chunk to a neighbour with an idle connection, and return both."""
        state = self._state
        while self._waiting and (state.now > self._waiting[0].until or not self._waiting[0].takers):
            self._waiting.popleft()
        for copy in self._waiting:
            key = copy.transfer.key
            for taker in copy.takers:
                is_idle = taker.outbox.can_send(taker.data_connections) and not taker.outbox.is_stalling
                if is_idle and state.now <= copy.until and state.neighbours.get(taker.peer) is taker:
                    copy.takers.remove(taker)
                    copy.transfer.told[taker.peer] |= 1 << copy.index
                    state.send(taker.peer, Pushing(key, [copy.index]))
                    return taker, (key, copy.index)
        return None

    def _takes(self, neighbour: Neighbour, transfer: PatchTransfer) -> bool:
        """A push never enters another site, whose members share out their imports among themselves."""
        site = self._state.site
        status = neighbour.status
        is_willing = PASS_ON in neighbour.features and status.takes_pushes and status.tip < transfer.header.position
        is_in_a_site = site.has_border or (neighbour.profile.site and neighbour.profile.imports)
        return (
            is_willing
            and status.hops > 0
            and not neighbour.is_silent
            and (neighbour.peer in site.mates or not is_in_a_site)
        )
