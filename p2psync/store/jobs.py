"""Doing what the protocol asks of the store. Each call blocks, and returns the events that answer it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import assert_never

from p2psync.bounded import BoundedDict
from p2psync.codec.manifest import Manifest
from p2psync.codec.segment_set import SegmentSet
from p2psync.errors import Error, FormatError, MismatchError, NoRoomError, NotReadyError
from p2psync.protocol.records import Header, IndexedHeader, Part, Position, Seal, follows
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.disk_budget import CompactionNeededError
from p2psync.store.store import Store
from p2psync.swarm.actions import Assemble, CheckSegment, Commit, Decode, EstimateFetch, Job, Select
from p2psync.swarm.events import Event, FetchEstimated, Outcome, SegmentChecked, Selected, Settled

logger = logging.getLogger(__name__)


class Jobs:
    """Runs the swarm's jobs, a trainer's commits and maintenance on a `Store`, and turns failures into outcomes.

    It remembers the last error, for the node's status. `StoreExecutor` calls it, from one thread at a time.
    `without_readers` waits until no client holds a lease, and keeps them out.
    """

    def __init__(self, store: Store, without_readers: Callable[[], AbstractContextManager[None]]) -> None:
        self.store = store
        self._without_readers = without_readers
        self.last_error: Error | OSError | None = None  # what last went wrong, until the tip moves
        self.is_maintained = False
        self.is_repairing = False  # damage was found, and the node is not yet ready again
        self.maintenance_error: OSError | None = None
        self._manifests = BoundedDict[bytes, Manifest](2)  # by root: the newest version, and perhaps the origin

    def do(self, job: Job) -> list[Event]:
        return self._reporting(lambda: self._do(job))

    def commit(self, move_tip: Callable[[], object]) -> list[Event]:
        """Change the weights for a trainer, while no client reads them."""
        return self._reporting(lambda: self._commit(move_tip))

    def maintain(self) -> list[Event]:
        """Do a short piece of compacting and repair. Call it again until `is_maintained`, which an error also sets."""

        def step() -> None:
            self.is_maintained = True
            try:
                self.is_maintained = not self.store.maintain()
            except OSError as error:
                self.note(error)
                self.maintenance_error = error
            else:
                if self.is_maintained and self.maintenance_error is not None:
                    if self.last_error is self.maintenance_error:
                        self.last_error = None
                    self.maintenance_error = None
            if self.store.is_suspect:
                self._repair()

        return self._reporting(step)

    def note(self, error: Error | OSError) -> None:
        """Keep an error for the status, and log it unless it repeats the last one."""
        if str(error) != str(self.last_error):
            logger.log(logging.INFO if isinstance(error, CompactionNeededError) else logging.ERROR, "%s", error)
        self.last_error = error.with_traceback(None)  # its frames may hold a whole model

    def _reporting(self, work: Callable[[], Event | None]) -> list[Event]:
        """Do the work and return its answer, after a `StoreState` if the work changed what the store has."""
        store = self.store
        tip = store.tip
        current = store.current
        log = store.log.seals
        oldest_usable = store.oldest_usable
        answer = work()
        if store.current is not None:
            self.is_repairing = False
        has_moved = store.tip is not tip or store.current is not current
        if has_moved:
            store.forget_decoded()
            self.is_maintained = False
        has_changed = has_moved or store.log.seals is not log or store.oldest_usable != oldest_usable
        events: list[Event] = []
        if has_changed:
            events.append(store.state())
        if answer is not None:
            events.append(answer)
        return events

    def _do(self, job: Job) -> Event | None:
        match job:
            case Decode(part):
                if patch := self._next_patch(part.header):
                    self.store.decode_ahead(patch, part.index)
                return None
            case Commit(seal, parts):
                return Settled(seal.attempt, self._attempt(lambda: self._apply_patch(seal, parts)))
            case Select(header):
                return Selected(header.table, self._select(header))
            case EstimateFetch():
                return FetchEstimated(job.peer, job.seal, self._estimate_fetch(job))
            case Assemble(seal, ready_at, manifest):
                return Settled(seal.attempt, self._attempt(lambda: self._assemble(seal, ready_at, manifest)))
            case CheckSegment(peer, segment):
                outcome = self._attempt(lambda: self.store.offer_segment(segment))
                if outcome is Outcome.DONE:
                    self.last_error = None
                return SegmentChecked(peer, segment.table, segment.index, outcome)
            case _:
                assert_never(job)

    def _attempt(self, work: Callable[[], Outcome]) -> Outcome:
        try:
            return work()
        except (Error, OSError) as error:
            self.note(error)
            return Outcome.RETRY

    def _next_patch(self, header: Header) -> StoredPatch | None:
        """Find a patch that follows the tip. Returns None for a job that was overtaken while it waited."""
        tip = self.store.tip
        if not follows(header, None if tip is None else tip.seal):
            return None
        return self.store.log.find(header.attempt)

    def _select(self, header: IndexedHeader) -> SegmentSet | None:
        patch = self.store.log.find(header.attempt)
        try:
            table = None if patch is None else patch.read_table()
        except (FormatError, OSError):
            return None
        return None if table is None or table.digest != header.table else self.store.select(table).segments

    def _apply_patch(self, seal: Seal, parts: tuple[Part, ...]) -> Outcome:
        patch = self._next_patch(seal.header)
        if patch is None:
            self.store.forget_decoded()
            return Outcome.DONE
        if seal.is_indexed:
            patch.parts = list(parts)  # with those of which this node has no chunk
        try:
            verified = self.store.verify(seal, patch)
        except (FormatError, MismatchError, NoRoomError) as error:
            if isinstance(error, MismatchError) and self._repair():
                return Outcome.DONE  # the patch is still wanted, and will now pass the damaged segments over
            logger.warning("version %d must come as segments: %s", seal.position.version, error)
            return Outcome.BAD
        self.store.record(verified.sealed, patch)
        self._commit(verified.commit)
        return Outcome.DONE

    def _commit(self, move_tip: Callable[[], object]) -> None:
        with self._without_readers():
            move_tip()
        self.last_error = None

    def _estimate_fetch(self, job: EstimateFetch) -> int | None:
        try:
            manifest = Manifest.decode(job.manifest, job.seal.root)
        except FormatError:
            return None
        self._manifests[job.seal.root] = manifest
        self._manifests.move_to_end(job.seal.root)  # it must outlast the next estimate, even if it was here already
        return self.store.estimate_fetch(manifest)

    def _assemble(self, seal: Seal, ready_at: Position, mirrored: bytes | None) -> Outcome:
        manifest = self._manifests[seal.root] if mirrored is None else Manifest.decode(mirrored, seal.root)
        store = self.store
        sealed = SealedManifest(seal, manifest)
        self._manifests.clear()
        store.forget_decoded()
        if ready_at < store.floor:
            raise NotReadyError(
                f"a peer offers only version {ready_at.version}, and this node must reach {store.floor.version}: if "
                f"no node has that any more, stop this one and remove 'floor' and 'floor.copy' from {store.home}"
            )
        # A mirror has segments of its snapshots only. The floor keeps an older one from becoming current.
        may_go_back = mirrored is not None and store.tip is not None and bool(store.tip.weights.missing)
        if store.tip is None or store.tip.seal.position < seal.position or may_go_back:
            logger.info("fetching the segments of version %d", seal.position.version)
            store.require_disk(store.select(manifest.table).footprint)  # before the current version is withdrawn for it
            if store.current is not None and not store.has_memory_to_assemble(sealed.manifest.table):
                logger.warning(
                    "there is no memory for two versions, so this node is not ready until it has the new one"
                )
                with self._without_readers():
                    store.withdraw(())
            store.assemble(sealed, ready_at)
            self.last_error = None
        return Outcome.DONE

    def _repair(self) -> bool:
        """Withdraw damaged segments, so that peers are asked for them. Returns whether there were any."""
        damaged = self.store.find_damage()
        if damaged:
            logger.error(
                "%d segments are damaged %s; this node is not ready until it has them again",
                len(damaged),
                "in memory" if self.store.is_in_memory else "on disk",
            )
            with self._without_readers():
                self.store.withdraw(damaged)
            self.is_repairing = True
        return bool(damaged)
