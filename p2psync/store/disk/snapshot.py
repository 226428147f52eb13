"""The snapshot on disk: dense frames found by their hash, and the manifests that say what they make up.

Segments need not come from one version. Replay starts at the base manifest, and takes each segment from here at
whichever version its hash first matches. So a snapshot can be written piece by piece while versions keep coming.
"""

import io
import logging
import os
import re
import secrets
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

from p2psync.codec.dtypes import Array
from p2psync.codec.frames import HEADER, Codec, Frame, open_dense_frame, read_frame
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import Manifest
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.codec.table import Segment
from p2psync.errors import Error, FormatError
from p2psync.protocol.records import NOTHING, Position, Seal, open_seal
from p2psync.store.home.home import Home, named_positions, position_name
from p2psync.store.home.quota import Quota
from p2psync.system.files import RawFile, is_shortage, make_folder, remove_temporaries, sync_folder, write_whole

logger = logging.getLogger(__name__)

_PACK_NAME = re.compile(r"[1-9][0-9]{0,17}\.pack")


class SealedManifest(NamedTuple):
    """A version's seal, and the manifest that matches its root."""

    seal: Seal
    manifest: Manifest


class _SavedManifest(Packed, frozen=True):
    """A `SealedManifest` as it is stored."""

    seal: bytes
    manifest: bytes


class _FramePlace(NamedTuple):
    """Where a segment's dense frame is."""

    pack: RawFile
    offset: int
    length: int


def read_frame_at(file: RawFile, offset: int, length: int) -> Frame:
    return read_frame(io.BytesIO(file.read(offset, length)), length)


def read_sealed(path: Path, root_key: bytes) -> SealedManifest:
    """Read a base or the origin, and check it against the root key."""
    saved = unpack(path.read_bytes(), _SavedManifest, "it")
    seal = open_seal(saved.seal, root_key)
    return SealedManifest(seal, Manifest.decode(saved.manifest, seal.root))


def base_path(folder: Path, position: Position) -> Path:
    return folder / f"{position_name(position)}.base"


def pack_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.pack"


def pack_numbers(folder: Path) -> list[int]:
    paths = [path for path in folder.glob("*.pack") if _PACK_NAME.fullmatch(path.name) and path.is_file()]
    return sorted(int(path.stem) for path in paths)


class Packs:
    """An index of open packs, which reads segments by their hash and changes no file. Any thread may read."""

    def __init__(self) -> None:
        self.damaged: set[Path] = set()  # as far as reading has shown
        self._places: dict[bytes, _FramePlace] = {}
        self._paths = weakref.WeakKeyDictionary[RawFile, Path]()
        self._changing = threading.Lock()  # any thread may add a segment, or forget a damaged one

    def index(self, file: RawFile, path: Path) -> None:
        """Add a pack's frames to the index, up to the first header that is torn or damaged."""
        offset = 0
        size = file.size
        self._paths[file] = path
        while offset + HEADER.size <= size:
            _, _, length, digest = HEADER.unpack(file.read(offset, HEADER.size))
            if not 0 < length <= min(MAX_PAYLOAD_BYTES, size - offset - HEADER.size):
                return
            self._places[digest] = _FramePlace(file, offset, HEADER.size + length)
            offset += HEADER.size + length

    def has(self, digest: bytes) -> bool:
        return digest in self._places

    def read(self, digest: bytes, segment: Segment) -> Array | None:
        """Return the segment with this hash, or None. One that is damaged is dropped from the index."""
        place = self._places.get(digest)
        if place is None:
            return None
        try:
            return open_dense_frame(read_frame_at(*place)._replace(digest=digest), segment)
        except (Error, OSError) as error:
            self._report_damage(place.pack, segment, error)
            with self._changing:
                if self._places.get(digest) is place:
                    del self._places[digest]
            return None

    def _report_damage(self, file: RawFile, segment: Segment, error: Exception) -> None:
        self.damaged.add(self._paths[file])


class PackWriter:
    """A pack that is being written, by one thread at a time."""

    def __init__(self, path: Path, quota: Quota) -> None:
        self.path = path
        self.file = RawFile.create(path)
        self._quota = quota
        self.places: dict[bytes, _FramePlace] = {}
        self._size = 0
        self._synced_size = 0

    def add(self, index: int, digest: bytes, dense_payload: bytes) -> None:
        data = Frame(index, Codec.DENSE, digest, dense_payload).encode()
        self._quota.write(self.file, self._size, data)
        self.places[digest] = _FramePlace(self.file, self._size, len(data))
        self._size += len(data)

    def sync(self) -> None:
        if (size := self._size) > self._synced_size:
            self.file.sync()
            self._synced_size = size


class ReplacementPack(PackWriter):
    """A compaction's pack. It stays in scratch until it is whole, so a crash or a failure leaves none of it."""

    def __init__(self, scratch: Path, number: int, quota: Quota) -> None:
        super().__init__(scratch / f"{secrets.token_hex(8)}.pack", quota)
        self.number = number
        self.discard = weakref.finalize(self, self.path.unlink, missing_ok=True)


