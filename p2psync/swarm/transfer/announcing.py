"""Telling neighbours of new pieces.

A message costs both ends about as much work as a chunk does, and a node can only send about one piece for each that it
gets. So it tells its neighbours in turns, as fast as it can serve them, and whenever it writes to one anyway.
"""

import math

from p2psync.swarm.actions import Send
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.segments import SegmentFetcher

_LEAST_ROUND_SECONDS = 0.04  # in a round, every neighbour has a turn
_MOST_ROUND_SECONDS = 0.5
_UNMEASURED_ROUND_SECONDS = 0.1
_LEAST_GAP_SECONDS = 0.01


class Announcer:
    """Decides when each neighbour gets a `Have`. The two fetchers decide what is in it.

    `Swarm` calls it after each event while `SwarmState.has_news`, and wakes by its `deadline`.
    """

    def __init__(self, state: SwarmState, chunks: ChunkExchange, segments: SegmentFetcher) -> None:
        self._state = state
        self._chunks = chunks
        self._segments = segments
        self.deadline = math.inf  # other events mostly come sooner, and save the node a wake-up
        self._due_at = -math.inf
        self._turns = 0.0  # how many neighbours may be told now
        self._counted_at = -math.inf  # when that was last topped up
        self._next = 0

    def after_event(self) -> None:
        """Tell the neighbour that was just written to, and those whose turn has come."""
        state = self._state
        if state.actions:
            last = state.actions[-1]
            if type(last) is Send and (neighbour := state.neighbours.get(last.peer)):
                self._tell(neighbour)
        if state.now >= self._due_at:
            self._take_turns()
        elif self.deadline == math.inf:
            self.deadline = self._due_at

    def _take_turns(self) -> None:
        state = self._state
        neighbours = list(state.neighbours.values())
        count = len(neighbours) or 1
        uplink = state.uplink
        longest = _MOST_ROUND_SECONDS if uplink.bytes_per_second else _UNMEASURED_ROUND_SECONDS
        round_seconds = min(count * uplink.piece_seconds, longest)
        gap = max(round_seconds, _LEAST_ROUND_SECONDS) / count
        self._turns = min(self._turns + (state.now - self._counted_at) / gap, count)
        self._counted_at = state.now
        self._due_at = state.now + max(gap, _LEAST_GAP_SECONDS)
        self.deadline = self._due_at + gap
        for _ in neighbours:
            if self._turns < 1:
                return
            self._next = (self._next + 1) % count
            if self._tell(neighbours[self._next]):
                self._turns -= 1
        state.has_news = False
        self.deadline = math.inf

    def _tell(self, neighbour: Neighbour) -> bool:
        """Send a neighbour its news, and return whether there was any."""
        told_chunks = self._chunks.tell_news(neighbour)
        told_segments = self._segments.tell_news(neighbour)
        return told_chunks or told_segments
