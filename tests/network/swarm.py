"""Real commands on a lab's hosts, and the weights that they must end up with."""

import os
import sys

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

import p2psync
from p2psync.ipc.connection import status_if_running
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from simulations.netlab.link import Nat
from tests.support.processes import PATIENCE, eventually

PORT = 4001
EVERYWHERE = f"0.0.0.0:{PORT}"
STRICT = Nat(keeps_ports=False)  # no hole can be punched, so data must go by way of a reachable node


class Node:
    def __init__(self, host, folder, *arguments):
        self.host = host
        self.folder = folder
        self.home = folder / "home"
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "p2psync", *arguments, "--home", self.home]
        self.process = host.start(command, folder / "output")

    def status(self):
        """Waits for the node to start."""

        def answer():
            self.check_running()
            return status_if_running(Home(self.home))

        return msgspec.to_builtins(eventually(answer))

    def check_running(self):
        assert self.process.poll() is None, self.output()

    def output(self):
        return "".join(path.read_text() for path in (self.folder / "output", self.home / "node.log") if path.exists())

    def neighbour(self, other):
        """Its entry for the other in `peers`, if they are connected."""
        wanted = other.status()["id"]
        return next((peer for peer in self.status()["peers"] if peer["id"] == wanted), None)

    def written(self):
        """The version under --out."""
        self.check_running()
        current = self.folder / "out" / "current"
        return int(os.readlink(current).removeprefix("version-")) if current.is_symlink() else 0

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)


class Swarm:
    def __init__(self, folder):
        self.folder = folder
        self.invite = folder / "trainer" / "home" / "invite"
        self.model_bytes = 2_000_000
        self._nodes = []
        self._publisher = None
        self._versions = []
        self._random = np.random.default_rng(0)

    def init(self, host, address):
        command = Node(host, self.folder / "trainer", "init", "--address", address)
        assert command.process.wait(PATIENCE) == 0, command.output()

    def trainer(self, host, *flags):
        """Starts with version 1."""
        node = self._start(host, "trainer", "publish", self.next_checkpoint(1.0), *flags)
        eventually(lambda: node.status()["version"] == 1)
        self._publisher = p2psync.Publisher(node.home, listen=[])  # attaches to that node
        return node

    def worker(self, host, *flags):
        name = f"worker-{len(self._nodes)}"
        return self._start(host, name, "join", self.invite, "--out", self.folder / name / "out", *flags)

    def relay(self, host, *flags):
        return self._start(host, f"relay-{len(self._nodes)}", "relay", self.invite, *flags)

    def server(self, host, *flags):
        return self._start(host, f"server-{len(self._nodes)}", "serve", self.invite, *flags)

    def invite_addresses(self):
        return [(address.host, address.port) for address in Invite.decode(self.invite.read_text()).addresses]

    def next_checkpoint(self, share):
        """In which this share of the weights has new, random bits."""
        bits = self._random.integers(0, 1 << 16, (4, self.model_bytes // 8), np.uint16)
        if self._versions:
            bits = np.where(self._random.random(bits.shape) < share, bits, self._versions[-1])
        self._versions.append(bits)
        save_file(_tensors(bits), path := self.folder / "checkpoint.safetensors")
        return path

    def publish(self, share=0.05):
        version = self._publisher.publish(self.next_checkpoint(share))
        assert version == len(self._versions)
        return version

    def assert_holds(self, worker, version):
        written = load_file(worker.folder / "out" / "current" / "model.safetensors")
        assert _bits(written) == _bits(_tensors(self._versions[version - 1]))

    def converge(self, *workers):
        """Each worker must come to write the last version, bit for bit."""
        version = len(self._versions)
        for worker in workers:
            eventually(lambda worker=worker: worker.written() == version)
            self.assert_holds(worker, version)

    def follow(self, *workers, versions=3):
        """The same for the last version and for several more."""
        self.converge(*workers)
        for _ in range(versions):
            self.publish()
            self.converge(*workers)

    def close(self):
        """pytest shows what is printed here if the test failed."""
        for node in self._nodes:
            print(f"{node.folder.name} on {node.host.address}: {status_if_running(Home(node.home))}\n{node.output()}")
        if self._publisher is not None:
            self._publisher.close()

    def _start(self, host, name, *arguments):
        self._nodes.append(node := Node(host, self.folder / name, *arguments))
        return node


def _tensors(bits):
    return {f"layer{number}": row.view(np.float16) for number, row in enumerate(bits)}


def _bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}
