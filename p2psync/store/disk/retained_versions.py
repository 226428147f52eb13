"""Versions that the snapshot and the log have moved past, kept for export and rollback.

A shelf is a folder of hard links to a snapshot and its patches, made just before the store drops them. So it costs no
copy, and a restart reads nothing of it but the list of its versions. Any thread may drop a shelf.
"""

import errno
import logging
import re
import shutil
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from p2psync.codec.packing import pack, unpack
from p2psync.errors import FormatError
from p2psync.protocol.records import Position, Seal, open_seal
from p2psync.store.disk.hard_links import link_version
from p2psync.store.home.home import Home
from p2psync.system.files import is_shortage, make_folder, sync_folder, write_whole

logger = logging.getLogger(__name__)

LIST = "versions"  # written last and removed first: a folder without it is litter

_NAME = re.compile(r"[1-9][0-9]{0,17}")


def shelves_in(home: Home) -> list[Path]:
    """Oldest first."""
    paths = [path for path in (home / "kept").glob("*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(paths, key=lambda path: int(path.name))


def read_list(shelf: Path, root_key: bytes) -> list[Seal]:
    seals = [open_seal(raw, root_key) for raw in unpack((shelf / LIST).read_bytes(), list[bytes], "it")]
    if not seals:
        raise FormatError("it lists no version")
    return seals


class RetainedVersions:
    def __init__(self, home: Home, root_key: bytes) -> None:
        self._home = home
        self._folder = home / "kept"
        self._lists: dict[Path, list[Seal]] = {}  # oldest first
        self._changing = threading.Lock()
        self._last_number = 0
        for shelf in shelves_in(home):
            self._last_number = int(shelf.name)
            try:
                self._lists[shelf] = read_list(shelf, root_key)
            except (FormatError, OSError) as error:
                if is_shortage(error):
                    raise
                if not isinstance(error, FileNotFoundError):
                    logger.warning("%s is damaged, so its versions are no longer kept: %s", shelf / LIST, error)
                _remove(shelf)
            else:
                sync_folder(shelf)  # the last run may have been killed before it did

    @property
    def seals(self) -> list[Seal]:
        with self._changing:
            return [seal for seals in self._lists.values() for seal in seals]

    def add(self, seals: list[Seal], base: Position, patches: Iterable[Seal]) -> None:
        """Once this returns, the files may go."""
        self._last_number += 1
        shelf = self._folder / str(self._last_number)
        try:
            make_folder(self._folder)
            make_folder(shelf)
            if not self._link(base, patches, shelf):
                _remove(shelf)
                return
            sync_folder(shelf)
            write_whole(shelf / LIST, pack([seal.raw for seal in seals]))
        except OSError:
            _remove(shelf)
            raise
        with self._changing:
            self._lists[shelf] = seals

    def keep_only(self, wanted: Collection[Position]) -> None:
        """A shelf stays if it is the newest one to have one of these."""
        lacking = set(wanted)
        spare = []
        with self._changing:
            for shelf, seals in reversed(list(self._lists.items())):
                positions = {seal.position for seal in seals}
                if lacking.isdisjoint(positions):
                    spare.append(shelf)
                    del self._lists[shelf]
                lacking -= positions
        for shelf in spare:
            _remove(shelf)

    def drop_oldest(self) -> list[Seal]:
        """Returns what it had."""
        with self._changing:
            if (shelf := next(iter(self._lists), None)) is None:
                return []
            seals = self._lists.pop(shelf)
        _remove(shelf)
        return seals

    def _link(self, base: Position, patches: Iterable[Seal], shelf: Path) -> bool:
        """File systems refuse links with all kinds of errors, and none of those may stop compactions for good."""
        try:
            link_version(self._home, base, patches, shelf)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) or is_shortage(error):
                raise
            logger.warning("older versions cannot be kept: %s takes no hard links (%s)", self._folder, error.strerror)
            return False
        return True


def _remove(shelf: Path) -> None:
    with suppress(OSError):
        (shelf / LIST).unlink()
        sync_folder(shelf)
    shutil.rmtree(shelf, ignore_errors=True)
