"""The memory limits that Linux's cgroups put on this process, as under Docker, Kubernetes, Slurm and systemd."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")


class _CgroupVersion(NamedTuple):
    """How one version of cgroups names things."""

    file_system: str
    controller: str  # in /proc/self/cgroup, where version 2 names none
    limit_file: str
    pinned: tuple[str, ...]  # the uses in memory.stat that cannot be evicted, of a cgroup and all below it


_VERSIONS = [
    _CgroupVersion("cgroup2", "", "memory.max", ("anon", "shmem")),
    _CgroupVersion("cgroup", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
]


def free_under_limits() -> Iterator[int]:
    """Yield the bytes left under each limit. Slurm and systemd set theirs on the process's cgroup, or on one above."""
    for version in _VERSIONS:
        for folder in _own_cgroup_and_above(version):
            try:
                limit = int((folder / version.limit_file).read_text())
                uses = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):
                continue  # it has no memory controller, or its limit is "max"
            yield limit - sum(int(uses.get(use, 0)) for use in version.pinned)


def _own_cgroup_and_above(version: _CgroupVersion) -> Iterator[Path]:
    for line in _lines_of("cgroup"):
        _, controllers, path = line.split(":", 2)
        if version.controller not in controllers.split(","):
            continue
        own = PurePosixPath(path)
        for top, mount_point in _mounts(version):
            # A container has only its own part of the tree mounted, so the path may start above the mount's top.
            visible = [cgroup for cgroup in (own, *own.parents) if cgroup.is_relative_to(top)]
            yield from (mount_point / cgroup.relative_to(top) for cgroup in visible)


def _mounts(version: _CgroupVersion) -> Iterator[tuple[str, Path]]:
    """Yield, for each mount of the hierarchy, the cgroup at its top and where it is mounted."""
    for line in _lines_of("mountinfo"):
        place, _, kind = line.partition(" - ")
        if kind.startswith(f"{version.file_system} "):
            top, mount_point = place.split(" ")[3:5]
            yield _unescaped(top), Path(_unescaped(mount_point))


def _unescaped(path: str) -> str:
    """Undo the kernel's octal escapes for spaces and backslashes, of which systemd's names are full."""
    return os.fsdecode(os.fsencode(path).decode("unicode_escape").encode("latin-1"))


def _lines_of(name: str) -> list[str]:
    try:
        return os.fsdecode((PROCESS / name).read_bytes()).splitlines()
    except OSError:
        return []  # not Linux
