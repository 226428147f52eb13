"""Telling neighbours of new pieces.

A message costs both ends about as much work as a chunk does, and a node can only send about one piece for each that it
gets. So it tells its neighbours in turns, as fast as it can serve them, and whenever it writes to one anyway.
"""

import math

from p2psync.swarm.actions import Send
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.segments import SegmentFetcher

_LEAST_ROUND_SECONDS, _MOST_ROUND_SECONDS = 0.04, 0.5  # for all neighbours to have a turn
_UNMEASURED_ROUND_SECONDS = 0.1
_LEAST_GAP_SECONDS = 0.01


class Announcer:
    def __init__(self, context: SwarmState, chunks: ChunkExchange, segments: SegmentFetcher) -> None:
        self._context = context
        self._chunks = chunks
        self._segments = segments
        self.deadline = math.inf  # other events mostly come sooner, and save the node a wake-up
        self._due_at = self._counted_at = -math.inf
        self._turns = 0.0
        self._next = 0

    def after_event(self) -> None:
        """Only while `SwarmState.has_news`."""
        context = self._context
        if context.actions:
            last = context.actions[-1]
            if type(last) is Send and (neighbour := context.neighbours.get(last.peer)):
                self._tell(neighbour)
        if context.now >= self._due_at:
            self._take_turns()
        elif self.deadline == math.inf:
            self.deadline = self._due_at

    def _take_turns(self) -> None:
        context = self._context
        neighbours = list(self._context.neighbours.values())
        count = len(neighbours) or 1
        uplink = context.uplink
        seconds = count * uplink.piece_seconds
        seconds = min(seconds, _MOST_ROUND_SECONDS if uplink.bytes_per_second else _UNMEASURED_ROUND_SECONDS)
        gap = max(seconds, _LEAST_ROUND_SECONDS) / count
        self._turns = min(self._turns + (context.now - self._counted_at) / gap, count)
        self._counted_at = context.now
        self._due_at = context.now + max(gap, _LEAST_GAP_SECONDS)
        self.deadline = self._due_at + gap
        for _ in neighbours:
            if self._turns < 1:
                return
            self._next = (self._next + 1) % count
            self._turns -= self._tell(neighbours[self._next])
        context.has_news = False
        self.deadline = math.inf

    def _tell(self, neighbour: Neighbour) -> bool:
        return self._chunks.tell_news(neighbour) | self._segments.tell_news(neighbour)
