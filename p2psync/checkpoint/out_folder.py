"""Keeping a folder's `current` link at the newest version, for `p2psync join --out`."""

import os
import re
import shutil
from pathlib import Path

from p2psync.checkpoint.writer import write_checkpoint
from p2psync.codec.table import Source
from p2psync.errors import CheckpointError
from p2psync.system.files import RawFile, sync_folder, temporary_beside

_VERSION_FOLDER = re.compile(r"\.?version-[0-9]+(\.[0-9a-f]{8}\.tmp)?")


class OutFolder:
    """The folder of `p2psync join --out`, whose link `current` always leads to one whole checkpoint.

    It holds a lock on the folder, and removes only the versions that it wrote.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.current = path / "current"
        mark = path / ".p2psync-out"
        try:
            path.mkdir(parents=True, exist_ok=True)
            taken = [name for name in os.listdir(path) if name == "current" or _VERSION_FOLDER.fullmatch(name)]
            if taken and not mark.exists():
                raise CheckpointError(f"p2psync did not make {path / taken[0]}: move it, or pick another folder")
            self._mark = RawFile.open(mark, os.O_RDWR | os.O_CREAT, 0o666)
            if not self._mark.try_lock():
                raise CheckpointError(f"{path} is in use by another 'p2psync join': stop it, or pick another folder")
        except OSError as error:
            raise CheckpointError(f"{path} cannot be used as a folder for checkpoints: {error.strerror}") from error

    def switch_to(self, version: int, source: Source, threads: int) -> None:
        """Write a version and point `current` at it. The one before stays until the next switch, for its readers."""
        before = os.readlink(self.current) if self.current.is_symlink() else None
        # The name is never that of a folder in use, even when a restart writes the same version again.
        name = f"version-{version}" if before != f"version-{version}" else f"version-0{version}"
        try:
            self._remove_all_but(before)
            write_checkpoint(self._path / name, source, threads)
            link = temporary_beside(self.current)
            link.symlink_to(name)
            link.replace(self.current)
            sync_folder(self._path)
        except OSError as error:
            raise CheckpointError(f"{self.current} cannot be switched: {error.strerror}") from error

    def _remove_all_but(self, kept: str | None) -> None:
        for path in self._path.iterdir():
            if path.name != kept and _VERSION_FOLDER.fullmatch(path.name):
                shutil.rmtree(path)
