"""An engine that runs as a command of the user's, and ends when this process does."""

import os
import select
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from p2psync.client.local.process import python_running
from p2psync.client.local.session import Lease
from p2psync.codec.pool import available_threads
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.keeper import GRACE_SECONDS
from p2psync.store.export import write_checkpoint
from p2psync.store.home import Home

MODEL = "{model}"


def engine_folder(home: Home) -> Path:
    """For what an engine reads from disk. All of it can be written again from the node."""
    return home.path.absolute() / "engine"


def write_model(home: Home, lease: Lease, name: str = "model") -> Path:
    """The lease's version as a checkpoint, in place of the last one of that name, which nobody may be loading."""
    assert lease.weights is not None
    path = engine_folder(home) / name
    shutil.rmtree(path, ignore_errors=True)
    write_checkpoint(path, lease.weights, available_threads())
    return path


def remove_models(home: Home) -> None:
    """Also call it before the first `write_model`, for what a killed run has left."""
    shutil.rmtree(engine_folder(home), ignore_errors=True)


def with_model(command: list[str], model: Path | str) -> list[str]:
    return [word.replace(MODEL, str(model)) for word in command]


def check_program(command: list[str]) -> None:
    if shutil.which(command[0]) is None:
        raise UsageError(f"there is no program {command[0]!r}: activate the engine's environment, or give its path")


class Child:
    """The command and all that it starts. They write to this process's stdout and stderr."""

    def __init__(self, name: str, command: list[str], environment: Mapping[str, str]) -> None:
        """`name` is for messages, and `environment` is added to this process's."""
        check_program(command)
        self._name = name
        self._ending: str | None = None
        inherited = {key: value for key, value in os.environ.items() if key != "P2PSYNC_INVITE"}
        self._line, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C away from the engine, and makes one group of all its workers.
            self._keeper = subprocess.Popen(
                [*python_running("p2psync.integrations.serving.keeper"), *command],
                stdin=theirs.fileno(),
                env=inherited | dict(environment),
                start_new_session=True,
            )

    def check(self, within: float = 0.0) -> None:
        """Raises if it has ended, or does so in that many seconds."""
        if self._ending is None and select.select([self._line], [], [], within)[0]:
            self._ending = self._line.recv(4096, socket.MSG_PEEK).decode() or "was killed"
        if self._ending is not None:
            raise EngineError(f"{self._name} {self._ending}: its own output, above, may say why")

    def stop(self) -> None:
        if self._keeper.returncode is not None:
            return
        self._ending = self._ending or "was stopped"
        try:
            with suppress(OSError):
                self._line.shutdown(socket.SHUT_WR)
                select.select([self._line], [], [], GRACE_SECONDS + 1)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)  # not yet waited for, so the number is still its own
            self._keeper.wait()
            self._line.close()
