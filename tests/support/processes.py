"""Real nodes and commands, all on loopback."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import p2psync
from p2psync.protocol.invite import Invite

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE = 90


def eventually(check):
    """The first true result. The limit only ends a test that has already failed."""
    give_up_at = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < give_up_at, "it never happened"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def without_addresses(invite):
    return Invite.decode(invite).with_addresses([]).encode()


class Nodes:
    """Starts clients and commands under one folder, and ends whatever a test leaves running."""

    def __init__(self, folder):
        self.folder = folder
        self._clients = []
        self._commands = []

    def keep(self, client):
        self._clients.append(client)
        return client

    def publisher(self, name="trainer", listen=LOOPBACK, **options):
        return self.keep(p2psync.Publisher(self.folder / name, listen, **{"linger": 0} | options))

    def subscriber(self, invite, name="worker", listen=LOOPBACK, **options):
        return self.keep(p2psync.Subscriber(invite, self.folder / name, listen, **options))

    def subscribers(self, invite, count, **options):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda number: self.subscriber(invite, f"worker-{number}", **options), range(count)))

    def start(self, *arguments, program=("-m", "p2psync"), **options):
        command = [sys.executable, *program, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._commands.append(process := subprocess.Popen(command, cwd=self.folder, **pipes | options))
        return process

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=2 * PATIENCE)
        assert process.returncode == status, err
        assert "Traceback" not in err
        return out, err

    def fails(self, *arguments):
        """The one line of a command that must fail."""
        errors = [line for line in self.run(*arguments, status=1)[1].splitlines() if "still trying" not in line]
        assert len(errors) == 1, errors
        return errors[0]

    def close(self):
        for process in self._commands:
            if process.poll() is None:
                process.terminate()
            with process:
                process.wait()
        for client in reversed(self._clients):
            client.close()


def read_until(process, text):
    for line in process.stdout:
        if text in line:
            return line
    raise AssertionError(f"the command ended without {text!r}: {process.stderr.read()}")
