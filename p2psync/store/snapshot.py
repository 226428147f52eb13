"""The snapshot on disk: dense frames found by their hash, and the manifests that say what they make up.

Segments need not come from one version. Replay starts at the base manifest, and takes each segment from here at
whichever version its hash first matches. So a snapshot can be written piece by piece while versions keep coming.
"""

import io
import logging
import threading
from pathlib import Path
from typing import NamedTuple

from p2psync.codec.dtypes import Array
from p2psync.codec.frames import HEADER, Codec, Frame, open_frame, read_frame
from p2psync.codec.limits import MAX_PAYLOAD_BYTES
from p2psync.codec.manifest import Manifest
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.codec.table import Segment
from p2psync.errors import Error, FormatError
from p2psync.protocol.records import NOTHING, Seal, open_seal
from p2psync.store.files import RawFile, sync_folder, write_whole
from p2psync.store.home import Home, parse_position, position_name

logger = logging.getLogger(__name__)


class SealedManifest(NamedTuple):
    seal: Seal
    manifest: Manifest


class _Saved(Packed, frozen=True):
    seal: bytes
    manifest: bytes


class _Place(NamedTuple):
    pack: RawFile
    offset: int
    length: int


def read_frame_at(file: RawFile, offset: int, length: int) -> Frame:
    return read_frame(io.BytesIO(file.read(offset, length)), length)


class Snapshot:
    def __init__(self, home: Home, root_key: bytes) -> None:
        self._folder, self._root_key = home / "snapshot", root_key
        self._folder.mkdir(0o700, exist_ok=True)
        self._places: dict[bytes, _Place] = {}
        self._packs: dict[int, RawFile] = {}
        self._newest: RawFile | None = None  # never one from an earlier run, whose end may be torn
        self._newest_size = 0
        self._changing = threading.Lock()  # any thread may add a segment, or forget a damaged one
        for number in sorted(int(path.stem) for path in self._folder.glob("*.pack") if path.stem.isdecimal()):
            self._packs[number] = RawFile.open(self._pack_path(number))
            self._index(self._packs[number])
        bases = sorted((parse_position(path.stem), path) for path in self._folder.glob("[0-9]*-[0-9]*-[0-9]*.base"))
        self.base_position = bases[-1][0] if bases else NOTHING
        self.origin = self._load(self._folder / "origin")

    @property
    def size(self) -> int:
        return sum(file.size for file in self._packs.values())

    def base(self) -> SealedManifest | None:
        return self._load(self._folder / f"{position_name(self.base_position)}.base")

    def set_base(self, sealed: SealedManifest) -> None:
        self.sync()
        path = self._folder / f"{position_name(sealed.seal.position)}.base"
        self._save(path, sealed)
        self.base_position = sealed.seal.position
        for other in self._folder.glob("*.base"):
            if other != path:
                other.unlink()

    def set_origin(self, sealed: SealedManifest) -> None:
        """The first version's manifest lets a newcomer find out whether its base model is where the swarm began."""
        self._save(self._folder / "origin", sealed)
        self.origin = sealed

    def has(self, digest: bytes) -> bool:
        return digest in self._places

    def has_in_newest_pack(self, digest: bytes) -> bool:
        return (place := self._places.get(digest)) is not None and place.pack is self._newest

    def read(self, digest: bytes, segment: Segment) -> Array | None:
        place = self._places.get(digest)
        if place is None:
            return None
        try:
            return open_frame(read_frame_at(*place)._replace(digest=digest), segment, None)[1]
        except (Error, OSError) as error:
            logger.warning("a segment of %r is damaged on disk: %s", segment.entry.name, error)
            with self._changing:
                if self._places.get(digest) is place:
                    del self._places[digest]
            return None

    def add(self, index: int, digest: bytes, dense_payload: bytes) -> None:
        data = Frame(index, Codec.DENSE, digest, dense_payload).encode()
        with self._changing:
            newest = self._newest or self.start_pack()
            newest.write(self._newest_size, data)
            self._places[digest] = _Place(newest, self._newest_size, len(data))
            self._newest_size += len(data)

    def start_pack(self) -> RawFile:
        self.sync()
        number = max(self._packs, default=0) + 1
        self._newest = self._packs[number] = RawFile.create(self._pack_path(number))
        self._newest_size = 0
        sync_folder(self._folder)
        return self._newest

    def drop_older_packs(self) -> None:
        with self._changing:
            self._places = {digest: place for digest, place in self._places.items() if place.pack is self._newest}
        for number in [number for number, file in self._packs.items() if file is not self._newest]:
            del self._packs[number]
            self._pack_path(number).unlink()

    def drop_newest_pack(self) -> None:
        """Of a compaction that failed, perhaps for want of the very space that it takes."""
        number, self._newest, self._places = max(self._packs), None, {}
        del self._packs[number]
        self._pack_path(number).unlink()
        for file in self._packs.values():
            self._index(file)

    def sync(self) -> None:
        if self._newest is not None:
            self._newest.sync()

    def _pack_path(self, number: int) -> Path:
        return self._folder / f"{number}.pack"

    def _index(self, file: RawFile) -> None:
        offset, size = 0, file.size
        while offset + HEADER.size <= size:
            _, _, length, digest = HEADER.unpack(file.read(offset, HEADER.size))
            if not 0 < length <= min(MAX_PAYLOAD_BYTES, size - offset - HEADER.size):
                return
            self._places[digest] = _Place(file, offset, HEADER.size + length)
            offset += HEADER.size + length

    def _save(self, path: Path, sealed: SealedManifest) -> None:
        write_whole(path, pack(_Saved(sealed.seal.raw, sealed.manifest.encode())))

    def _load(self, path: Path) -> SealedManifest | None:
        try:
            saved = unpack(path.read_bytes(), _Saved, "it")
            seal = open_seal(saved.seal, self._root_key)
            return SealedManifest(seal, Manifest.decode(saved.manifest, seal.root))
        except FileNotFoundError:
            return None
        except (FormatError, OSError) as error:
            logger.warning("%s is damaged: %s", path, error)
            return None
