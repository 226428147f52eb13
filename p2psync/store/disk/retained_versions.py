"""Keeping versions that the snapshot and the log have moved past, for export and rollback.

Each folder in `kept/` has hard links to a snapshot and its patches, made just before the store drops them. So it costs
no copy, and a restart reads nothing of it but the list of its versions. `kept_versions` reads the weights.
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

LIST_NAME = "versions"  # written last and removed first: a folder without it is removed at the next start

_NAME = re.compile(r"[1-9][0-9]{0,17}")


def kept_folders(home: Home) -> list[Path]:
    """List the folders in `kept/`, oldest first."""
    paths = [path for path in (home / "kept").glob("*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(paths, key=lambda path: int(path.name))


def read_list(folder: Path, root_key: bytes) -> list[Seal]:
    """Read the seals of the versions that a kept folder can rebuild."""
    seals = [open_seal(raw, root_key) for raw in unpack((folder / LIST_NAME).read_bytes(), list[bytes], "it")]
    if not seals:
        raise FormatError("it lists no version")
    return seals


class RetainedVersions:
    """A home's `kept/` folder, and the versions in it.

    The store owns it. Only the thread that changes the store adds a folder, and any thread may drop one.
    """

    def __init__(self, home: Home, root_key: bytes) -> None:
        self._home = home
        self._kept = home / "kept"
        self._lists: dict[Path, list[Seal]] = {}  # oldest first
        self._changing = threading.Lock()
        self._last_number = 0
        for folder in kept_folders(home):
            self._last_number = int(folder.name)
            try:
                self._lists[folder] = read_list(folder, root_key)
            except (FormatError, OSError) as error:
                if is_shortage(error):
                    raise
                if not isinstance(error, FileNotFoundError):
                    logger.warning("%s is damaged, so its versions are no longer kept: %s", folder / LIST_NAME, error)
                _remove(folder)
            else:
                sync_folder(folder)  # the last run may have been killed before it did

    @property
    def seals(self) -> list[Seal]:
        """Takes no lock, since the network loop reads it for the status."""
        return [seal for seals in self._lists.copy().values() for seal in seals]

    def add(self, seals: list[Seal], base: Position, patches: Iterable[Seal]) -> None:
        """Keep the versions of `seals`, which this base and these patches rebuild.

        The store may then drop those files.
        """
        self._last_number += 1
        folder = self._kept / str(self._last_number)
        try:
            make_folder(self._kept)
            make_folder(folder)
            if not self._link(base, patches, folder):
                _remove(folder)
                return
            sync_folder(folder)
            write_whole(folder / LIST_NAME, pack([seal.raw for seal in seals]))
        except OSError:
            _remove(folder)
            raise
        with self._changing:
            self._lists[folder] = seals

    def keep_only(self, wanted: Collection[Position]) -> None:
        """Remove every folder that is not the newest to have one of these versions."""
        lacking = set(wanted)
        spare = []
        with self._changing:
            for folder, seals in reversed(list(self._lists.items())):
                positions = {seal.position for seal in seals}
                if lacking.isdisjoint(positions):
                    spare.append(folder)
                    del self._lists[folder]
                lacking -= positions
        for folder in spare:
            _remove(folder)

    def drop_oldest(self) -> list[Seal]:
        """Remove the oldest folder, if there is one, and return the seals that it listed."""
        with self._changing:
            if not self._lists:
                return []
            folder = next(iter(self._lists))
            seals = self._lists.pop(folder)
        _remove(folder)
        return seals

    def _link(self, base: Position, patches: Iterable[Seal], folder: Path) -> bool:
        """Return False if the file system refuses links. Those errors vary, and must not stop compactions for good."""
        try:
            link_version(self._home, base, patches, folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) or is_shortage(error):
                raise
            logger.warning("older versions cannot be kept: %s takes no hard links (%s)", self._kept, error.strerror)
            return False
        return True


def _remove(folder: Path) -> None:
    with suppress(OSError):
        (folder / LIST_NAME).unlink()
        sync_folder(folder)
    shutil.rmtree(folder, ignore_errors=True)
