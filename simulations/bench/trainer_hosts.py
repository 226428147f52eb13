"""A trainer of four hosts, each one rank on loopback: with a node on each host, and with one node for all."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

import p2psync
from p2psync.cli.ui.output import size
from p2psync.client.distributed.gloo import GlooLinks
from p2psync.client.owners.nodes import NodePer
from p2psync.ipc.connection import status_if_running
from p2psync.store.home.home import Home
from simulations.bench.host_memory import memory_of
from simulations.bench.local_swarm import LOOPBACK, PATIENCE
from simulations.bench.measuring import release_free_memory
from simulations.bench.memory_limits import enter, memory_limit
from simulations.bench.steps import BUILD
from simulations.bench.synthetic import LargeModel

HOSTS = 4

_TIMED_STEPS = 3
_SAMPLE_SECONDS = 0.25  # a look at the memory of several GB takes tens of milliseconds

MakeWeights = Callable[[], Callable[[int], Any]]  # runs on a rank, and returns its weights for each version


class _Costs(NamedTuple):
    """Of one job. Times and bytes are for each step after the first."""

    memory: list[int]  # the peak of each host's rank and nodes, less the rank's own weights; only under a limit
    node_seconds: list[float]  # of each host's nodes
    bytes_between_hosts: float
    is_limited: bool


def trainer_rows(model_bytes: float) -> Iterator[list[str]]:
    part = LargeModel(model_bytes).size / HOSTS
    budget = 1.15 * part + 300e6
    shared = _run(partial(_slices, model_bytes), "host", budget)
    most = max(shared.memory)
    limit = "under that limit" if shared.is_limited else "with no limit"
    yield [
        f"Memory of the fullest host, with {size(HOSTS * part)}, {limit}",
        size(most),
        size(budget),
        f"{most / budget:.2f}",
    ]
    busiest = max(shared.node_seconds)
    alone = max(_run(partial(_slices, model_bytes), "job").node_seconds)
    yield ["Processor time of the busiest host's nodes", f"{busiest:.2f} s", f"{alone:.2f} s", f"{busiest / alone:.2f}"]
    few, many = (_run(_under_fsdp2, node_per).bytes_between_hosts for node_per in ("host", "job"))
    yield ["Bytes between hosts, under FSDP2", size(few), size(many), f"{few / many:.3f}"]


def _slices(model_bytes: float) -> Callable[[int], dict[str, p2psync.Slice]]:
    model = LargeModel(model_bytes)
    length = model.shape[0] // HOSTS
    start = dist.get_rank() * length

    def weights(version: int) -> dict[str, p2psync.Slice]:
        views = model.overlapping_state(version)
        return {
            name: p2psync.Slice(view[start : start + length], model.shape, (start,)) for name, view in views.items()
        }

    return weights


def _under_fsdp2() -> Callable[[int], torch.nn.Module]:
    """Llama 2 7B with two layers."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2), dtype=torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (HOSTS,))).to_empty(device="cpu")
    source = LargeModel(0)  # of one tensor, which is longer than any shard

    @torch.no_grad()
    def weights(version: int) -> torch.nn.Module:
        (values,) = source.overlapping_state(version).values()
        for number, parameter in enumerate(model.parameters()):
            local = parameter.to_local().view(-1)
            local.copy_(values[1001 * number :][: len(local)])
        return model  # type: ignore[no-any-return]

    return weights


def _run(make: MakeWeights, node_per: NodePer, limit: float | None = None) -> _Costs:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=BUILD)))
        limits = [None if limit is None else stack.enter_context(memory_limit(limit)) for _ in range(HOSTS)]
        pipes = []
        ranks = []
        for rank in range(HOSTS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_be_rank, args=(rank, make, node_per, folder, limits[rank], theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)  # and its nodes end with it
            pipes.append(ours)
            ranks.append(psutil.Process(process.pid))
        for pipe in pipes:
            pipe.recv()
        before = [memory_of(rank.pid) for rank in ranks]
        peaks = [0] * HOSTS

        def step(version: int) -> tuple[list[float], int]:
            """Returns the totals so far: of each host's nodes' time, and of the bytes between hosts."""
            for pipe in pipes:
                pipe.send(version)
            while busy := [pipe for pipe in pipes if not pipe.poll()]:
                if limit is not None:
                    now = (memory_of(it.pid) - own for it, own in zip(ranks, before, strict=True))
                    peaks[:] = map(max, peaks, now)
                wait(busy, _SAMPLE_SECONDS)
            sent = sum(pipe.recv() for pipe in pipes)
            # Every connection that leaves the first host has another host's node at its other end.
            others = filter(None, map(status_if_running, Home(folder / "trainer").owner_homes()[1:]))
            seconds = [sum(sum(node.cpu_times()[:2]) for node in rank.children()) for rank in ranks]
            return seconds, sent + sum(status.bytes_sent + status.bytes_received for status in others)

        step(0)
        first_seconds, first_bytes = step(1)
        *_, (seconds, sent) = map(step, range(2, 2 + _TIMED_STEPS))
    each = [(last - first) / _TIMED_STEPS for first, last in zip(first_seconds, seconds, strict=True)]
    return _Costs(peaks, each, (sent - first_bytes) / _TIMED_STEPS, all(limits))


def _be_rank(
    rank: int, make: MakeWeights, node_per: NodePer, folder: Path, limit: Path | None, pipe: Connection
) -> None:
    os.environ.update(GROUP_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder.absolute() / "meeting").as_uri(), world_size=HOSTS, rank=rank)
    weights = make()
    weights(0)
    sent = 0
    send = GlooLinks._send

    def counted(self: GlooLinks, rank: int, data: bytes, seconds: float) -> None:
        nonlocal sent
        sent += len(data)
        send(self, rank, data, seconds)

    GlooLinks._send = counted  # type: ignore[method-assign]
    release_free_memory()
    pipe.send("the model is loaded")
    version = pipe.recv()
    enter(limit)
    with p2psync.Publisher(folder / "trainer", LOOPBACK, linger=0, node_per=node_per) as publisher:
        while True:
            publisher.wait(publisher.publish(weights(version)), nodes=0, timeout=PATIENCE)
            pipe.send(sent)
            version = pipe.recv()
