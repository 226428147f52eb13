"""The home's file `watched`: which checkpoints were published or skipped.

After a restart, publishing the old ones again would take the workers back in time.
"""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from p2psync.cli.watch.listing import Stamp
from p2psync.cli.watch.survey import CheckpointSurvey, ContentId
from p2psync.codec.packing import Packed, pack, unpack
from p2psync.store.home.home import Home
from p2psync.system.files import write_whole


class RecordEntry(Packed, frozen=True):
    """A checkpoint as it was when it was published or skipped. Release 0.1.0 wrote the first four fields."""

    weights: Stamp
    is_overtaken: bool  # it was incomplete when a later one was published
    content: ContentId | None = None  # as of when it last opened
    turn: int = 0  # counts publications, and is 0 if it was skipped
    survey: CheckpointSurvey | None = None
    side_files: Stamp | None = None
    version: int = 0  # that it became, if that is known
    doubts: tuple[str, ...] = ()  # the keys of those that it was published in spite of
    has_marker: bool = False
    folder_inode: int = 0  # of the folder that it was in
    is_copied: bool = False  # it has moved with its folder since, so new times and inodes mean nothing


class PublishedCheckpoint(NamedTuple):
    """The checkpoint that was published last from a folder."""

    path: Path
    entry: RecordEntry


class WatchRecord:
    """Owns the file, which has the entries of every folder that the home has watched. `Watcher` has one.

    A `place` is a folder's URI, and a `name` a checkpoint's name as a URI spells it.
    """

    def __init__(self, home: Home, folder: Path) -> None:
        self._file = home / "watched"
        self.folder = folder
        self.here = folder.as_uri().removesuffix("/")
        self.places: dict[str, dict[str, RecordEntry]] = {self.here: {}}
        if self._file.is_file():
            for key, entry in unpack(self._file.read_bytes(), dict[str, RecordEntry], str(self._file)).items():
                place, _, name = key.rpartition("/")
                self.places.setdefault(place, {})[name] = entry
        self._is_saved = True

    def get(self, path: Path, place: str | None = None) -> RecordEntry | None:
        """The entry of the checkpoint with this name, by default in the watched folder."""
        return self.places[place or self.here].get(_name_of(path))

    def put(self, path: Path, entry: RecordEntry) -> None:
        self.places[self.here][_name_of(path)] = entry
        self._is_saved = False

    def checkpoints(self, place: str | None = None) -> dict[Path, RecordEntry]:
        """A folder's entries, by the paths that they would have in the watched folder."""
        return {self._path_of(name): entry for name, entry in self.places[place or self.here].items()}

    def last(self, place: str | None = None) -> PublishedCheckpoint | None:
        named = self.places[place or self.here]
        name = max(named, key=lambda name: named[name].turn, default=None)
        if not name or not named[name].turn:
            return None
        return PublishedCheckpoint(self._path_of(name), named[name])

    def next_turn(self) -> int:
        return 1 + max((entry.turn for named in self.places.values() for entry in named.values()), default=0)

    def save(self) -> None:
        """Writes the file if anything has changed. After a full disk, the next call tries again."""
        if not self._is_saved:
            flat = {f"{place}/{name}": entry for place, named in self.places.items() for name, entry in named.items()}
            write_whole(self._file, pack(flat))
            self._is_saved = True

    def _path_of(self, name: str) -> Path:
        return self.folder / unquote(name, errors="surrogateescape")


def _name_of(path: Path) -> str:
    return path.as_uri().rpartition("/")[2]
