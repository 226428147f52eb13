"""Signed patches on disk: those still arriving, and the log of those that were applied."""

import io
import logging
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from p2psync.codec.frames import HEADER, Frame, read_frame
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import FormatError
from p2psync.protocol.records import NOTHING, Part, Position, Seal, hash_chunk, open_record, open_seal
from p2psync.protocol.transfer import part_holding
from p2psync.store.files import RawFile, is_shortage, make_folder, sync_folder
from p2psync.store.home import Home, named_positions, position_name

logger = logging.getLogger(__name__)

_TAIL = struct.Struct("<Q8s")  # the length of the trailer before it, and a mark
_MARK = b"P2PSYNC1"


class _Trailer(Packed, frozen=True):
    seal: bytes
    parts: list[bytes]


class StoredPatch:
    def __init__(self, file: RawFile, parts: list[Part]) -> None:
        self.file, self.parts = file, parts

    def write(self, part: Part, offset: int, data: bytes) -> None:
        self.file.write(offset, data)
        if part_holding(self.parts, part.first_chunk) is None:
            self.parts = sorted([*self.parts, part], key=lambda part: part.index)

    def read_chunk(self, index: int) -> bytes | None:
        """None unless the disk gives back what was signed: a damaged chunk would get this node banned."""
        part = part_holding(self.parts, index)
        if part is None:
            return None
        data = self.file.read(*part.extent_of(index))
        return data if hash_chunk(data) == part.digest_of(index) else None

    def read_part(self, part: Part) -> bytes:
        return self.file.read(part.offset, part.length)


class PatchLog:
    """The worker changes the log. The network thread only writes arriving chunks, and reads."""

    def __init__(self, home: Home, root_key: bytes) -> None:
        self._folder, self._scratch, self._root_key = home / "log", home.scratch, root_key
        make_folder(self._folder)
        sync_folder(self._folder)  # the last run may have been killed before it did
        self._arriving: dict[bytes, StoredPatch] = {}
        self._open = lru_cache(maxsize=16)(self._read)
        self._positions: dict[bytes, Position] = {}
        self.seals: tuple[Seal, ...] = ()
        self.newest_named = NOTHING  # even a file that cannot be read shows how far this node had come
        self._unreadable: list[Position] = []
        self._load()

    def arriving(self, attempt: bytes) -> StoredPatch:
        if attempt not in self._arriving:
            self._arriving[attempt] = StoredPatch(RawFile.create(self._scratch / attempt.hex()), [])
        return self._arriving[attempt]

    def is_arriving(self, attempt: bytes) -> bool:
        return attempt in self._arriving

    def discard(self, attempt: bytes) -> None:
        if self._arriving.pop(attempt, None) is not None:
            (self._scratch / attempt.hex()).unlink(missing_ok=True)

    def find(self, attempt: bytes) -> StoredPatch | None:
        if (patch := self._arriving.get(attempt)) is not None:
            return patch
        if (position := self._positions.get(attempt)) is not None:
            with suppress(OSError, FormatError):
                return self._open(position)[1]
        return None

    def read_frame(self, position: Position, offset: int) -> Frame:
        """From any thread. It opens the file anew: a roll visits more patches than may stay open."""
        try:
            file = RawFile.open(self._path(position))
            header = file.read(offset, HEADER.size)
            length = HEADER.unpack(header)[2] if len(header) == HEADER.size else 0
            data = header + file.read(offset + HEADER.size, min(length, MAX_PAYLOAD_BYTES))
        except OSError as error:
            if is_shortage(error):
                raise
            raise FormatError(f"the patch of version {position.version} cannot be read: {error.strerror}") from error
        return read_frame(io.BytesIO(data), len(data))

    def append(self, seal: Seal, patch: StoredPatch) -> None:
        """Make a patch that has arrived whole durable."""
        trailer = pack(_Trailer(seal.raw, [part.raw for part in patch.parts]))
        patch.file.write(seal.patch_bytes, trailer + _TAIL.pack(len(trailer), _MARK))
        patch.file.sync()
        if seal.attempt in self._positions:
            return
        arrived, logged = self._scratch / seal.attempt.hex(), self._path(seal.position)
        if arrived.exists() or not logged.exists():  # or else this is a second try, after the sync below failed
            arrived.replace(logged)
        sync_folder(self._folder)
        self._set((*self.seals, seal))

    def drop_unreadable(self) -> None:
        """Once the floor no longer rests on their names."""
        while self._unreadable:
            self._path(self._unreadable.pop()).unlink(missing_ok=True)

    def keep_only(self, seals: tuple[Seal, ...]) -> None:
        dropped = {seal.position for seal in self.seals} - {seal.position for seal in seals}
        if dropped:
            self._set(seals)
            for position in sorted(dropped):
                self._path(position).unlink(missing_ok=True)
            self._open.cache_clear()

    def run_ending_at(self, tip: Seal | None) -> tuple[Seal, ...]:
        by_position, run = {seal.position: seal for seal in self.seals}, []
        position = NOTHING if tip is None else tip.position
        while position in by_position:
            run.append(by_position[position])
            position = run[-1].header.parent
        return tuple(reversed(run))

    def _set(self, seals: tuple[Seal, ...]) -> None:
        self.seals, self._positions = seals, {seal.attempt: seal.position for seal in seals}

    def _path(self, position: Position) -> Path:
        return self._folder / f"{position_name(position)}.patch"

    def _load(self) -> None:
        seals = []
        for position in named_positions(self._folder, "patch"):
            try:
                seal = self._read(position, with_parts=False)[0]
            except (OSError, FormatError) as error:
                if is_shortage(error):
                    raise
                logger.warning("%s is damaged: %s", self._path(position), error)
                self._unreadable.append(position)
            else:
                if seal.position != position:  # a signature is better proof than a name
                    logger.warning("%s holds another version than its name says", self._path(position))
                    self._unreadable.append(position)
                    continue
                seals.append(seal)
            self.newest_named = position
        self._set(tuple(seals))

    def _read(self, position: Position, with_parts: bool = True) -> tuple[Seal, StoredPatch]:
        file = RawFile.open(self._path(position))
        end = file.size - _TAIL.size
        length, mark = _TAIL.unpack(file.read(end, _TAIL.size)) if end >= 0 else (0, b"")
        if mark != _MARK or length > end:
            raise FormatError("it does not end as a logged patch does")
        trailer = unpack(file.read(end - length, length), _Trailer, "its trailer")
        seal = open_seal(trailer.seal, self._root_key)
        records = [open_record(raw, self._root_key) for raw in trailer.parts] if with_parts else []
        return seal, StoredPatch(file, [record for record in records if isinstance(record, Part)])
