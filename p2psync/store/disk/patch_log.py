"""Signed patches on disk: those still arriving, and the log of those that were applied."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from itertools import product
from operator import or_
from pathlib import Path

from p2psync.bounded import BoundedDict
from p2psync.codec.frames import Frame
from p2psync.errors import FormatError
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import NOTHING, Header, Part, Position, Seal
from p2psync.store.disk.patch_file import ALL_CHUNKS, PatchFile, frame_in, read_logged
from p2psync.store.home.home import Home, named_positions, position_name
from p2psync.store.home.quota import Quota
from p2psync.store.retention import LOG_LIMIT
from p2psync.system.files import RawFile, is_shortage, make_folder, sync_folder

logger = logging.getLogger(__name__)

PREPARED = "prepared"  # the suffix of a patch that an owner has synced, and whose seal may or may not be announced


def patch_path(folder: Path, position: Position, suffix: str = "patch") -> Path:
    return folder / f"{position_name(position)}.{suffix}"


@contextmanager
def _unreadable_as_damage(position: Position) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_shortage(error):
            raise
        raise FormatError(f"the patch of version {position.version} cannot be read: {error.strerror}") from error


class StoredPatch(PatchFile):
    """A patch of this home's, to which chunks can be written. `PatchLog` makes these."""

    def __init__(self, file: RawFile, parts: list[Part], have: int, log: "PatchLog") -> None:
        super().__init__(file, parts, have)
        self.written = 0  # bytes, or in format 1 how far they reach
        self._log = log
        self._writing = threading.Lock()  # an owner's encoder writes beside the disk queue

    def write(self, part: Part, offset: int, data: bytes) -> None:
        """Write whole chunks of `part` at an offset in the patch. Raises if `max_disk` does not allow them."""
        with self._writing:
            written = self.written + len(data) if part.is_indexed else max(offset + len(data), self.written)
            self._log.admit(part.header, written)
            self._log.quota.write(self.file, offset, data)
            self.written = written
            if part.is_indexed:
                self.have |= sum(1 << at for at in part.chunks if 0 <= part.extent_of(at)[0] - offset < len(data))
            else:
                self.have = ALL_CHUNKS  # it is only logged once it has them
            if part_holding(self.parts, part.first_chunk) is None:
                self.parts = sorted([*self.parts, part], key=lambda part: part.index)


