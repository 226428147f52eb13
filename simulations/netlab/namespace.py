"""One named network namespace, and ways to run things in it."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_CLONE_NEWNET = 0x40000000


class LabError(Exception):
    """A command that builds the lab has failed, or the lab is full."""


def run(*command: str, script: str = "") -> str:
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    if result.returncode:
        raise LabError(f"{' '.join(command)} failed: {result.stderr.strip()}")
    return result.stdout


class Namespace:
    """A named network namespace, in which commands run. `Lab` creates and deletes it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._path = Path("/run/netns", name)

    def create(self) -> None:
        run("ip", "netns", "add", self.name)
        self.ip("link set lo up")
        # Or new IPv6 addresses would be unusable for a second.
        self.sysctl({"ipv6.conf.all.accept_dad": 0, "ipv6.conf.default.accept_dad": 0})

    def delete(self) -> None:
        """Also ends what was started in it, which would keep it alive unseen."""
        if not self._path.exists():
            return
        for pid in set(map(int, run("ip", "netns", "pids", self.name).split())) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run("ip", "netns", "delete", self.name)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread in. Sockets, threads and processes that it makes meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as outside, self._path.open() as inside:
            try:
                _set_namespace(inside.fileno())
                yield
            finally:
                _set_namespace(outside.fileno())

    def run(self, *command: str, script: str = "") -> str:
        with self.entered():
            return run(*command, script=script)

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", script="\n".join(lines))

    def nft(self, script: str) -> None:
        self.run("nft", "--file", "-", script=script)

    def sysctl(self, settings: Mapping[str, int]) -> None:
        """Names are relative to `net`, of which each namespace has its own."""
        with self.entered():
            for name, value in settings.items():
                Path("/proc/sys/net", *name.split(".")).write_text(str(value))


def _set_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):  # os.setns needs Python 3.12
        raise LabError(f"cannot enter a namespace: {os.strerror(ctypes.get_errno())}")
