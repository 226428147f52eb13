"""Watches a running node, for its reports, its status and its log."""

import socket
from collections import deque
from typing import NamedTuple

import trio

from p2psync.codec.segment_set import SegmentSet
from p2psync.node.driver import Driver
from p2psync.node.monitoring.diagnosis import Diagnosis, NodeFacts, diagnose
from p2psync.node.monitoring.node_table import NodeTable
from p2psync.node.monitoring.problem_log import ProblemLog
from p2psync.node.monitoring.recent_patches import RecentPatches
from p2psync.options.node_settings import Settings
from p2psync.protocol.conditions import MAX_CAUSE_BYTES, MAX_NAME_BYTES, Condition, Vitals, shortened
from p2psync.protocol.records import Part, Position, Report
from p2psync.store.disk.contents import Contents, Version
from p2psync.swarm import events
from p2psync.swarm.status import SwarmStatus

_SAMPLE_SECONDS = 0.25
_RATE_SECONDS = 10.0


class _TrafficSample(NamedTuple):
    """The bytes that the node had sent and received by one moment, with those of the mirror."""

    time: float
    sent: int
    received: int


class NodeMonitor:
    """Keeps what the status needs and the core does not have: traffic rates, recent patches and the other nodes.

    It owns the `NodeTable`, the `RecentPatches` and the `ProblemLog`. The service makes and runs it, the driver tells
    it of each event and report, and `status_builder` reads it. Only the network loop may call it.
    """

    def __init__(self, driver: Driver, settings: Settings) -> None:
        self._driver = driver
        self._swarm = driver.swarm
        self.has_engine = settings.has_engine
        self.only = settings.only
        self.has_owners = settings.trainer.has_owners
        name = settings.options.name or socket.gethostname().partition(".")[0]
        self._name = shortened(name, MAX_NAME_BYTES)
        self.patches = RecentPatches()
        self._problem_log = ProblemLog()
        on_silence = None if driver.version_writer is None else self.patches.note_silence
        self.node_table = NodeTable(self._swarm, on_silence)
        first_sample = _TrafficSample(trio.current_time(), 0, 0)
        self._traffic = deque([first_sample], maxlen=round(_RATE_SECONDS / _SAMPLE_SECONDS))

    async def run(self) -> None:
        """Sample the traffic, notice silent nodes and log problems, a few times a second."""
        while True:
            await trio.sleep(_SAMPLE_SECONDS)
            now = trio.current_time()
            self._traffic.append(self._sample_traffic())
            self.node_table.expire(now)
            diagnosis = self.diagnosis(self._swarm.status())
            # A failure is logged where it arises, and whoever waits on the node gets it as an error.
            problem = diagnosis.problem if diagnosis.failure is None else None
            self._problem_log.note_problem(problem, diagnosis.condition, now)

    def note(self, event: events.Event) -> None:
        """Hear of an event, after the swarm has handled it."""
        if isinstance(event, events.StoreState):
            self.note_held(self._driver.executor.store.current)
            self._problem_log.note_skip(self._swarm.status().last_skip)
        elif isinstance(event, events.Produced) and isinstance(event.record, Part) and event.record.index == 0:
            self._begin_spread(event.record.position)
        elif isinstance(event, events.OwnersStarted) and self._driver.version_writer is not None:
            self._begin_spread(self._driver.version_writer.in_progress)

    def _begin_spread(self, position: Position) -> None:
        self.patches.begin(position, [report for _, report in self._swarm.reports()], trio.current_time())

    def note_report(self, report: Report) -> None:
        now = trio.current_time()
        self.node_table.note_report(report, now)
        self.patches.note_report(report, now)
        self._problem_log.note_engine(report.vitals)

    def note_held(self, current: Version[Contents] | None) -> None:
        if current is not None:
            self.patches.note_held(current.seal, current.weights.table)

    def vitals(self) -> Vitals:
        """Return the part of this node's next report that is for people."""
        return self.vitals_with(self.diagnosis(self._swarm.status()).condition)

    def vitals_with(self, condition: Condition) -> Vitals:
        oldest = self._traffic[0]
        latest = self._sample_traffic()
        seconds = max(latest.time - oldest.time, 1.0)
        up = int((latest.sent - oldest.sent) / seconds)
        down = int((latest.received - oldest.received) / seconds)
        cause = shortened(self._driver.rpc_router.engine_failure, MAX_CAUSE_BYTES)
        return Vitals(self._name, up, down, condition, cause)

    def diagnosis(self, swarm: SwarmStatus) -> Diagnosis:
        """Collect the facts from the node's parts, and return what holds the node up."""
        driver = self._driver
        writer = driver.version_writer
        mirror = driver.mirror
        encoder = writer or driver.share_writer
        facts = NodeFacts(
            swarm=swarm,
            is_trainer=writer is not None,
            trainer_failure=None if writer is None else writer.failure,
            publish_error=None if encoder is None else encoder.fault,
            store_error=driver.executor.jobs.last_error,
            is_repairing=driver.executor.jobs.is_repairing,
            seconds_blocked=max(trio.current_time() - driver.executor.leases.blocking_since, 0.0),
            has_mirror=mirror is not None,
            mirror_problem=None if mirror is None else mirror.node_problem(swarm, swarm.why_alone),
            has_engine=self.has_engine,
            has_engine_failed=bool(driver.rpc_router.engine_failure),
            is_owner=driver.share_writer is not None,
            unheld=self._describe_unheld(swarm),
        )
        return diagnose(facts)

    def _describe_unheld(self, swarm: SwarmStatus) -> str | None:
        tip = self._driver.executor.store.tip
        if not swarm.unheld or tip is None or tip.weights.table.digest != swarm.store.table:
            return None
        return tip.weights.table.describe_segments(SegmentSet.of_bits(swarm.unheld).mask(swarm.store.segments))

    def _sample_traffic(self) -> _TrafficSample:
        peers = self._driver.network.traffic
        mirror = self._driver.mirror
        mirror_sent, mirror_received = (0, 0) if mirror is None else mirror.traffic
        return _TrafficSample(trio.current_time(), peers.sent + mirror_sent, peers.received + mirror_received)
