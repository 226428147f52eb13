"""Signed patches on disk: those still arriving, and the log of those that were applied."""

import io
import logging
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from p2psync.codec.frames import HEADER, Frame, read_frame
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import FormatError
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import NOTHING, Header, Part, Position, Seal, hash_chunk, open_record, open_seal
from p2psync.store.home.home import Home, named_positions, position_name
from p2psync.store.home.quota import Quota
from p2psync.system.files import RawFile, is_shortage, make_folder, sync_folder

logger = logging.getLogger(__name__)

_TAIL = struct.Struct("<Q8s")  # the length of the trailer before it, and a mark
_MARK = b"P2PSYNC1"


class _Trailer(Packed, frozen=True):
    """What follows the body of a logged patch: its signed records."""

    seal: bytes
    parts: list[bytes]


def patch_path(folder: Path, position: Position) -> Path:
    return folder / f"{position_name(position)}.patch"


def read_trailer(file: RawFile, root_key: bytes) -> tuple[Seal, list[bytes]]:
    """Return a logged patch's checked seal, and the records of its parts, which are not checked yet."""
    end = file.size - _TAIL.size
    length = 0
    mark = b""
    if end >= 0:
        length, mark = _TAIL.unpack(file.read(end, _TAIL.size))
    if mark != _MARK or length > end:
        raise FormatError("it does not end as a logged patch does")
    trailer = unpack(file.read(end - length, length), _Trailer, "its trailer")
    return open_seal(trailer.seal, root_key), trailer.parts


def is_as_signed(file: RawFile, root_key: bytes) -> bool:
    """Whether every chunk of a logged patch matches its signed hash."""
    try:
        parts = _open_parts(read_trailer(file, root_key)[1], root_key)
    except FormatError:
        return False
    for part in parts:
        for index in part.chunks:
            if hash_chunk(file.read(*part.extent_of(index))) != part.digest_of(index):
                return False
    return True


def _open_parts(raws: list[bytes], root_key: bytes) -> list[Part]:
    records = [open_record(raw, root_key) for raw in raws]
    return [record for record in records if isinstance(record, Part)]


def frame_in(file: RawFile, offset: int) -> Frame:
    """Read the frame that starts at `offset`, taking its length from its header."""
    header = file.read(offset, HEADER.size)
    length = HEADER.unpack(header)[2] if len(header) == HEADER.size else 0
    data = header + file.read(offset + HEADER.size, min(length, MAX_PAYLOAD_BYTES))
    return read_frame(io.BytesIO(data), len(data))


@contextmanager
def _unreadable_as_damage(position: Position) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_shortage(error):
            raise
        raise FormatError(f"the patch of version {position.version} cannot be read: {error.strerror}") from error


class StoredPatch:
    """One patch's file, with the signed parts of it that are known. `PatchLog` makes these."""

    def __init__(self, file: RawFile, parts: list[Part], log: "PatchLog") -> None:
        self.file = file
        self.parts = parts
        self._log = log

    def write(self, part: Part, offset: int, data: bytes) -> None:
        """Write bytes of `part` at an offset in the patch. Raises if `max_disk` does not allow them."""
        self._log.admit(part.header, max(offset + len(data), self.file.size))
        self._log.quota.write(self.file, offset, data)
        if part_holding(self.parts, part.first_chunk) is None:
            self.parts = sorted([*self.parts, part], key=lambda part: part.index)

    def read_chunk(self, index: int) -> bytes | None:
        """Return a chunk, or None if it does not match its signed hash: serving that would earn a ban."""
        part = part_holding(self.parts, index)
        if part is None:
            return None
        data = self.file.read(*part.extent_of(index))
        return data if hash_chunk(data) == part.digest_of(index) else None

    def read_part(self, part: Part) -> bytes:
        return self.file.read(part.offset, part.length)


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
        self._load()

    def arriving(self, attempt: bytes) -> StoredPatch:
        """Return the patch of this attempt, and create its file if it is new."""
        if attempt not in self._arriving:
            self._arriving[attempt] = StoredPatch(RawFile.create(self._scratch / attempt.hex()), [], self)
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
        """Move a patch that has arrived whole into the log, and make it durable."""
        trailer = pack(_Trailer(seal.raw, [part.raw for part in patch.parts]))
        self.quota.write(patch.file, seal.patch_bytes, trailer + _TAIL.pack(len(trailer), _MARK))
        patch.file.sync()
        if seal.attempt in self._positions:
            return
        arrived = self._scratch / seal.attempt.hex()
        logged = self.path_of(seal.position)
        if arrived.exists() or not logged.exists():  # or else this is a second try, after the sync below failed
            arrived.replace(logged)
        sync_folder(self._folder)
        with self._changing:
            self._set((*self.seals, seal))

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
                size -= seal.patch_bytes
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

    def _load(self) -> None:
        seals = []
        for position in named_positions(self._folder, "patch"):
            try:
                seal = self._read(position, with_parts=False)[0]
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
            self.newest_named = position
        self._set(tuple(seals))

    def _read(self, position: Position, with_parts: bool = True) -> tuple[Seal, StoredPatch]:
        file = RawFile.open(self.path_of(position))
        seal, parts = read_trailer(file, self._root_key)
        return seal, StoredPatch(file, _open_parts(parts, self._root_key) if with_parts else [], self)
