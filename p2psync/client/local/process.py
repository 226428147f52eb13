"""Starting and stopping a node process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import NoneType

import msgspec

from p2psync.client.local.node_log import NodeLogForwarder
from p2psync.ipc.connection import NodeGoneError, open_reply
from p2psync.ipc.fork_safety import kept_from_children
from p2psync.ipc.framing import LENGTH_PREFIX
from p2psync.options.node_settings import Settings
from p2psync.store.home.home import Home

_STOP_SECONDS = 5.0
_EXIT_SECONDS = 2.0


def python_running(module: str) -> list[str]:
    """Return a command that calls a module's `main`, in this very copy of p2psync and never from the working folder."""
    program = f"import sys; sys.path.insert(0, sys.argv[1]); from {module} import main; main()"
    return [sys.executable, "-P", "-c", program, str(Path(__file__).parents[3])]


class NodeProcess:
    """A node that runs as a child of this process. `Session` starts and stops it.

    The node reads its settings from its stdin, and says on its stdout whether it has started. It stops by itself when
    its stdin closes, and so does not outlive this process.
    """

    def __init__(self, home: Home, settings: Settings) -> None:
        """Start the node, and return once it answers."""
        appending = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with open(os.open(home / "node.log", appending, 0o600), "ab") as log, kept_from_children() as kept:
            self._log = NodeLogForwarder()
            # A session of its own keeps Ctrl-C away from it: its client decides what is finished first.
            with self._log.pipe as pipe:
                self._process = subprocess.Popen(
                    [*python_running("p2psync.node.main"), str(pipe.fileno()), str(home)],  # the home is for `ps`
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[pipe.fileno()],
                    start_new_session=True,
                    bufsize=0,
                )
            assert self._process.stdin is not None and self._process.stdout is not None
            kept.add(self._process.stdin)
        try:
            with self._process.stdout as replies:
                with suppress(BrokenPipeError):
                    self._process.stdin.write(msgspec.json.encode(settings) + b"\n")
                reply = replies.read()
            if not reply:
                raise NodeGoneError(home, self.exit_status())
            open_reply(reply[LENGTH_PREFIX.size :], NoneType)
        except BaseException:
            self.stop()
            raise

    def exit_status(self) -> int | None:
        """Return the exit status of a node that no longer answers. Its sockets close a moment before it has one."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.terminate()
        self.resume()  # a suspended process takes no signal but SIGKILL
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._log.drain()
