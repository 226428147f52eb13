"""Taking in what was read from a mirror, and deciding when peers have had their chance to send it first."""

from p2psync.swarm.actions import KeepChunk
from p2psync.swarm.events import MirroredChunks, MirroredParts, Outcome, SegmentChecked
from p2psync.swarm.state.patch_transfer import PatchTransfer
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.sync.planner import Planner
from p2psync.swarm.transfer.chunks import ChunkExchange

_PATIENCE_SECONDS = 2.0, 5.0  # by chance, so that of nodes that reach only each other, one fetches for all
_GOOD_BYTES_PER_SECOND = 1e6
_GOOD_SHARE = 1 / 20  # of what is lacking, in one wait


class MirrorIntake:
    def __init__(self, context: SwarmState, exchange: ChunkExchange, planner: Planner) -> None:
        self._context = context
        self._exchange = exchange
        self._planner = planner
        self._bytes = 0  # of the useful bytes, those that came from the mirror
        self._wait: tuple[float, float, int] | None = None  # its start, its length, and the peers' bytes before it

    def wanted(self, attempt: bytes) -> PatchTransfer | None:
        """Only the planner knows whether a patch counts, and whether the weights may move."""
        return next((transfer for transfer in self._exchange.wanted if transfer.key == attempt), None)

    def is_due(self, lacking_bytes: float, is_dialling: bool) -> bool:
        """For a node that is behind the mirror: whether peers are failing to deliver. A trickle does not count."""
        context = self._context
        delivered = context.counters.useful_bytes - self._bytes
        if self._wait is None:
            self._wait = context.now, context.random.uniform(*_PATIENCE_SECONDS), delivered
        since, seconds, before = self._wait
        rate = min(_GOOD_BYTES_PER_SECOND, (context.download_limit.rate or float("inf")) / 4)
        is_waiting = context.now < since + seconds
        is_delivering = delivered - before > min(rate * seconds, _GOOD_SHARE * lacking_bytes)
        if context.neighbours and (is_delivering or (is_waiting and self._planner.is_working)):
            self._wait = context.now, seconds, delivered
            return False
        return not (is_waiting and (context.neighbours or is_dialling))

    def rest(self) -> None:
        """The node has caught up, so peers get the first chance at the next version."""
        self._wait = None

    def handle_checked(self, event: SegmentChecked) -> None:
        if event.outcome is Outcome.DONE:
            self._bytes += event.mirrored_bytes

    def handle_parts(self, event: MirroredParts) -> None:
        for part in event.parts:
            if (transfer := self.wanted(part.attempt)) and transfer.add_part(part):
                transfer.progress_at = self._context.now

    def handle_chunks(self, event: MirroredChunks) -> None:
        context = self._context
        for part, index, data in event.chunks:
            if (transfer := self.wanted(part.attempt)) and (transfer.known & ~transfer.have) >> index & 1:
                transfer.have = transfer.have | 1 << index
                transfer.progress_at = context.now
                context.has_news = True
                transfer.bytes_here += len(data)
                context.counters.useful_bytes += len(data)
                self._bytes += len(data)
                context.actions.append(KeepChunk(part, index, data))
        self._planner.advance()
