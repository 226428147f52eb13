"""The process between `serve` and an engine, which ends the engine even after a `kill -9` of `serve`.

It leads the engine's process group. Its stdin is a socket, which closes when `serve` ends, and which carries back how
the engine ended.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 10.0

_CHECK_SECONDS = 0.1


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the engine would inherit SIG_IGN
    try:
        os.write(sys.stdin.fileno(), _run(sys.argv[2:]).encode())
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # workers that outlive their server still hold its GPUs


def _run(command: list[str]) -> str:
    """Runs the engine until it or `serve` ends. Returns how it ended, as words to follow its name."""
    starter = os.getppid()
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        return f"cannot be started ({error.strerror})"
    while (status := engine.poll()) is None:
        if select.select([sys.stdin], [], [], _CHECK_SECONDS)[0] or os.getppid() != starter:
            engine.terminate()
            with suppress(subprocess.TimeoutExpired):
                engine.wait(GRACE_SECONDS)
            return "was stopped"
    return f"has exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
