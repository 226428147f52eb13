"""Watching a running node, for its reports, its status and its log."""

import socket
from collections import deque

import trio

from p2psync.node.driver import Driver
from p2psync.node.monitoring.diagnosis import Diagnosis, NodeFacts, diagnose
from p2psync.node.monitoring.node_table import NodeTable
from p2psync.node.monitoring.problem_log import ProblemLog
from p2psync.node.monitoring.recent_patches import RecentPatches
from p2psync.options.node_settings import Settings
from p2psync.protocol.conditions import MAX_CAUSE_BYTES, MAX_NAME_BYTES, Condition, Vitals, shortened
from p2psync.protocol.records import Part, Report
from p2psync.store.disk.contents import Contents, Version
from p2psync.swarm import events
from p2psync.swarm.status import SwarmStatus

_LOOK_SECONDS = 0.25
_RATE_SECONDS = 10.0


class NodeMonitor:
    def __init__(self, driver: Driver, settings: Settings) -> None:
        self._driver = driver
        self._swarm = driver.swarm
        self.has_engine = settings.has_engine
        name = settings.options.name or socket.gethostname().partition(".")[0]
        self._name = shortened(name, MAX_NAME_BYTES)
        self.patches = RecentPatches()
        self._problem_log = ProblemLog()
        on_silence = None if driver.version_writer is None else self.patches.note_silence
        self.node_table = NodeTable(self._swarm, on_silence)
        self._traffic = deque([(trio.current_time(), 0, 0)], maxlen=round(_RATE_SECONDS / _LOOK_SECONDS))

    async def run(self) -> None:
        while True:
            await trio.sleep(_LOOK_SECONDS)
            now = trio.current_time()
            self._traffic.append((now, *self._totals()))
            self.node_table.expire(now)
            diagnosis = self.diagnosis(self._swarm.status())
            # A failure is logged where it arises, and whoever waits on the node gets it as an error.
            problem = diagnosis.problem if diagnosis.failure is None else None
            self._problem_log.note_problem(problem, diagnosis.condition, now)

    def note(self, event: events.Event) -> None:
        """After the protocol has handled it."""
        if isinstance(event, events.StoreState):
            self.note_held(self._driver.executor.store.current)
            self._problem_log.note_skip(self._swarm.status().last_skip)
        elif isinstance(event, events.Produced) and isinstance(event.record, Part) and event.record.index == 0:
            workers = {report.key for _, report in self._swarm.reports() if not report.is_relay}
            self.patches.begin(event.record.position, workers, trio.current_time())

    def vitals(self) -> Vitals:
        return self.vitals_with(self.diagnosis(self._swarm.status()).condition)

    def vitals_with(self, condition: Condition) -> Vitals:
        (since, *before), totals = self._traffic[0], self._totals()
        seconds = max(trio.current_time() - since, 1.0)
        up, down = (int((total - earlier) / seconds) for total, earlier in zip(totals, before, strict=True))
        cause = shortened(self._driver.rpc_router.engine_failure, MAX_CAUSE_BYTES)
        return Vitals(self._name, up, down, condition, cause)

    def diagnosis(self, swarm: SwarmStatus) -> Diagnosis:
        """Collect the facts from the node's parts, and return what holds the node up."""
        driver = self._driver
        writer = driver.version_writer
        mirror = driver.mirror
        facts = NodeFacts(
            swarm=swarm,
            is_trainer=writer is not None,
            trainer_failure=None if writer is None else writer.failure,
            publish_error=None if writer is None else writer.fault,
            store_error=driver.executor.jobs.last_error,
            is_repairing=driver.executor.jobs.is_repairing,
            seconds_blocked=max(trio.current_time() - driver.executor.leases.blocking_since, 0.0),
            has_mirror=mirror is not None,
            mirror_problem=None if mirror is None else mirror.node_problem(swarm, swarm.why_alone),
            has_engine=self.has_engine,
            has_engine_failed=bool(driver.rpc_router.engine_failure),
        )
        return diagnose(facts)

    def note_held(self, current: Version[Contents] | None) -> None:
        if current is not None:
            self.patches.note_held(current.seal, current.weights.table)

    def _totals(self) -> tuple[int, int]:
        """Bytes sent and received, with the mirror's."""
        traffic = self._driver.network.traffic
        mirror = self._driver.mirror
        sent, received = (0, 0) if mirror is None else mirror.traffic
        return traffic.sent + sent, traffic.received + received

    def note_report(self, report: Report) -> None:
        now = trio.current_time()
        self.node_table.note_report(report, now)
        self.patches.note_report(report, now)
        self._problem_log.note_engine(report.vitals)