class PatchLog:
    """The patches in a home: those in transit, in `scratch/`, and the applied ones, in `log/`.

    A patch is in transit from `arriving` until `append` makes it durable or `discard` removes it. The store owns the
    log, and only the thread that changes the store calls `append` and `keep_only`. Other threads write arriving chunks,
    read, and may call `drop_oldest` through the quota. `seals` is replaced on each change, so they can read it without
    a lock.
    """

    def __init__(self, home: Home, root_key: bytes, quota: Quota | None = None) -> None:
        self.quota = quota or Quota(home)
        # Raises if the disk budget does not let a patch grow to this size. The store replaces it.
        self.admit: Callable[[Header, int], None] = lambda header, size: None
        self._changing = threading.Lock()
        self._creating = threading.Lock()  # an owner's encoder and the disk queue write one patch
        self._folder = home / "log"
        self._scratch = home.scratch
        self._root_key = root_key
        make_folder(self._folder)
        sync_folder(self._folder)  # the last run may have been killed before it did
        self._arriving: dict[bytes, StoredPatch] = {}  # by attempt
        self._open = lru_cache(maxsize=16)(self._read)
        self._positions: dict[bytes, Position] = {}  # of the logged patches, by attempt
        self.seals: tuple[Seal, ...] = ()  # of the logged patches, oldest first
        self.newest_named = NOTHING  # even a file that cannot be read shows how far this node had come
        self._unreadable: list[Position] = []
        self._holed: dict[bytes, tuple[int, int]] = {}  # by attempt, the chunks and the bytes of patches with holes
        self._chunk_counts = BoundedDict[bytes, int](2 * LOG_LIMIT)  # by attempt, of the others
        self._lent: dict[bytes, list[PatchFile]] = {}  # by attempt, other folders' files of patches with holes
        self._load()

    def arriving(self, attempt: bytes) -> StoredPatch:
        """Return the patch of this attempt, and create its file if it is new."""
        with self._creating:
            if attempt not in self._arriving:
                self._arriving[attempt] = StoredPatch(RawFile.create(self._scratch / attempt.hex()), [], 0, self)
            return self._arriving[attempt]

    def is_arriving(self, attempt: bytes) -> bool:
        return attempt in self._arriving

    def in_transit(self) -> dict[bytes, StoredPatch]:
        """Return the patches that are not logged yet, by attempt."""
        return {attempt: patch for attempt, patch in self._arriving.copy().items() if attempt not in self._positions}

    def in_transit_after(self, position: Position) -> list[bytes]:
        """Return the attempts of the patches in transit that lead past this position."""
        patches = self.in_transit()
        return [attempt for attempt, patch in patches.items() if patch.parts and patch.parts[0].position > position]

    def discard(self, attempt: bytes) -> None:
        """Forget an arriving patch. If it was logged, it stays in the log."""
        if self._arriving.pop(attempt, None) is not None:
            (self._scratch / attempt.hex()).unlink(missing_ok=True)

    def find(self, attempt: bytes) -> StoredPatch | None:
        """Return an arriving or logged patch, or None if there is none that can be opened."""
        if (patch := self._arriving.get(attempt)) is not None:
            return patch
        if (position := self._positions.get(attempt)) is not None:
            with suppress(OSError, FormatError):
                return self._open(position)[1]
        return None

    def find_chunk(self, attempt: bytes, index: int) -> PatchFile | None:
        """Return a file that should have this chunk."""
        files = (self.find(attempt), *self._lent.get(attempt, ()))
        return next((patch for patch in files if patch is not None and patch.have >> index & 1), None)

    def borrow(self, folders: Iterable[Path], seals: Iterable[Seal]) -> None:
        """Serve these patches' chunks from other logs too, for as long as this log has the patches."""
        for seal, folder, suffix in product(seals, folders, ("patch", PREPARED)):
            with suppress(OSError, FormatError):
                found, patch = read_logged(RawFile.open(patch_path(folder, seal.position, suffix)), self._root_key)
                if found == seal:
                    self._lent.setdefault(seal.attempt, []).append(patch)

    def has_holes(self, seal: Seal) -> bool:
        return seal.attempt in self._holed

    def chunks_of(self, seal: Seal) -> int:
        """Return the set of a logged patch's chunks that can be served."""
        if (holed := self._holed.get(seal.attempt)) is not None:
            return reduce(or_, (it.have for it in self._lent.get(seal.attempt, ())), holed[0])
        if seal.attempt not in self._chunk_counts:
            patch = self.find(seal.attempt)
            self._chunk_counts[seal.attempt] = patch.parts[-1].chunks.stop if patch and patch.parts else 0
        return (1 << self._chunk_counts[seal.attempt]) - 1

    def bytes_of(self, seal: Seal) -> int:
        """Return how much of a logged patch is on disk."""
        return self._holed.get(seal.attempt, (ALL_CHUNKS, seal.patch_bytes))[1]

    def open_logged(self, position: Position) -> StoredPatch:
        """Open a logged patch. Raises `FormatError` if it is damaged, and `OSError` only for a shortage."""
        with _unreadable_as_damage(position):
            return self._open(position)[1]

    def read_frame(self, position: Position, offset: int) -> Frame:
        """Read one frame of a logged patch, from any thread.

        The file is opened anew, since one segment's frames are spread over more patches than may stay open.
        """
        with _unreadable_as_damage(position):
            return frame_in(RawFile.open(self.path_of(position)), offset)

    def append(self, seal: Seal, patch: StoredPatch) -> None:
        """Move a patch that has arrived, or was prepared, into the log, and make it durable."""
        self._finish(seal, patch)
        if seal.attempt in self._positions:
            return
        self._move(seal, self.path_of(seal.position))
        with self._changing:
            self._note_holes(seal, patch)
            self._set((*self.seals, seal))

    def prepare(self, seal: Seal, patch: StoredPatch) -> None:
        """Make an owner's share of a patch durable, beside the log and in place of any earlier one."""
        self.drop_prepared()
        self._finish(seal, patch)
        self._move(seal, patch_path(self._folder, seal.position, PREPARED))

    def open_prepared(self, seal: Seal) -> StoredPatch | None:
        """Return the patch that an earlier run prepared for this seal, if there is one."""
        with suppress(OSError, FormatError):
            file = RawFile.open(patch_path(self._folder, seal.position, PREPARED), os.O_RDWR)
            found, patch = read_logged(file, self._root_key)
            if found == seal:
                return StoredPatch(file, patch.parts, patch.have, self)
        return None

    def drop_prepared(self) -> None:
        for position in named_positions(self._folder, PREPARED):
            patch_path(self._folder, position, PREPARED).unlink(missing_ok=True)

    def _finish(self, seal: Seal, patch: StoredPatch) -> None:
        self.quota.write(patch.file, seal.patch_bytes, patch.trailer(seal))
        patch.file.sync()

    def _move(self, seal: Seal, target: Path) -> None:
        arrived = self._scratch / seal.attempt.hex()
        prepared = patch_path(self._folder, seal.position, PREPARED)
        source = prepared if not arrived.exists() and prepared.exists() else arrived
        if source.exists() or not target.exists():  # or else this is a second try, after the sync below failed
            source.replace(target)
        sync_folder(self._folder)

    def _note_holes(self, seal: Seal, patch: PatchFile) -> None:
        if patch.has_holes:
            self._holed[seal.attempt] = patch.have, patch.size

    def drop_unreadable(self) -> None:
        """Remove the damaged files. Their names show how far the node had come, so save the floor first."""
        while self._unreadable:
            self.path_of(self._unreadable.pop()).unlink(missing_ok=True)

    def keep_only(self, seals: tuple[Seal, ...]) -> None:
        self._drop({seal.position for seal in self.seals} - {seal.position for seal in seals})

    def drop_oldest(self, size: int, last: Position) -> bool:
        """Remove about `size` bytes of the oldest patches, none after `last`. Returns whether there were any."""
        dropped = set()
        for seal in self.seals:
            if size > 0 and seal.position <= last:
                size -= self.bytes_of(seal)
                dropped.add(seal.position)
        self._drop(dropped)
        return bool(dropped)

    def run_ending_at(self, tip: Seal | None) -> tuple[Seal, ...]:
        """Return the unbroken run of logged patches that leads to `tip`, oldest first."""
        by_position = {seal.position: seal for seal in self.seals}
        run = []
        position = NOTHING if tip is None else tip.position
        while position in by_position:
            run.append(by_position[position])
            position = run[-1].header.parent
        return tuple(reversed(run))

    def path_of(self, position: Position) -> Path:
        return patch_path(self._folder, position)

    def _drop(self, positions: set[Position]) -> None:
        if positions:
            with self._changing:
                self._set(tuple(seal for seal in self.seals if seal.position not in positions))
            for position in sorted(positions):
                self.path_of(position).unlink(missing_ok=True)
            self._open.cache_clear()

    def _set(self, seals: tuple[Seal, ...]) -> None:
        self.seals = seals
        self._positions = {seal.attempt: seal.position for seal in seals}
        self._holed = {attempt: it for attempt, it in self._holed.items() if attempt in self._positions}
        self._lent = {attempt: it for attempt, it in self._lent.items() if attempt in self._positions}

    def _load(self) -> None:
        seals = []
        for position in named_positions(self._folder, "patch"):
            try:
                seal, patch = self._read(position, with_parts=False)
            except (OSError, FormatError) as error:
                if is_shortage(error):
                    raise
                logger.warning("%s is damaged: %s", self.path_of(position), error)
                self._unreadable.append(position)
            else:
                if seal.position != position:  # a signature is better proof than a name
                    logger.warning("%s holds another version than its name says", self.path_of(position))
                    self._unreadable.append(position)
                    continue
                seals.append(seal)
                self._note_holes(seal, patch)
            self.newest_named = position
        self._set(tuple(seals))

    def _read(self, position: Position, with_parts: bool = True) -> tuple[Seal, StoredPatch]:
        seal, patch = read_logged(RawFile.open(self.path_of(position)), self._root_key, with_parts)
        return seal, StoredPatch(patch.file, patch.parts, patch.have, self)
