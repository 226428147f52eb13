"""Running an engine from the user's command, so that it ends when this process does."""

import errno
import os
import select
import shutil
import signal
import socket
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from p2psync.client.local.process import python_running
from p2psync.errors import EngineError, Error, UsageError
from p2psync.integrations.serving.engine_output import EngineOutput, find_bad_argument, find_cause
from p2psync.integrations.serving.watchdog import GRACE_SECONDS

MODEL = "{model}"

_CANNOT_BIND = tuple(f"OSError: [Errno {number}]" for number in (errno.EADDRINUSE, errno.EADDRNOTAVAIL))


def with_model(command: list[str], model: Path | str) -> list[str]:
    """Returns the command with `{model}` replaced by the checkpoint's path."""
    return [word.replace(MODEL, str(model)) for word in command]


def check_program(command: list[str]) -> None:
    if shutil.which(command[0]) is None:
        raise UsageError(f"there is no program {command[0]!r}: activate the engine's environment, or give its path")


class EngineProcess:
    """An engine's command, and all the processes that it starts. `VllmProcess` and `SglangEngine` each own one.

    It runs the command under a watchdog, and owns the socket to that. What the processes print goes to this process's
    stdout and stderr.
    """

    def __init__(
        self, name: str, command: list[str], environment: Mapping[str, str], command_checks: Collection[str] = ()
    ) -> None:
        """`name` is for messages, and `environment` is added to this process's.

        `command_checks` names the engine's functions that look only at its command, which is to blame if one raises.
        """
        check_program(command)
        self._name = name
        self._command_checks = command_checks
        self._error: Error | None = None
        inherited = {key: value for key, value in os.environ.items() if key != "P2PSYNC_INVITE"}
        self._connection, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C away from the engine, and makes one group of all its workers.
            self._watchdog = subprocess.Popen(
                [*python_running("p2psync.integrations.serving.watchdog"), *command],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=inherited | dict(environment),
                start_new_session=True,
            )
        assert self._watchdog.stdout is not None and self._watchdog.stderr is not None
        self._output = EngineOutput(self._watchdog.stdout, self._watchdog.stderr)

    def check(self, within: float = 0.0) -> None:
        """Raises if the engine has ended, or does in that many seconds: a `UsageError` if its command is to blame."""
        if self._error is None and select.select([self._connection], [], [], within)[0]:
            self._error = self._explain(self._connection.recv(4096, socket.MSG_PEEK).decode() or "was killed")
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def stop(self) -> None:
        """Has the watchdog terminate the engine, and then kills whatever is left of its process group."""
        if self._watchdog.returncode is not None:
            return
        self._error = self._error or EngineError(f"{self._name} was stopped")
        try:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
                select.select([self._connection], [], [], GRACE_SECONDS + 1)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)  # not yet waited for, so the number is still its own
            self._watchdog.wait()
            self._connection.close()

    def _explain(self, ending: str) -> Error:
        """Turns the watchdog's report into an error. The cause comes first, as the trainer gets only its start."""
        text = self._output.recent_text()
        if ending == "has exited with status 2" and (fault := find_bad_argument(text)):
            return UsageError(f"{self._name} refuses its command: {fault}")
        if ending.startswith("cannot be started"):
            return UsageError(f"{self._name} {ending}")
        cause = find_cause(text)
        if cause is None:
            return EngineError(f"{self._name} {ending}: its own output, above, may say why")
        if cause.startswith(_CANNOT_BIND):
            return UsageError(f"{self._name} cannot listen where its command says, so give it another address: {cause}")
        last_traceback = text.rpartition("Traceback (most recent call last)")[2]
        if any(f", in {function}\n" in last_traceback for function in self._command_checks):
            return UsageError(f"{self._name} refuses its command: {cause}")
        return EngineError(f"{cause} ({self._name} {ending})")
