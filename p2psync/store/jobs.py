"""Doing what the protocol asks of the store. Each call blocks, and returns the events that answer it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import assert_never

from p2psync.codec.manifest import Manifest
from p2psync.errors import Error, FormatError, MismatchError, NoRoomError
from p2psync.protocol.actions import Appraise, Assemble, CheckSegment, Commit, Decode, Job
from p2psync.protocol.events import Appraised, Event, Outcome, SegmentChecked, Settled
from p2psync.protocol.history import follows
from p2psync.protocol.records import Header, Position, Seal
from p2psync.store.decoder import PatchDecoder
from p2psync.store.draft import Draft
from p2psync.store.replica import Replica
from p2psync.store.snapshot import SealedManifest

logger = logging.getLogger(__name__)


class Jobs:
    """For one thread at a time. `without_readers` waits until no client holds a lease, and keeps them out."""

    def __init__(self, replica: Replica, without_readers: Callable[[], AbstractContextManager[None]]) -> None:
        self.replica, self._without_readers = replica, without_readers
        self.trouble: Error | OSError | None = None  # what last went wrong, until the tip moves
        self.is_tidy = False
        self._decoder: PatchDecoder | None = None
        self._appraised: dict[bytes, Manifest] = {}  # by root: the newest version, and perhaps the origin

    def do(self, job: Job) -> list[Event]:
        return self._reporting(lambda: self._do(job))

    def commit(self, draft: Draft, sealed: SealedManifest) -> list[Event]:
        """A trainer's own version, which is on disk."""
        return self._reporting(lambda: self._commit(draft, sealed, None))

    def tidy(self) -> list[Event]:
        """A short piece of housekeeping. Call it again until `is_tidy`; after a fault, the next version tries again."""

        def step() -> None:
            self.is_tidy = True
            try:
                self.is_tidy = not self.replica.tidy()
            except OSError as error:
                self.note(error)
            if self.replica.is_suspect:
                self._repair()

        return self._reporting(step)

    def note(self, error: Error | OSError) -> None:
        if str(error) != str(self.trouble):
            logger.error("%s", error)
        self.trouble = error.with_traceback(None)  # its frames may hold a whole model

    def _reporting(self, work: Callable[[], Event | None]) -> list[Event]:
        """Puts a `Holding` before the answer, if the work changed what the replica has."""
        replica = self.replica
        tip, current, log = replica.tip, replica.current, replica.log.seals
        answer = work()
        has_moved = replica.tip is not tip or replica.current is not current
        if has_moved:
            self._decoder, self.is_tidy = None, False
        holding: list[Event] = [replica.holding()] if has_moved or replica.log.seals is not log else []
        return holding if answer is None else [*holding, answer]

    def _do(self, job: Job) -> Event | None:
        match job:
            case Decode(part):
                self._decode(part.header, part.index)
                return None
            case Commit(seal):
                return Settled(seal.attempt, self._attempt(lambda: self._apply_patch(seal)))
            case Appraise():
                return Appraised(job.peer, job.seal, self._appraise(job))
            case Assemble(seal, ready_at):
                return Settled(seal.attempt, self._attempt(lambda: self._assemble(seal, ready_at)))
            case CheckSegment(peer, segment):
                outcome = self._attempt(lambda: self.replica.offer_segment(segment))
                return SegmentChecked(peer, segment.table, segment.index, outcome)
            case _:
                assert_never(job)

    def _attempt(self, work: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = work()
        except (Error, OSError) as error:
            self.note(error)
            return Outcome.RETRY
        if outcome is Outcome.DONE:
            self.trouble = None
        return outcome

    def _decoder_for(self, header: Header) -> PatchDecoder | None:
        """None for a job that was overtaken while it waited."""
        replica = self.replica
        patch = replica.log.find(header.attempt)
        if patch is None or not follows(header, None if replica.tip is None else replica.tip.seal):
            return None
        if self._decoder is None or self._decoder.patch is not patch:
            self._decoder = replica.decoder_for(patch)
        return self._decoder

    def _decode(self, header: Header, last_part: int) -> None:
        if decoder := self._decoder_for(header):
            try:
                decoder.decode_through(last_part)
            except (Error, OSError):
                self._decoder = None  # the commit meets the same fault again, and deals with it

    def _apply_patch(self, seal: Seal) -> Outcome:
        decoder, self._decoder = self._decoder_for(seal.header), None
        if decoder is None:
            return Outcome.DONE
        try:
            draft, sealed = decoder.finish(seal)
        except (FormatError, MismatchError, NoRoomError) as error:
            if isinstance(error, MismatchError) and self._repair():
                return Outcome.DONE  # the patch is still wanted, and will now pass the damaged segments over
            logger.warning("version %d must come as segments: %s", seal.position.version, error)
            return Outcome.BAD
        self.replica.record(sealed, decoder.patch)
        self._commit(draft, sealed, decoder)
        return Outcome.DONE

    def _commit(self, draft: Draft, sealed: SealedManifest, decoder: PatchDecoder | None) -> None:
        with self._without_readers():
            self.replica.commit(draft, sealed, decoder)
        self.trouble = None

    def _appraise(self, job: Appraise) -> int | None:
        try:
            manifest = Manifest.decode(job.manifest, job.seal.root)
        except FormatError:
            return None
        self._appraised = dict([*self._appraised.items(), (job.seal.root, manifest)][-2:])
        return self.replica.appraise(manifest)

    def _assemble(self, seal: Seal, ready_at: Position) -> Outcome:
        replica, sealed = self.replica, SealedManifest(seal, self._appraised[seal.root])
        self._appraised, self._decoder = {}, None
        if ready_at < replica.floor:
            return Outcome.RETRY  # a neighbour that is behind what this node once held is of no use to it
        if replica.tip is None or replica.tip.seal.position < seal.position:
            logger.info("fetching the segments of version %d", seal.position.version)
            if replica.current is not None and not replica.has_room_to_assemble(sealed.manifest.table):
                logger.warning(
                    "there is no memory for two versions, so this node is not ready until it has the new one"
                )
                with self._without_readers():
                    replica.withdraw(())
            replica.assemble(sealed, ready_at)
        return Outcome.DONE

    def _repair(self) -> bool:
        """Whether any segment in memory had changed behind the node's back. Peers are asked for those."""
        damaged = self.replica.find_damage()
        if damaged:
            logger.error(
                "%d segments are damaged in memory; this node is not ready until it has them again", len(damaged)
            )
            with self._without_readers():
                self.replica.withdraw(damaged)
        return bool(damaged)
