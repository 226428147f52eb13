"""The timeout of a sharded `apply` is for the nodes, and not for a rank that is late to make the call."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import p2psync
from p2psync.ipc import connection
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.ranks import Job

pytestmark = pytest.mark.integrations


def each_arrives_in_its_own_time():
    live = {"a": distribute_tensor(torch.zeros(8), DeviceMesh("cpu", [0, 1]), [Shard(0)])}
    with (
        p2psync.Publisher("trainer", LOOPBACK, linger=0) as publisher,
        p2psync.Subscriber(publisher.invite, "host", LOOPBACK) as subscriber,
    ):
        subscriber.wait(publisher.publish({"a": torch.ones(8)}), PATIENCE)
        lease = subscriber._session.lease

        deadlines = []

        def lease_and_note_deadline(purpose, root, deadline):
            deadlines.append(deadline)
            return lease(purpose, root, deadline)

        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(connection._GRACE_SECONDS + 2)  # as when it saves a checkpoint
        arrived_at = time.monotonic()  # one clock for all processes of a host
        with mock.patch.object(subscriber._session, "lease", lease_and_note_deadline):
            subscriber.apply(live, timeout=0.5)
        return live["a"].full_tensor().tolist(), arrived_at, min(deadlines)


def test_the_wait_for_a_late_rank_is_not_held_against_the_node(tmp_path):
    job = Job(tmp_path, 2)
    try:
        weights, arrivals, deadlines = zip(*job.run(each_arrives_in_its_own_time), strict=True)
    finally:
        job.close()
    assert weights == ([1] * 8, [1] * 8)
    assert min(deadlines) > max(arrivals)  # or only luck would get an answer
