"""Memory limits that the kernel enforces, as cgroups below this process's own. They need Linux, and often root."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2psync.system import cgroups


@contextmanager
def memory_limit(size: float) -> Iterator[Path | None]:
    """Gives a cgroup for `enter`, or None where none can be made. Its processes must end within the block."""
    folder = _make(int(size))
    try:
        yield folder
    finally:
        while folder is not None and (folder / "cgroup.procs").read_text():
            time.sleep(0.1)
        if folder is not None:
            folder.rmdir()


def enter(limit: Path | None) -> None:
    """Puts this process, and those that it starts, under the limit. The memory that it has already does not count."""
    if limit is not None:
        (limit / "cgroup.procs").write_text(str(os.getpid()))


def _make(size: int) -> Path | None:
    for version in cgroups._VERSIONS:
        own = next((it for it in cgroups._own_cgroup_and_above(version) if (it / version.limit_file).exists()), None)
        if own is None:
            continue
        folder = own / f"p2psync-{secrets.token_hex(4)}"
        try:
            folder.mkdir()
            with open(folder / version.limit_file, "r+") as file:
                file.write(str(size))
            return folder
        except OSError:
            with suppress(OSError):
                folder.rmdir()
    return None