class Snapshot(Packs):
    """A home's `snapshot/` folder: its packs, its base, and the origin's manifest.

    The store owns it. Any thread may read or `add` a segment, and only the thread that changes the store calls the
    rest.
    """

    def __init__(self, home: Home, root_key: bytes, quota: Quota) -> None:
        super().__init__()
        self._quota = quota
        self._folder = home / "snapshot"
        self._scratch = home.scratch
        self._root_key = root_key
        make_folder(self._folder)
        remove_temporaries(self._folder)
        self._packs: dict[int, RawFile] = {}
        self._newest: PackWriter | None = None  # never one from an earlier run, whose end may be torn
        self._last_number = 0
        self._open_packs()
        self.base_position = NOTHING
        self.newest_named = NOTHING  # even a base that cannot be read shows how far this node had come
        for position in named_positions(self._folder, "base"):
            sealed = self._load(base_path(self._folder, position))
            if sealed is None:
                self.newest_named = position
            elif sealed.seal.position == position:
                self.newest_named = position
                self.base_position = position
        self.origin = self._load(self._folder / "origin")

    @property
    def size(self) -> int:
        return sum(file.size for file in self._packs.copy().values())

    def base(self) -> SealedManifest | None:
        return None if self.base_position == NOTHING else self._load(base_path(self._folder, self.base_position))

    def set_base(self, sealed: SealedManifest) -> None:
        """Make a restart begin at this version. The packs are synced first."""
        self.sync()
        self._save(base_path(self._folder, sealed.seal.position), sealed)
        self.base_position = sealed.seal.position
        self.drop_other_bases()

    def drop_other_bases(self) -> None:
        for position in named_positions(self._folder, "base"):
            if position != self.base_position:
                base_path(self._folder, position).unlink(missing_ok=True)

    def set_origin(self, sealed: SealedManifest) -> None:
        """Save the first version's manifest, from which a newcomer learns if the swarm began at its base model."""
        self._save(self._folder / "origin", sealed)
        self.origin = sealed

    def add(self, index: int, digest: bytes, dense_payload: bytes) -> None:
        with self._changing:
            newest = self._newest or self._start_pack()
            newest.add(index, digest, dense_payload)
            self._places[digest] = newest.places.pop(digest)

    def start_replacement(self) -> ReplacementPack:
        """Begin a pack that will replace all packs so far. Segments that are added later go to a new one."""
        self.sync()
        self._newest = None
        return ReplacementPack(self._scratch, self._next_number(), self._quota)

    def replace(self, replacement: ReplacementPack, base: SealedManifest) -> None:
        """End a compaction.

        Each step is on disk before the next: the new pack, the base that needs it, and the removal of the older packs.
        """
        path = pack_path(self._folder, replacement.number)
        replacement.sync()
        replacement.path.replace(path)
        self._packs[replacement.number] = replacement.file
        try:
            sync_folder(self._folder)
            self.set_base(base)
        except OSError:
            if not base_path(self._folder, base.seal.position).exists():
                self._drop_packs([replacement.number])
            raise
        older = [number for number in self._packs if number < replacement.number]
        files = {self._packs[number] for number in older}
        with self._changing:
            later = {digest: place for digest, place in self._places.items() if place.pack not in files}
            self._places = replacement.places | later
        self._drop_packs(older)

    def sync(self) -> None:
        if self._newest is not None:
            self._newest.sync()

    def _open_packs(self) -> None:
        for number in pack_numbers(self._folder):
            path = pack_path(self._folder, number)
            file = RawFile.open(path)
            self._packs[number] = file
            file.sync()  # the last run may have been killed before it did, and this one will rely on it
            self.index(file, path)
            self._last_number = number
        sync_folder(self._folder)
        in_use = {place.pack for place in self._places.values()}
        self._drop_packs([number for number, file in self._packs.items() if file not in in_use])

    def _start_pack(self) -> PackWriter:
        number = self._next_number()
        started = PackWriter(pack_path(self._folder, number), self._quota)
        self._packs[number] = started.file
        try:
            sync_folder(self._folder)
        except OSError:
            self._drop_packs([number])
            raise
        self._newest = started
        return started

    def _next_number(self) -> int:
        self._last_number += 1
        while os.path.lexists(pack_path(self._folder, self._last_number)):  # something that is not a pack
            self._last_number += 1
        return self._last_number

    def _drop_packs(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._packs[number]
            pack_path(self._folder, number).unlink(missing_ok=True)

    def _report_damage(self, file: RawFile, segment: Segment, error: Exception) -> None:
        logger.warning("a segment of %r is damaged on disk: %s", segment.entry.name, error)

    def _save(self, path: Path, sealed: SealedManifest) -> None:
        data = pack(_SavedManifest(sealed.seal.raw, sealed.manifest.encode()))
        self._quota.grow(len(data), lambda: write_whole(path, data))

    def _load(self, path: Path) -> SealedManifest | None:
        try:
            return read_sealed(path, self._root_key)
        except FileNotFoundError:
            return None
        except (FormatError, OSError) as error:
            if is_shortage(error):
                raise
            logger.warning("%s is damaged: %s", path, error)
            return None
