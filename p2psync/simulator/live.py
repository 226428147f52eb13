"""Running a small scenario between real node processes on loopback. Each node shapes its own outgoing messages."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from p2psync.client.local.session import Session
from p2psync.client.local.start_worker import join
from p2psync.client.publisher import Publisher
from p2psync.codec.warmup import warm_up
from p2psync.errors import ScenarioError
from p2psync.ipc.reasons import why_behind
from p2psync.ipc.status import NodeStatus
from p2psync.options.node_settings import FaultSettings, NodeOptions, Settings
from p2psync.protocol.limits import USUAL_NEIGHBOURS
from p2psync.simulator.random_weights import DTYPE, publish_noise, write_noise
from p2psync.simulator.results import Result, Spread, bound_seconds
from p2psync.simulator.scenario import Group, Scenario
from p2psync.store.home.home import Home

MAX_NODES = 16
MAX_TOTAL_BYTES = 2_000_000_000  # each node holds the patch in memory

_LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
_STALL_SECONDS = 30.0
_SETTLE_SECONDS = 8.0


def run_live(scenario: Scenario, on_progress: Callable[[float], None] = lambda share: None) -> Result:
    _check(scenario)
    warm_up([DTYPE, "U8"])  # compiled once here, so that the nodes find the kernels cached
    groups = [group for group in scenario.groups for _ in range(group.count)]
    with TemporaryDirectory(prefix="p2psync-live-") as name, ExitStack() as stack:
        folder = Path(name)
        trainer = Home(folder / "source")
        settings = Settings(str(trainer), None, _options_of(scenario.source, scenario))
        source = stack.enter_context(closing(Session(trainer, settings)))
        logging.getLogger("p2psync").setLevel(logging.ERROR)  # that the publisher finds a node running is meant
        publisher = stack.enter_context(Publisher(trainer.path))

        def start(number: int) -> Session:
            session = join(publisher.invite, folder / str(number), _options_of(groups[number], scenario))
            return stack.enter_context(closing(session))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sessions = list(pool.map(start, range(len(groups))))
        _wait_for_neighbours(sessions)
        before = list[NodeStatus]()
        spreads = []
        bound = bound_seconds(scenario.patch, scenario.source, groups)
        for version in range(1, scenario.patches + 2):  # the first fills the homes
            write_noise(folder / "weights.safetensors", scenario.patch, scenario.seed + version)
            started = time.monotonic()
            publish_noise(publisher, folder / "weights.safetensors")
            with ThreadPoolExecutor(len(sessions)) as pool:
                times = list(pool.map(_time_of, sessions, [version] * len(sessions)))
            spreads.append(Spread(len(groups), bound, sorted(at - started for at in times if at is not None)))
            on_progress(version / (scenario.patches + 1))
            if None in times:
                break
            before = before or [session.status() for session in (source, *sessions)]
        return _result(scenario, groups, spreads, before, [session.status() for session in (source, *sessions)])


def _check(scenario: Scenario) -> None:
    if scenario.nodes > MAX_NODES or (scenario.nodes + 1) * scenario.patch > MAX_TOTAL_BYTES:
        limits = f"at most {MAX_NODES} nodes, and {MAX_TOTAL_BYTES / 1e9:g} GB of patches between them"
        raise ScenarioError(f"--live runs {limits}: try the scenario 'small', or lower --nodes and --patch-mb")
    plain = Group()
    for group in scenario.groups:
        for key in ("behaviour", "joins", "vanishes", "lifetime", "cut_from"):
            if getattr(group, key) != getattr(plain, key):
                raise ScenarioError(f"--live cannot do {key!r}, which the group {group.name!r} has: only links")
    if scenario.source.nat:
        raise ScenarioError("--live cannot do 'nat' for the source")
    if scenario.shared_links or scenario.introducer:
        raise ScenarioError("--live cannot do a [[region]] or an 'introducer': only each node's own link")


def _options_of(group: Group, scenario: Scenario) -> NodeOptions:
    """Shapes a node like its group. There are no packets to lose, so all loss becomes lost and damaged chunks."""
    loss = 1 - (1 - group.loss) * (1 - scenario.drop) * (1 - scenario.corrupt)
    faults = FaultSettings(loss, group.uplink, group.rtt / 2)
    # Nothing here can slow what arrives, so a downlink that would matter becomes a limit on what is asked for.
    uplinks = scenario.source.uplink + sum(it.uplink * it.count for it in scenario.groups)
    downlink = group.downlink if group.downlink < min(uplinks, 2 * scenario.source.uplink) else None
    max_download = min(filter(None, [downlink, group.max_download]), default=None)
    listen = [] if group.nat is True else _LOOPBACK
    return NodeOptions(listen, max_upload=group.max_upload, max_download=max_download, faults=faults)


def _wait_for_neighbours(sessions: list[Session]) -> None:
    give_up_at = time.monotonic() + _SETTLE_SECONDS
    for session in sessions:
        while len(session.status().peers) < min(len(sessions), USUAL_NEIGHBOURS) and time.monotonic() < give_up_at:
            time.sleep(0.2)


def _time_of(session: Session, version: int) -> float | None:
    """Waits for the node to hold the version, and returns when it did. None if it stops getting anywhere."""
    useful = 0
    progress_at = time.monotonic()
    for status in session.watch(None):
        if status.version >= version:
            return time.monotonic()
        if status.counters["useful_bytes"] > useful:
            useful = status.counters["useful_bytes"]
            progress_at = time.monotonic()
        if status.failure is not None or time.monotonic() > progress_at + _STALL_SECONDS:
            break
    return None


def _result(
    scenario: Scenario, groups: list[Group], spreads: list[Spread], before: list[NodeStatus], after: list[NodeStatus]
) -> Result:
    """Sums up the run. Each list of statuses has the source's, then each node's."""

    def growth(read: Callable[[NodeStatus], int], first: int = 0, end: int | None = None) -> int:
        return sum(map(read, after[first:end])) - sum(map(read, before[first:end]))

    timed = spreads[1 + scenario.warm_up :] or spreads[-1:]
    return Result(
        patches=timed,
        newcomers=None,
        source_copies=growth(lambda status: status.bytes_sent, 0, 1) / (scenario.patch * max(len(spreads) - 1, 1)),
        retransmissions=growth(lambda status: status.counters["retransmissions"]),
        received_bytes=growth(lambda status: status.bytes_received),
        useful_bytes=growth(lambda status: status.counters["useful_bytes"]),
        left={
            f"node-{number} ({group.name})": why_behind(status)
            for number, (group, status) in enumerate(zip(groups, after[1:], strict=True), 1)
            if status.version < len(spreads)
        },
    )
