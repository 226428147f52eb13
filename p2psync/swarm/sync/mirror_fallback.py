"""Taking in what was read from a mirror, and deciding when peers have had their chance to send it first."""

import math

from p2psync.protocol.records import Seal
from p2psync.swarm.actions import FetchFromMirror, KeepChunk, MirrorVerdict
from p2psync.swarm.events import (
    Direction,
    MirroredChunks,
    MirroredParts,
    MirrorOffered,
    MirrorTraffic,
    Outcome,
    SegmentChecked,
)
from p2psync.swarm.peers.mesh import Mesh
from p2psync.swarm.state.patch_transfer import PatchTransfer
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.sync.download_planner import DownloadPlanner
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.segments import SegmentFetcher
from p2psync.throttling import RateLimiter

_PATIENCE_SECONDS = 2.0, 5.0  # drawn at random, so that in a group of cut-off nodes one fetches for all
_GOOD_BYTES_PER_SECOND = 1e6
_GOOD_SHARE = 1 / 20  # of what is lacking, in one wait
_SLICE_SECONDS = 0.04  # of a rate limit; less than a peer's piece may take at once, so peers go first


class MirrorFallback:
    """The core's side of reading a mirror. The node does the reading, and `Swarm` routes its events here.

    It says when to download, counts the traffic against the user's rate limits, and adds what arrives to the same
    transfers that peers fill. It owns the timer that gives peers the first chance.
    """

    def __init__(
        self,
        state: SwarmState,
        history: SealHistory,
        mesh: Mesh,
        chunks: ChunkExchange,
        segments: SegmentFetcher,
        planner: DownloadPlanner,
    ) -> None:
        self._state = state
        self._history = history
        self._mesh = mesh
        self._segments = segments
        self._chunks = chunks
        self._planner = planner
        self._mirrored_bytes = 0  # of the useful bytes, those that came from the mirror
        self._wait: tuple[float, float, int] | None = None  # its start, its length, and the peers' bytes before it

    def wanted(self, attempt: bytes) -> PatchTransfer | None:
        """Finds a patch that the planner wants. Such a patch counts, and the weights may move by it."""
        return next((transfer for transfer in self._chunks.wanted if transfer.key == attempt), None)

    def quota(self, direction: Direction, now: float) -> float:
        """How many bytes may go to or from the mirror now, within the user's rate limit."""
        limit = self._limit(direction)
        if limit.rate is None:
            return math.inf
        share = limit.rate * _SLICE_SECONDS
        return share if limit.allows(now, share) else 0.0

    def handle_traffic(self, event: MirrorTraffic) -> None:
        self._limit(event.direction).spend(event.size, self._state.now)

    def handle_offered(self, event: MirrorOffered) -> None:
        if event.head is None or not self._is_behind(event.head):
            self._wait = None  # so peers get the first chance at the next version
            verdict = MirrorVerdict.NOT_NEEDED
        elif self._time_the_peers(self._bytes_lacking(event.head), is_dialling=self._mesh.untried() > 0):
            verdict = MirrorVerdict.FETCH
        else:
            verdict = MirrorVerdict.WAIT
        self._state.actions.append(FetchFromMirror(verdict))

    def _limit(self, direction: Direction) -> RateLimiter:
        return self._state.upload_limit if direction is Direction.UP else self._state.download_limit

    def _is_behind(self, head: Seal) -> bool:
        state = self._state
        has_gaps = state.store.held < state.tip
        is_of_use = self._history.counts(head) and not state.is_halted
        return is_of_use and (state.tip < head.position or has_gaps)

    def _bytes_lacking(self, head: Seal) -> int:
        tip = self._state.store.tip
        model_bytes = int(head.header.model_bytes * self._state.share_of_segments)
        if tip is None or self._segments.remaining:
            return model_bytes
        return min(max(head.total_bytes - tip.total_bytes, 0), model_bytes)

    def _time_the_peers(self, lacking_bytes: float, is_dialling: bool) -> bool:
        """For a node that is behind the mirror: returns whether its peers have failed to deliver in time.

        The first call starts the wait, and each good delivery starts it again. A trickle does not count.
        """
        state = self._state
        delivered = state.counters.useful_bytes - self._mirrored_bytes
        if self._wait is None:
            self._wait = state.now, state.random.uniform(*_PATIENCE_SECONDS), delivered
        since, seconds, before = self._wait
        rate = min(_GOOD_BYTES_PER_SECOND, (state.download_limit.rate or float("inf")) / 4)
        is_waiting = state.now < since + seconds
        is_delivering = delivered - before > min(rate * seconds, _GOOD_SHARE * lacking_bytes)
        if state.neighbours and (is_delivering or (is_waiting and self._planner.is_working)):
            self._wait = state.now, seconds, delivered
            return False
        has_nobody_to_wait_for = not state.neighbours and not is_dialling
        return has_nobody_to_wait_for or not is_waiting

    def handle_checked(self, event: SegmentChecked) -> None:
        if event.outcome is Outcome.DONE:
            self._mirrored_bytes += event.mirrored_bytes

    def handle_parts(self, event: MirroredParts) -> None:
        for part in event.parts:
            transfer = self.wanted(part.attempt)
            if transfer and transfer.add_part(part):
                transfer.progress_at = self._state.now

    def handle_chunks(self, event: MirroredChunks) -> None:
        state = self._state
        for part, index, data in event.chunks:
            transfer = self.wanted(part.attempt)
            if transfer and transfer.needed >> index & 1:
                transfer.have |= 1 << index
                transfer.progress_at = state.now
                state.has_news = True
                transfer.bytes_here += len(data)
                state.counters.useful_bytes += len(data)
                self._mirrored_bytes += len(data)
                state.actions.append(KeepChunk(part, index, data))
        self._planner.advance()
