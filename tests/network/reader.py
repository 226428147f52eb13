"""Somebody who types a page of the manual, line by line, on the hosts that its comments name."""

import os
import re
import shlex
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from p2psync.ipc.connection import status_if_running
from p2psync.store.home.home import Home
from simulations.netlab.link import Nat
from tests.support.manual import p2psync_words, shell_lines
from tests.support.models import nudge, save_tiny, tiny_model
from tests.support.processes import PATIENCE, eventually
from tests.support.weights import assert_same

VERSIONS = 3

_HOST = re.compile(r"# (\w+\.example)(, behind NAT)?")
_FORWARDED = Nat(forwards=((14001, 4001),))
# Each host's files are in a folder of its name.
_SCP = """#!/bin/sh
place() { case "$1" in *:*) echo "../${1%%:*}/${1#*:}";; *) echo "$1";; esac; }
cp "$(place "$1")" "$(place "$2")"
"""


class Reader:
    """Every host starts with `start/`, and with `checkpoints/` of the steps after it."""

    def __init__(self, lab, folder):
        self._lab = lab
        self._folder = folder
        self._hosts = {}
        self._running = {}
        (folder / "bin").mkdir()
        (folder / "bin/scp").write_text(_SCP)
        (folder / "bin/scp").chmod(0o755)
        self._path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        model = tiny_model(dtype=torch.bfloat16)
        save_tiny(folder / "start", model)
        for step in range(1, VERSIONS + 1):
            save_tiny(folder / f"checkpoints/checkpoint-{step}", nudge(model, step))
        self.host = "trainer.example"
        self.outputs = {}

    def follow(self, page, keep=lambda line: True, placeholders=None):
        for line in shell_lines(page):
            if named := _HOST.match(line):
                self.host = named[1]
                self._host(is_behind_nat=bool(named[2]))
            elif not line.startswith("#") and keep(line):
                for placeholder, real in (placeholders or {}).items():
                    line = line.replace(placeholder, real)
                self.type(line)

    def type(self, line, status=0):
        """A command that runs a node is left running once that has settled, as in a terminal of its own."""
        log = self._folder / f"output-{len(list(self._folder.glob('output-*')))}"
        words = p2psync_words(line) or [""]
        home = Home(self.place() / words[words.index("--home") + 1]) if "--home" in words else None
        is_node = words[0] in ("publish", "join", "relay", "serve", "rollback") and "--until" not in words
        stays = is_node and status_if_running(home) is None
        script = f"cd {shlex.quote(str(self.place()))} && export PATH={shlex.quote(self._path)} && exec env {line}"
        process = self._host().start(["sh", "-c", script], log)
        if stays:
            self._running[home.path] = process
            eventually(lambda: process.poll() is not None or _has_settled(home, words))
            assert process.poll() is None, f"{line}\n{log.read_text()}"
        else:
            assert process.wait(3 * PATIENCE) == status, f"{line}\n{log.read_text()}"
        self.outputs[line] = log.read_text()
        return self.outputs[line]

    def stop(self, home):
        process = self._running.pop((self.place() / home).resolve())
        process.terminate()
        assert process.wait(PATIENCE) == 0

    def close(self):
        for process in self._running.values():
            process.terminate()
        for process in self._running.values():
            process.wait(PATIENCE)

    def place(self, host=None):
        folder = self._folder / (host or self.host)
        if not folder.exists():
            folder.mkdir()
            for name in ("start", "checkpoints"):
                (folder / name).symlink_to(self._folder / name)
        return folder

    def assert_holds(self, checkpoint, step=VERSIONS, host=None):
        expected = load_file(self._folder / f"checkpoints/checkpoint-{step}/model.safetensors")
        assert_same(load_file(self.place(host) / checkpoint / "model.safetensors"), expected)

    def assert_follows(self, host=None, version=VERSIONS, step=VERSIONS):
        current = self.place(host) / "weights/current"
        eventually(lambda: current.is_symlink() and os.readlink(current) == f"version-{version}")
        self.assert_holds("weights/current", step, host)

    def _host(self, is_behind_nat=False):
        if self.host not in self._hosts:
            self._hosts[self.host] = self._lab.add_host(nat=_FORWARDED if is_behind_nat else None, dns_name=self.host)
        return self._hosts[self.host]


def _has_settled(home, words):
    status = status_if_running(home)
    return status is not None and status.version >= (VERSIONS if "--watch" in words or words[0] == "join" else 0)
