"""A job of real gloo ranks that has a node for each host or rank. A function named `each_...` runs on every rank."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import p2psync
from p2psync.client.distributed import gloo
from p2psync.ipc.connection import ask
from p2psync.ipc.requests import GetStatus
from p2psync.ipc.status import NodeStatus
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.weights import Run

SHAPES = {f"layers.{number}.weight": (2048, 1024) for number in range(4)} | {"norm": (1024,), "odd": (1001, 301)}

own = SimpleNamespace(meshes={}, publisher=None)  # of this rank


def state_at(step):
    run = Run(shapes=SHAPES)
    for _ in range(step):
        run.step()
    return run.state()


def by_rows(step):
    return cut_by_rows(state_at(step))


def cut_by_rows(state):
    return {name: cut(tensor, Shard(0)) if tensor.dim() else tensor for name, tensor in state.items()}


def cut(whole, placement):
    return distribute_tensor(whole.clone(), own.mesh, [placement], src_data_rank=None)


def each_makes_groups():
    own.meshes = {size: DeviceMesh("cpu", list(range(size))) for size in (2, 3, 4)}


def each_starts(home, hosts, options):
    own.mesh = own.meshes[len(hosts)]
    options = {"listen": LOOPBACK, "linger": 0, "node_per": "host"} | options
    if dist.get_rank() in options.pop("hidden_ranks", ()):
        options["listen"] = []
    with mock.patch.dict(os.environ, GROUP_RANK=hosts[dist.get_rank()]):
        own.publisher = p2psync.Publisher(
            home.format(host=hosts[dist.get_rank()]), group=own.mesh.get_group(), **options
        )
    return own.publisher.invite


def each_publishes(make, *arguments):
    """Returns the version, or the error, and the bytes that this rank sent to each other rank."""
    weights = make(*arguments)
    sent = [0] * own.mesh.size()
    send = gloo.GlooLinks._send

    def counted(links, rank, data, seconds):
        sent[rank] += len(data)
        send(links, rank, data, seconds)

    with (
        mock.patch.object(gloo.GlooLinks, "_send", counted),
        mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError),
        mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
    ):
        try:
            return own.publisher.publish(weights), sent
        except p2psync.Error as error:
            return words_of(error), sent


def each_calls(name, arguments, options):
    try:
        return getattr(own.publisher, name)(*arguments, **options)
    except p2psync.Error as error:
        return words_of(error)


def words_of(error):
    """Its kind and its text, less the rank on which it arose, which only the other ranks are told."""
    kind = next(kind for kind in type(error).__mro__ if hasattr(p2psync, kind.__name__))
    return f"{kind.__name__}: {re.sub('^on rank [0-9]+: ', '', str(error))}"


def each_tells_private_bytes():
    return own.publisher._publisher._participant._copies.size


def each_closes():
    if own.publisher is not None:
        own.publisher.close()
    own.publisher = None


class Trainer:
    """The test's side of the job. Its methods check that all the ranks get one answer."""

    def __init__(self, job, home):
        self._job = job
        self._ranks = []
        self.home = home

    def start(self, hosts, home=None, **options):
        """`hosts` has a letter for each rank. A `home` may have `{host}` in it, for hosts that share no disk."""
        self.close()
        self._ranks = list(range(len(hosts)))
        self.invite = self._agreed(self.run(each_starts, str(home or self.home), hosts, options))

    def run(self, function, *arguments, ranks=None):
        return self._job.run(function, *arguments, ranks=ranks or self._ranks)

    def try_to_publish(self, make, *arguments):
        results, self.sent = zip(*self.run(each_publishes, make, *arguments), strict=True)
        return self._agreed(results)

    def publish(self, make, *arguments):
        """Publishes what `make` returns on each rank, and returns the version once it is sealed."""
        version = self.try_to_publish(make, *arguments)
        assert isinstance(version, int), version
        self.call("wait", nodes=0, timeout=PATIENCE)
        assert self.status()["version"] == version
        return version

    def call(self, name, *arguments, **options):
        return self._agreed(self.run(each_calls, name, arguments, options))

    def status(self):
        return self._job.run(each_calls, "status", (), {}, ranks=[0])[0]

    def owner_status(self, number):
        return ask(Home(self.home).owner_home(number), GetStatus(), NodeStatus)

    def close(self):
        if self._job.is_in_step:
            self.run(each_closes)

    @staticmethod
    def _agreed(results):
        assert len(set(results)) == 1, results
        return results[0]


def model_bytes():
    return sum(2 * torch.Size(shape).numel() for shape in SHAPES.values())
