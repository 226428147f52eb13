"""FSDP2 on one NCCL rank, and on two gloo ranks that share the GPU, which NCCL does not allow.

A function whose name starts with `each_` runs on every rank.
"""

import itertools
import os
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import p2psync
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.ranks import Job
from tests.support.weights import bits

BASELINES = ["host", "device"]


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def job(request, device, tmp_path):
    with closing(Job(tmp_path, request.param)) as job:
        if request.param == 1:
            job.run(each_changes_backend, device)
        yield job


def each_changes_backend(device):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # an offline host may have no other
    dist.destroy_process_group()
    with device.in_use():
        dist.init_process_group(device.backend, store=dist.HashStore(), rank=0, world_size=1)


def sharded_model(device, dtype, seed):
    """No number of rows is even, and the last layer has too few for the second rank to get one."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5001, 257), nn.Linear(257, 1025), nn.Tanh(), nn.Linear(1025, 1))
    model.to(device.name, dtype)
    # From the job's own group. Given only ranks, torch would make a NCCL group for a mesh of GPUs.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.name)
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def shards_of(model):
    return {name: tensor.to_local().detach() for name, tensor in model.state_dict().items()}


def as_arrays(state):
    return {name: bits(tensor.cpu().bfloat16()).numpy() for name, tensor in state.items()}


class RankClients:
    """One rank's trainer with fp32 masters, its live bf16 model, and their clients. They last as long as the rank."""

    def __init__(self, device):
        self.trainer = sharded_model(device, torch.float32, seed=0)
        self.model = sharded_model(device, torch.bfloat16, seed=1)
        self.publishers = {
            baseline: p2psync.Publisher("trainer", LOOPBACK, dtype="bfloat16", baseline=baseline, linger=0)
            for baseline in BASELINES
        }
        self.invite = self.publishers["host"].invite
        self.subscriber = p2psync.Subscriber(self.invite, "worker", LOOPBACK)


@cache
def clients_of(device_class):
    return RankClients(device_class())


def edit_shards(device, clients):
    """A step with no collective in it."""
    for shard in shards_of(clients.trainer).values():
        shard += 1e-6 * torch.randn_like(shard)


def train(device, clients):
    tokens = torch.randint(5001, (64,), device=device.name)
    clients.trainer(tokens).square().mean().backward()
    torch.optim.SGD(clients.trainer.parameters(), 1e-3).step()
    clients.trainer.zero_grad()
    with torch.no_grad():
        clients.model(tokens)  # which leaves the root's parameters gathered


def each_syncs_after(step, device, baseline):
    """Returns the invite, and this rank's shards of the trainer and of the live model."""
    with device.in_use():
        clients = clients_of(type(device))
        step(device, clients)
        clients.subscriber.wait(clients.publishers[baseline].publish(clients.trainer), PATIENCE)
        clients.subscriber.apply(clients.model)
        return clients.invite, as_arrays(shards_of(clients.trainer)), as_arrays(shards_of(clients.model))


def joined(shards_of_ranks):
    return {name: np.concatenate([shards[name] for shards in shards_of_ranks]) for name in shards_of_ranks[0]}


def test_shards_reach_a_whole_model_and_a_sharded_one(device, job, nodes):
    whole = None
    # The steps without collectives come first, so that a fault in gloo's own CUDA code is told from one of p2psync's.
    plan = itertools.product([edit_shards, train], BASELINES, range(3))
    for version, (step, baseline, _) in enumerate(plan, 1):
        invites, trained, applied = zip(*job.run(each_syncs_after, step, device, baseline), strict=True)
        whole = whole or nodes.subscriber(invites[0], "whole")
        whole.wait(version, PATIENCE)
        np.testing.assert_equal(as_arrays(whole.state_dict()), joined(trained))
        np.testing.assert_equal(joined(applied), joined(trained))
