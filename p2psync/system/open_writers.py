"""Whether a process of this host has a file open for writing. Only Linux tells, and nothing tells of other hosts."""

import fcntl
import os
import signal
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from p2psync.errors import CheckpointError
from p2psync.system.files import RawFile

# NFS and SMB also refuse a lease that their server has not delegated, so there a refusal proves nothing.
_LOCAL_FILE_SYSTEMS = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class OpenWriterError(CheckpointError):
    """A file is still being written. Closing it changes neither its size nor its time."""


def refuse_open_writers(paths: Iterable[Path]) -> None:
    for path in paths:
        if writer := _writer_of(path):
            raise OpenWriterError(f"{path} is not finished: {writer} has it open for writing. Let that close it first")


def _writer_of(path: Path) -> str | None:
    if sys.platform != "linux":
        return None
    try:
        _take_read_lease(path)
    except OSError as error:
        if pid := _visible_writer(path):
            return f"process {pid}"
        if isinstance(error, BlockingIOError) and _file_system_of(path) in _LOCAL_FILE_SYSTEMS:
            return "a process"  # of another user or container, or one that only has it mapped
    return None


def _take_read_lease(path: Path) -> None:
    """Take a read lease and give it back. The kernel grants one to the owner, unless anyone has it open to write."""
    file = RawFile.open(path, os.O_RDONLY | os.O_NONBLOCK)
    # A writer that opens the file during the lease sends us a signal. The default, SIGIO, would end this process.
    fcntl.fcntl(file.descriptor, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _visible_writer(path: Path) -> int | None:
    """Find a writer in /proc. psutil's `open_files` would stat every open file, and hang on a dead mount."""
    name = os.path.basename(os.path.realpath(path))
    for pid in psutil.pids():
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    # The mode of the link itself says how the file was opened.
                    if link.readlink().name == name and link.lstat().st_mode & stat.S_IWUSR and link.samefile(path):
                        return pid
    return None


def _file_system_of(path: Path) -> str | None:
    real = Path(os.path.realpath(path))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[place] for place in (real, *real.parents) if place in kinds), None)
