"""Publishers and subscribers on real gloo ranks. One job of four is shared, and its subgroups have two and three.

A function whose name starts with `each_` runs on every rank of a group.
"""

import os
import re
import signal
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import p2psync
from p2psync.client.distributed import gloo, shard_changes
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.codec.rows import COUNT, WIDTH
from p2psync.store.home.home import Home
from p2psync.tensors import device
from p2psync.tensors.writing import batch_writer
from p2psync.tensors.writing.backends import backend_for
from tests.support.device_watch import DeviceWatch
from tests.support.processes import LOOPBACK, PATIENCE, eventually, is_gone
from tests.support.ranks import SharedJob
from tests.support.weights import assert_same

pytestmark = pytest.mark.integrations

MEMBERS = {2: [2, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}  # the pair's first rank is not the job's
MESHES = {}
PAGE = Path(__file__).parents[2] / "docs" / "integrations" / "distributed.md"


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    with closing(SharedJob(tmp_path_factory, each_makes_meshes)) as shared:
        yield shared


@pytest.fixture
def run(shared_job):
    job = shared_job.in_step()
    return lambda size, function, *arguments: job.run(function, *arguments, ranks=MEMBERS[size])


def each_makes_meshes():
    MESHES.update({size: DeviceMesh("cpu", members) for size, members in MEMBERS.items()})
    MESHES["grid"] = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))


class Team:
    """One rank's view of a group and its publisher."""

    def __init__(self, size):
        self.size = size
        self.mesh = MESHES[size]
        self.group = self.mesh.get_group()
        self.rank = MEMBERS[size].index(dist.get_rank())
        self.home = f"trainer-{size}"
        self.start()

    def start(self, **options):
        group = None if self.size == 4 else self.group
        self.publisher = p2psync.Publisher(self.home, LOOPBACK, dtype="bfloat16", linger=0, group=group, **options)

    def barrier(self):
        dist.barrier(self.group)

    def publish(self, weights):
        """Returns the sizes of the messages that this rank sent."""
        sent = []
        send = gloo.GlooLinks._send

        def counted(links, rank, data, seconds):
            sent.append(len(data))
            send(links, rank, data, seconds)

        with (
            mock.patch.object(gloo.GlooLinks, "_send", counted),
            mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError),
            mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
        ):
            before = self.publisher.version
            assert self.publisher.publish(weights) == self.publisher.version == before + 1
        return sent

    def check(self, whole):
        """The root is that of these plain weights, published by one process."""
        self.publisher.wait(nodes=0, timeout=PATIENCE)
        status = self.publisher.status()
        assert status["version"] == self.publisher.version
        if dist.get_rank() == 2:  # which is in every group
            alone().publish(whole)
            alone().wait(nodes=0, timeout=PATIENCE)
            assert status["root"] == alone().status()["root"]

    def cut(self, whole, placement):
        return distribute_tensor(whole.clone(), self.mesh, [placement], src_data_rank=None)


team_of = cache(Team)


@cache
def alone():
    return p2psync.Publisher("alone", LOOPBACK, dtype="bfloat16", linger=0, distributed=False)


