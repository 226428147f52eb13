"""A simulated node's store, which holds no data."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.messages import SegmentData
from p2psync.protocol.records import NOTHING, Position, Seal, follows
from p2psync.simulator.shares import SimulatedShare
from p2psync.simulator.versions import DIGEST, Versions
from p2psync.store.retention import patches_to_keep
from p2psync.swarm import actions
from p2psync.swarm.events import (
    Event,
    FetchEstimated,
    Outcome,
    SegmentChecked,
    Selected,
    Settled,
    ShareState,
    StoreState,
)

DAMAGED = b"damaged"  # in place of a segment's empty payload, or of a chunk's digest


class SimulatedStore:
    """Answers the swarm's jobs as the real store does, but at once.

    It keeps only seals, and the set of segments that are missing. Its `SimulatedNode` calls it.
    """

    def __init__(self, versions: Versions, start: Seal | None, share: SimulatedShare | None = None) -> None:
        self._share = share
        self._log_chunks: dict[bytes, int] = {}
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
            share=self._share_state(),
        )

    def _share_state(self) -> ShareState | None:
        if self._share is None:
            return None
        wanted = self._share.segments
        offered = wanted
        if self._missing:
            mask = wanted.mask(self._versions.segments).copy()
            mask[list(self._missing)] = False
            offered = SegmentSet.of(mask)
        return ShareState(wanted, offered, wanted.bits.bit_count() * SEGMENT_BYTES, dict(self._log_chunks))

    def has_chunk(self, attempt: bytes, index: int) -> bool:
        return self.has_patch(attempt) and bool(self._log_chunks.get(attempt, -1) >> index & 1)

    def has_patch(self, attempt: bytes) -> bool:
        return attempt in self.arriving or any(seal.attempt == attempt for seal in reversed(self._log))

    def position_of_segment(self, index: int) -> Position:
        if self._share is not None and not self._share.segments.meets(index, index):
            return NOTHING
        seal = self.held if index in self._missing else self._tip
        return NOTHING if seal is None else seal.position

    def commit(self, seal: Seal) -> None:
        self._tip = seal
        needed_from = self._oldest_usable if self._missing else seal.position
        self._log = patches_to_keep((*self._log, seal), needed_from, seal.header.model_bytes)
        if self._share is not None:
            self._log_chunks[seal.attempt] = self._versions.patches[seal.attempt].chunks_held(self._share)
            self._log_chunks = {it.attempt: self._log_chunks[it.attempt] for it in self._log}
        if not self._missing:
            self.held = seal

    def do(self, job: actions.Job) -> list[Event]:
        match job:
            case actions.Decode():
                return []
            case actions.Select(header):
                return [Selected(header.table, None if self._share is None else self._share.segments)]
            case actions.Commit(seal):
                if follows(seal.header, self._tip):
                    self.commit(seal)
                return [self.state(), Settled(seal.attempt, Outcome.DONE)]
            case actions.EstimateFetch(peer, seal):
                return [FetchEstimated(peer, seal, len(self._wanted()) * self._versions.segment_bytes)]
            case actions.Assemble(seal):
                if self._tip is None or self._tip.position < seal.position:
                    self._tip = seal
                    self._oldest_usable = seal.position
                    self._log = ()
                    self._missing = set(self._wanted())
                return [self.state(), Settled(seal.attempt, Outcome.DONE)]
            case actions.CheckSegment(peer, segment):
                return self._check(peer, segment)
            case _:
                assert_never(job)

    def _wanted(self) -> Sequence[int]:
        count = self._versions.segments
        return range(count) if self._share is None else np.flatnonzero(self._share.segments.mask(count)).tolist()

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
