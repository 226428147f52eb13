"""A simulated node's store, which holds no data."""

from typing import assert_never

from p2psync.protocol.messages import SegmentData
from p2psync.protocol.records import NOTHING, Position, Seal, follows
from p2psync.simulator.versions import DIGEST, Versions
from p2psync.store.retention import patches_to_keep
from p2psync.swarm import actions
from p2psync.swarm.events import Event, FetchEstimated, Outcome, SegmentChecked, Settled, StoreState

DAMAGED = b"damaged"  # in place of a segment's empty payload, or of a chunk's digest


class SimulatedStore:
    """Answers the swarm's jobs as the real store does, but at once.

    It keeps only seals, and the set of segments that are missing. Its `SimulatedNode` calls it.
    """

    def __init__(self, versions: Versions, start: Seal | None) -> None:
        self._versions = versions
        self.held = start
        self._tip = start
        self._missing: set[int] = set()
        self._oldest_usable = NOTHING
        self._log: tuple[Seal, ...] = ()
        self.arriving: set[bytes] = set()

    def state(self) -> StoreState:
        if self._tip is None:
            return StoreState()
        return StoreState(
            held=NOTHING if self.held is None else self.held.position,
            tip=self._tip,
            table=DIGEST,
            segments=self._versions.segments,
            missing=frozenset(self._missing),
            oldest_usable=self._oldest_usable if self._missing else self._tip.position,
            log=self._log,
        )

    def has_patch(self, attempt: bytes) -> bool:
        return attempt in self.arriving or any(seal.attempt == attempt for seal in reversed(self._log))

    def position_of_segment(self, index: int) -> Position:
        seal = self.held if index in self._missing else self._tip
        return NOTHING if seal is None else seal.position

    def commit(self, seal: Seal) -> None:
        self._tip = seal
        needed_from = self._oldest_usable if self._missing else seal.position
        self._log = patches_to_keep((*self._log, seal), needed_from, seal.header.model_bytes)
        if not self._missing:
            self.held = seal

    def do(self, job: actions.Job) -> list[Event]:
        match job:
            case actions.Decode():
                return []
            case actions.Commit(seal):
                if follows(seal.header, self._tip):
                    self.commit(seal)
                return [self.state(), Settled(seal.attempt, Outcome.DONE)]
            case actions.EstimateFetch(peer, seal):
                return [FetchEstimated(peer, seal, self._versions.snapshot_bytes)]
            case actions.Assemble(seal):
                if self._tip is None or self._tip.position < seal.position:
                    self._tip = seal
                    self._oldest_usable = seal.position
                    self._log = ()
                    self._missing = set(range(self._versions.segments))
                return [self.state(), Settled(seal.attempt, Outcome.DONE)]
            case actions.CheckSegment(peer, segment):
                return self._check(peer, segment)
            case _:
                assert_never(job)

    def _check(self, peer: str, segment: SegmentData) -> list[Event]:
        outcome = Outcome.DONE
        was_whole = not self._missing
        if was_whole or segment.position < self._oldest_usable:
            outcome = Outcome.RETRY
        elif segment.payload == DAMAGED:
            outcome = Outcome.BAD
        else:
            self._missing.discard(segment.index)
        checked = SegmentChecked(peer, segment.table, segment.index, outcome)
        if self._missing or was_whole:
            return [checked]
        self.held = self._tip
        return [self.state(), checked]
