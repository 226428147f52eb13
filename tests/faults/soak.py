"""`python -m tests.faults.soak VERSIONS [SEED]`: real processes follow a long run while some of them are killed."""

import os
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import psutil
import torch

import p2psync
from p2psync.ipc.connection import status_if_running
from p2psync.store.home.home import Home
from tests.support.keeping import bytes_in
from tests.support.processes import LOOPBACK, PATIENCE, Nodes, eventually, free_port, is_gone
from tests.support.weights import Run, assert_same, clone

KILL_EVERY = 40  # versions, on average
SAMPLE_EVERY = 10
TRAINER_KILLED_UNTIL = 0.4  # of the run; the rest shows whether its node grows
VICTIMS = ("victim-1", "victim-2")
# Logs and snapshots come and go, so peaks are compared, and each may differ by this much.
SLACK = {"memory": 8 << 20, "disk": 1 << 20, "descriptors": 12}


class Soak:
    def __init__(self, nodes, seed):
        self.nodes = nodes
        self.random = Random(seed)
        self.run = Run(seed)
        self.kills = Counter()
        self.samples = defaultdict(list)
        self.address = f"127.0.0.1:{free_port()}"
        self.publisher = nodes.publisher(listen=self.address)
        self.invite = nodes.folder / "trainer" / "invite"
        self.steady = nodes.subscriber(self.invite, "steady")
        self.model = clone(self.run.state())
        self.commands = {name: self._start(name) for name in ("relay", *VICTIMS)}

    def go(self, versions):
        for number in range(versions):
            version = self.publisher.publish(state := self.run.step(), step=number)
            if self.random.randrange(KILL_EVERY) == 0 or number == 1:
                victims = [*VICTIMS, "trainer"] if number < TRAINER_KILLED_UNTIL * versions else VICTIMS
                if (name := self.random.choice(victims)) == "trainer":
                    version = self._kill_trainer(state)
                else:
                    self._kill_worker(name)
            self.steady.wait(version, PATIENCE)
            assert self.steady.apply(self.model) == version
            assert_same(self.model, state)
            if number >= versions / 2 and number % SAMPLE_EVERY == 0:
                self._sample(late=number >= 3 * versions / 4)
        for name in VICTIMS:
            eventually(lambda name=name: self._status(name))
            reader = self.nodes.subscriber(self.invite, name, listen=None)
            assert reader.wait(version, PATIENCE) == version
            assert_same(reader.state_dict(), state)
        eventually(lambda: self._status("relay").root == self._status("trainer").root)

    def peaks(self):
        """Of the third quarter of the run and of the last, for each process that lived through both."""
        keys = sorted({key[:2] for key in self.samples})
        return {key: (max(self.samples[*key, False]), max(self.samples[*key, True])) for key in keys}

    def _start(self, name):
        command = "relay" if name == "relay" else "join"
        with open(self.nodes.folder / f"{name}.out", "a") as out:
            return self.nodes.start(command, self.invite, "--home", name, "--listen", LOOPBACK, stdout=out, stderr=out)

    def _status(self, name):
        return status_if_running(Home(self.nodes.folder / name))

    def _kill_node(self, name):
        pid = eventually(lambda: self._status(name)).pid
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_gone(pid))
        self.kills[name] += 1

    def _kill_worker(self, name):
        self._kill_node(name)
        self.commands[name].kill()
        self.commands[name].wait()
        self.commands[name] = self._start(name)

    def _kill_trainer(self, state):
        self._kill_node("trainer")
        with suppress(p2psync.NodeError):
            self.publisher.close()
        self.publisher = self.nodes.publisher(listen=self.address)
        return self.publisher.publish(state)

    def _sample(self, late):
        processes = {name: psutil.Process(self._status(name).pid) for name in ("trainer", "steady", "relay")}
        for name, process in (processes | {"clients": psutil.Process()}).items():
            self.samples[name, "memory", late].append(process.memory_info().rss)
            self.samples[name, "descriptors", late].append(process.num_fds())
        for name in (*processes, *VICTIMS):
            home = self.nodes.folder / name
            self.samples[name, "disk", late].append(bytes_in(home) + (home / "node.log").stat().st_size)


def main(versions, seed=0):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, closing(Nodes(Path(folder))) as nodes:
        soak = Soak(nodes, seed)
        soak.go(versions)
    print(f"{versions} versions, identical at the end; kills: {dict(soak.kills)}")
    grown = []
    for (name, measure), (before, after) in soak.peaks().items():
        print(f"{name:9} {measure:12} {before:12,} then {after:12,}")
        if after > before + SLACK[measure]:
            grown.append(f"{name}'s {measure}")
    return f"not flat: {', '.join(grown)}" if grown else None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