class Net(nn.Module):
    """No size divides by three, and `gate` has too few rows for every rank to get one."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(1001, 65)
        self.head = nn.Linear(65, 1001, bias=False)
        self.block = nn.Sequential(nn.Linear(65, 128), nn.Tanh(), nn.Linear(128, 65))
        self.gate = nn.Linear(65, 1)
        self.same_gate = nn.Linear(65, 1)
        self.head.weight = self.embed.weight
        self.same_gate.weight = self.gate.weight
        self.register_buffer("scale", torch.rand(65))

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        return self.head(hidden) * (self.gate(hidden) + self.same_gate(hidden))


def sharded(model, mesh, **options):
    fully_shard(model.block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def on_a_grid(model, kind):
    grid = MESHES["grid"]
    if kind == "hybrid":
        return sharded(model, grid)
    parallelize_module(model.block, grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return sharded(model, grid["outer"])


def whole_state(model):
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}


def gathered(model):
    plain = Net()
    plain.load_state_dict(whole_state(model))
    return plain


def train_step(model):
    tokens = torch.randint(1001, (4, 8), generator=torch.Generator().manual_seed(dist.get_rank()))
    model.zero_grad()
    model(tokens).float().square().mean().backward()
    torch.optim.Adam(model.parameters(), 2e-6, foreach=False).step()


def nudged(whole, seed):
    chosen = torch.rand(whole.shape, generator=torch.Generator().manual_seed(seed)) < 0.01
    return torch.where(chosen, whole + 1, whole)


def each_trains_with_ddp():
    team = team_of(2)
    model = Net()
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=team.group)
    for _ in range(2):
        train_step(wrapped)
        ours = gathered(model)
        if team.rank:
            model.scale += 1  # buffers drift apart between forwards
        sent = team.publish(wrapped)
        assert team.rank == 0 or sum(sent) < 1000
        team.check(ours)
    publisher = team.publisher
    return publisher.invite, publisher.position, publisher.addresses, publisher.lag(), publisher.status()["pid"]


def test_ddp_publishes_the_first_ranks_replica_through_one_node(run):
    first, second = run(2, each_trains_with_ddp)
    assert first == second


def each_trains_with_fsdp(size, kind):
    team = team_of(size)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = on_a_grid(Net(), kind) if kind else sharded(Net(), team.mesh, mp_policy=policy)
    totals = []
    for _ in range(3):
        train_step(model)
        with torch.no_grad():
            model(torch.zeros(1, 2, dtype=torch.long))
        assert not isinstance(model.embed.weight, DTensor)
        totals.append(sum(team.publish(model)))
        team.check(gathered(model))
    return totals


@pytest.mark.parametrize(("size", "kind"), [(2, None), (3, None), (4, "hybrid"), (4, "tensor parallel")])
def test_fsdp_has_the_root_of_the_gathered_model_and_sends_only_changes(run, size, kind):
    _, second, *others = run(size, each_trains_with_fsdp, size, kind)
    assert max(second[1:]) < second[0] / 4
    if kind == "hybrid":
        assert all(sent < 1000 for replica in others for sent in replica)


def odd_tensors():
    torch.manual_seed(1)
    return {
        "rows": (torch.randn(7001, 1801), Shard(0)),  # several slabs, with words that two shards share
        "columns": (torch.randn(4801, 1001), Shard(1)),
        "middle": (torch.randn(5, 7, 3), Shard(1)),
        "bytes": (torch.randint(100, (50, 7), dtype=torch.uint8), Shard(1)),
        "longs": (torch.arange(1000), Shard(0)),
        "replicated": (torch.randn(9), Replicate()),
        "empty": (torch.randn(0, 4), Shard(0)),
    }


def each_publishes_odd_shards():
    team = team_of(3)
    given = odd_tensors()
    sent = []
    whole = {name: tensor for name, (tensor, _) in given.items()}
    for step, form in enumerate([dict, lambda state: iter(state.items()), dict]):
        whole = {name: nudged(tensor, step) for name, tensor in whole.items()}
        if step == 2:
            whole["columns"][:, -300:] += 1  # one shard goes whole, and the others as changes
        sent.append(team.publish(form({name: team.cut(whole[name], given[name][1]) for name in whole})))
        team.check(whole)
    return sent


def test_any_axis_and_dtype_streams_in_bounded_pieces(run):
    for first, second, _ in run(3, each_publishes_odd_shards)[1:]:
        assert max(first) < shard_changes.SLAB_BYTES + (1 << 20) < sum(first)
        assert sum(second) < sum(first) / 25


@contextmanager
def shards_on(place, team):
    """Has the team compare on the CPU as usual, or on the device path with this baseline."""
    if place == "cpu":
        yield
        return
    team.publisher.close()
    team.start(baseline=place)
    with mock.patch.object(device, "is_on_device", return_value=True):
        yield


def each_compares_on_its_device(baseline):
    team = team_of(2)
    generator = torch.Generator().manual_seed(3)
    whole = {f"layers.{number}": torch.randn(101, 99, generator=generator) for number in range(100)}
    with shards_on(baseline, team):
        for step in range(3):
            whole = {name: nudged(tensor, step) for name, tensor in whole.items()}
            shards = {name: team.cut(tensor, Shard(0)) for name, tensor in whole.items()}
            with (
                mock.patch.object(device, "Download", wraps=device.Download) as downloads,
                mock.patch.object(device, "queue_copy", wraps=device.queue_copy) as copies,
                mock.patch.object(team.publisher._publisher._copies._baseline, "compare", watching(team)) as compare,
            ):
                team.publish(shards)
            team.check(whole)
    down = sum(call.args[0].nbytes for call in downloads.call_args_list)
    up = sum(call.args[0].nbytes for call in copies.call_args_list) - down
    size = sum(shard.to_local().numel() * 2 for shard in shards.values())
    return down / size, up / size, len(compare.watch.waits)


def watching(team):
    """Returns the shards' `compare` under a watch, which would count gloo's messages too if it were over all."""
    real = team.publisher._publisher._copies._baseline.compare

    def compare(*arguments):
        with DeviceWatch() as compare.watch:
            return list(real(*arguments))

    return compare


@pytest.mark.parametrize("baseline", ["host", "device"])
def test_shards_are_compared_on_their_device_and_only_changes_reach_the_host(run, baseline):
    for down, up, waits in run(2, each_compares_on_its_device, baseline):
        assert 0 < down < 0.1
        assert up == pytest.approx(1 if baseline == "host" else 0, abs=0.01)
        assert waits == 2


def each_loses_its_copies(cause, place):
    with shards_on(place, team_of(2)):
        return lose_copies(cause)


def lose_copies(cause):
    team = team_of(2)
    whole = {name: torch.randn(401, 99, generator=torch.Generator().manual_seed(2)) for name in "ab"}

    def step(seed, placement=Shard(0)):  # noqa: B008
        whole.update({name: nudged(tensor, seed) for name, tensor in whole.items()})
        sent = team.publish(
            {name: team.cut(tensor, Shard(0) if name == "a" else placement) for name, tensor in whole.items()}
        )
        team.check(whole)
        return round(sum(sent) / (200 * 99 * 2))  # how many shards went in full

    step(0)
    if cause == "restart":
        team.publisher.close()
        team.start()
    elif cause == "damage" and team.rank:
        team.publisher._publisher._copies.by_name["b"].content[5] ^= 1
    elif cause == "another publisher":
        if team.rank == 0:
            with p2psync.Publisher(team.home, LOOPBACK, distributed=False) as other:
                other.publish({name: (tensor + 1).bfloat16() for name, tensor in whole.items()})
        position = team.publisher.position._replace(version=team.publisher.version + 1)
        team.publisher._publisher.position = position
        if team.rank == 0:
            team.publisher._publisher._local.position = position
    elif cause == "table":
        whole["c"] = whole["a"] + 1
    placement = Shard(1) if cause == "resharding" else Shard(0)
    return step(1, placement), step(2, placement)


@pytest.mark.parametrize(
    ("cause", "in_full"), [("restart", 2), ("damage", 1), ("another publisher", 2), ("table", 1), ("resharding", 1)]
)
@pytest.mark.parametrize("place", ["cpu", "device"])
def test_a_copy_that_is_not_the_nodes_version_goes_in_full_once(run, cause, in_full, place):
    assert run(2, each_loses_its_copies, cause, place)[1] == (in_full, 0)


def each_fails(fault, culprit):
    team = team_of(3)
    whole = {name: torch.randn(50, 9, generator=torch.Generator().manual_seed(3)) for name in "ab"}
    team.publish({name: team.cut(tensor, Shard(0)) for name, tensor in whole.items()})
    whole = {name: nudged(tensor, 1) for name, tensor in whole.items()}
    good = {name: team.cut(tensor, Shard(0)) for name, tensor in whole.items()}

    def pairs(is_raising):
        yield "a", good["a"]
        if is_raising:
            raise KeyError("no such layer")
        yield "b", good["b"]

    publish = team.publisher.publish
    before = team.publisher.version
    wrong = {
        "iterator": lambda: publish(pairs(True)),
        "short iterator": lambda: publish(iter([("a", good["a"])])),
        "tensor": lambda: publish(good | {"b": torch.empty(3, device="meta")}),
        "names": lambda: publish({"a": good["a"], "c": good["b"]}),
        "partial": lambda: publish(good | {"b": DTensor.from_local(whole["b"], team.mesh, [Partial()])}),
        "axis": lambda: publish(good | {"b": team.cut(whole["b"], Shard(1))}),
        "call": lambda: team.publisher.wait(nodes=0),
        "step": lambda: publish(good, step=-1),
    }
    right = pairs(False) if "iterator" in fault else good
    with pytest.raises((p2psync.Error, KeyError)) as caught:
        wrong[fault]() if team.rank == culprit else publish(right)
    team.publisher.wait(nodes=0, timeout=PATIENCE)
    assert team.publisher.version == team.publisher.status()["reserved"] == before
    team.publish(good)
    team.check(whole)
    return isinstance(caught.value, KeyError), str(caught.value)


@pytest.mark.parametrize(
    ("fault", "culprit", "words"),
    [
        ("iterator", 0, "no such layer"),
        ("iterator", 2, "no such layer"),
        ("short iterator", 0, "'b' is missing on rank 0"),
        ("tensor", 1, "meta device"),
        ("names", 2, "'b' is BF16 [50, 9] on rank 0, and missing on rank 2"),
        ("partial", 1, "redistribute it"),
        ("axis", 1, "do not make up 'b'"),
        ("call", 1, "rank 0 called publish, and rank 1 wait"),
        ("step", 0, "step must be"),
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_the_next_publish_works(run, fault, culprit, words):
    for rank, (is_own, message) in enumerate(run(3, each_fails, fault, culprit)):
        assert words in message
        assert is_own == (fault == "iterator" and rank == culprit)


def each_loses_the_node_then_a_rank():
    team = team_of(2)
    weights = {"a": team.cut(torch.ones(9), Shard(0))}
    with pytest.raises(p2psync.WaitTimeoutError, match="of the 5 nodes"):
        team.publisher.wait(nodes=5, timeout=0)
    with pytest.raises(p2psync.NetworkError):
        p2psync.Publisher("unused", "not an address", group=team.group)
    with pytest.raises(p2psync.UsageError, match="dtype must be"):
        p2psync.Publisher("unused", LOOPBACK, dtype="int3" if team.rank else None, group=team.group)
    if dist.get_rank() == 2:
        with pytest.raises(p2psync.UsageError, match="sharded over other ranks"):
            alone().publish(weights)
    if team.rank == 0:
        os.kill(pid := team.publisher.status()["pid"], signal.SIGKILL)
        eventually(lambda: is_gone(pid))
    with pytest.raises(p2psync.NodeError, match="has stopped"):
        team.publisher.publish(weights)
    if team.rank == 0:
        with pytest.raises(p2psync.NetworkError, match="link to rank 3 is lost"):
            team.publisher.publish(weights)
    team.publisher.close()
    with pytest.raises(p2psync.UsageError, match="closed"):
        team.publisher.publish(weights)
    team.start()
    team.publish(weights)
    team.check({"a": torch.ones(9)})


def test_a_dead_node_or_a_rank_that_left_is_an_error_on_the_rest(run):
    run(2, each_loses_the_node_then_a_rank)


def each_is_left_by_one(leaver):
    team = team_of(4)
    if team.rank != leaver:
        with pytest.raises(p2psync.NetworkError, match="is lost"):
            team.publisher.publish({"a": torch.ones(3)})
    else:
        team.publisher.close()
    team.barrier()  # so nobody was released by a neighbour's closing
    team.publisher.close()
    team.start()


@pytest.mark.parametrize("leaver", [0, 2])
def test_no_rank_hangs_when_one_of_many_leaves(run, leaver):
    run(4, each_is_left_by_one, leaver)


def subscriber_of(team, home):
    return p2psync.Subscriber(team.publisher.invite, home, LOOPBACK)


def each_generates():
    team = team_of(2)
    asked = []
    team.publish({"a": torch.ones(3)})

    def echo(request, asker):
        asked.extend(request.prompts)
        return [p2psync.Rollout([0], [seed], [-1.0], each.text, "stop", position) for each, seed in request.samples()]

    with subscriber_of(team, "echo") as subscriber:
        position = team.publisher.position
        subscriber.wait(position.version, PATIENCE)
        if team.rank == 0:
            EngineSession(Home("echo"), True, echo).serves(position)
        assert team.publisher.wait(nodes=1, timeout=PATIENCE, serving=True) == 1
        assert team.publisher.lag(serving=True) == {subscriber.status()["id"]: 0}
        own = team.publisher.generate([f"rank {team.rank}"] * (1 + team.rank), n=2, seed=10)
        same = team.publisher.generate(["same"], seed=5)
        with pytest.raises(p2psync.UsageError, match="same max_lag and sampling"):
            team.publisher.generate(["same"], n=1 + team.rank)
        alone = team.publisher.submit(["alone"], seed=7).result(PATIENCE) if team.rank else []
        dist.new_group([0, 1], backend="gloo")  # for which the first rank waits in the store meanwhile
        team.barrier()
    return [(each.text, *each.completion_ids) for each in own + same + alone], len(asked)


def test_each_rank_gets_the_rollouts_of_its_own_prompts(run):
    (first, asked), (second, _) = run(2, each_generates)
    assert first == [("rank 0", 10), ("rank 0", 11), ("same", 5)]
    assert second == [("rank 1", 10), ("rank 1", 11), ("rank 1", 12), ("rank 1", 13), ("same", 5), ("alone", 7)]
    assert asked == 5


@cache
def shared_subscriber():
    return subscriber_of(team_of(4), "host")


@contextmanager
def counting_copies():
    """The bytes that are written to shards whole, and not as changes."""
    sizes = []

    def counted(route, live, extents, steps):
        sizes.extend(int(step[step[:, WIDTH] == 0, COUNT].sum()) for step in steps)
        return backend_for(route, live, extents, steps)

    with mock.patch.object(batch_writer, "backend_for", counted):
        yield sizes


def each_fills_a_sharded_model(kind, is_on_device):
    team = team_of(4)
    subscriber = shared_subscriber()
    trained = sharded(Net(), team.mesh)
    served = Net(seed=1)
    for parameter in served.parameters():
        parameter.data = parameter.data.bfloat16()
    served = on_a_grid(served, kind)
    tokens = torch.arange(6)[None]
    copied = []
    for step in range(4):
        train_step(trained)
        team.publish(trained)
        subscriber.wait(team.publisher.version, PATIENCE)
        if step == 2 and team.rank == 1:
            served.state_dict()["block.2.weight"].to_local()[0, 0] += 1
        with counting_copies() as sizes, mock.patch.object(device, "is_on_device", return_value=is_on_device):
            assert subscriber.apply(served) == team.publisher.version
        copied.append(sum(sizes))
        expected = {name: each if name == "scale" else each.bfloat16() for name, each in whole_state(trained).items()}
        assert_same(whole_state(served), expected)
        with torch.no_grad():
            served(tokens)  # which leaves the root gathered
        assert torch.equal(served.embed.weight, expected["embed.weight"])
    return subscriber.status()["pid"], copied


@pytest.mark.parametrize(("kind", "is_on_device"), [("hybrid", False), ("tensor parallel", False), ("hybrid", True)])
def test_apply_fills_another_sharding_sparsely_and_mends_it(run, kind, is_on_device):
    results = run(4, each_fills_a_sharded_model, kind, is_on_device)
    assert len({pid for pid, _ in results}) == 1
    for rank, (_, (first, second, third, fourth)) in enumerate(results):
        assert max(second, fourth) < 1000 < first
        assert (1000 < third < first / 4) if rank == 1 else third < 1000


def each_fills_odd_shards():
    team = team_of(4)
    subscriber = shared_subscriber()
    given = odd_tensors()
    whole = {name: each.bfloat16() if each.is_floating_point() else each for name, (each, _) in given.items()}
    live = {name: team.cut(torch.zeros_like(each), Shard(each.dim() - 1)) for name, each in whole.items()}
    for step in range(3):
        for skipped in range(2):
            whole = {name: nudged(tensor, 2 * step + skipped) for name, tensor in whole.items()}
            whole["rows"][: 400 * step] *= -1  # whole segments
            team.publish(whole)
        subscriber.wait(team.publisher.version, PATIENCE)
        before = live["rows"]._version
        with mock.patch.object(gloo.GlooLinks, "_send", side_effect=AssertionError):
            assert subscriber.apply(live, distributed=False) == team.publisher.version
        assert live["rows"]._version > before
        assert_same(whole_state(live), whole)
    misfit = live | {"longs": team.cut(torch.arange(999), Shard(0))}
    with pytest.raises(p2psync.MismatchError, match="'longs' is I64"):
        subscriber.apply(misfit if team.rank == 3 else live)


def test_a_rank_fills_its_shards_alone_and_a_misfit_raises_on_all(run):
    run(4, each_fills_odd_shards)


def reported(subscriber):
    return subscriber.applied.version, subscriber.status()["serving"]


def each_catches_up():
    team = team_of(2)
    live = {"a": team.cut(torch.zeros(9, dtype=torch.bfloat16), Shard(0))}
    with subscriber_of(team, f"host-{team.rank}") as subscriber:
        subscriber.wait(old := team.publisher.publish({"a": torch.ones(9)}), PATIENCE)
        assert subscriber.apply(live) == old
        # A lease keeps this host's node at the old version, as a slow link would.
        lease = subscriber._session.lease()
        held = lease.__enter__() if team.rank else None
        team.barrier()
        new = team.publisher.publish({"a": torch.full([9], 2.0)})
        if team.rank == 0:
            subscriber.wait(new, PATIENCE)
        else:
            stale = mock.patch.object(subscriber._session, "lease", return_value=nullcontext(held))
            stale.start()
        with pytest.raises(p2psync.WaitTimeoutError, match=f"hold version.* {new}"):
            subscriber.apply(live, timeout=0.5)
        assert live["a"].to_local()[0] == 2 - team.rank and old < new
        assert reported(subscriber) == (old, old)
        if team.rank:
            fill = subscriber._fill

            def fill_then_let_go(*arguments):
                subscriber._fill = fill
                position = fill(*arguments)
                stale.stop()
                lease.__exit__(None, None, None)
                return position

            subscriber._fill = fill_then_let_go
        assert subscriber.apply(live, timeout=PATIENCE) == new
        assert live["a"].full_tensor().tolist() == [2] * 9
        eventually(lambda: reported(subscriber) == (new, new))


def test_ranks_on_two_hosts_end_on_one_version_and_report_none_that_a_rank_lacks(run):
    run(2, each_catches_up)


def each_outlives_the_starter():
    team = team_of(3)
    live = {"a": torch.zeros(9, dtype=torch.bfloat16)}
    subscriber = subscriber_of(team, "left")
    has_left = False
    pids = []
    for value in (1.0, 2.0):
        version = team.publisher.publish({"a": torch.full([9], value)})
        if not has_left:
            subscriber.wait(version, PATIENCE)
            assert subscriber.apply(live) == version and live["a"][0] == value
            pids.append(subscriber.status()["pid"])
        assert team.publisher.wait(nodes=1, timeout=PATIENCE, serving=True) == 1
        team.barrier()
        if subscriber._session.started_node:
            subscriber.close()
            has_left = True
        team.barrier()
    subscriber.close()
    return pids


def test_the_node_of_a_host_outlives_the_rank_that_started_it(run):
    starter, *others = sorted(run(3, each_outlives_the_starter), key=len)
    assert others[0] == others[1] and others[0][0] == starter[0] != others[0][1]
    eventually(lambda: is_gone(others[0][1]))


def each_runs_the_page(trainer, receiver):
    trained = Net()
    served = Net(seed=1)
    for parameter in served.parameters():
        parameter.data = parameter.data.bfloat16()
    names = {"model": trained, "train_step": train_step}
    exec(trainer, names)
    with p2psync.Publisher("run/trainer", LOOPBACK, linger=0):
        exec(receiver, names := names | {"model": served})
    assert names["version"] == 3
    assert torch.equal(whole_state(served)["head.weight"], whole_state(trained)["head.weight"].bfloat16())


def test_the_pages_snippets_run(run):
    snippets = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    run(4, each_runs_the_page, *(re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", each) for each in snippets))
