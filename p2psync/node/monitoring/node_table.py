"""The nodes whose reports reach this one, and at a trainer those that have stopped reporting."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from p2psync.bounded import BoundedDict
from p2psync.ipc.reasons import SILENT, TWIN_EXPLANATION, UNREPORTED, name_of, words_for
from p2psync.ipc.status import NodeInfo
from p2psync.protocol.conditions import Condition, Reason
from p2psync.protocol.limits import HEARD_SECONDS, MAX_REPORTS
from p2psync.protocol.records import Position, Report, peer_id_of
from p2psync.swarm.status import SwarmStatus
from p2psync.swarm.swarm import Swarm

SILENT_SECONDS = 3600.0
MAX_SILENT = 1000

_CACHE_SECONDS_PER_ROW = 1e-4  # many times what a row costs to make

_peer_id_of = lru_cache(MAX_REPORTS + MAX_SILENT)(peer_id_of)  # base58 costs more than the rest of a row


class _LastReport(NamedTuple):
    """A node's latest report, and when it arrived."""

    heard_at: float
    report: Report


class NodeRows(NamedTuple):
    """The `nodes` and `silent_nodes` of a status."""

    serial: int  # of the status when they were made, so that a client which gets old rows soon asks again
    heard: list[NodeInfo]
    silent: list[NodeInfo]


class NodeTable:
    """Makes the status's row for each other node, from that node's latest report.

    The swarm keeps only fresh reports, so at a trainer this table keeps the last one of each silent node. The rows are
    cached for a time that grows with their number, so clients may ask as often as they like. `NodeMonitor` owns it.
    """

    def __init__(self, swarm: Swarm, on_silence: Callable[[bytes], None] | None) -> None:
        """Only a trainer has `on_silence`. Elsewhere a node's reports also stop when they take another route."""
        self._swarm = swarm
        self._on_silence = on_silence
        # Both have the longest unheard first.
        self._live = BoundedDict[bytes, _LastReport](MAX_REPORTS, on_evict=self._silence)
        self._silent = BoundedDict[bytes, _LastReport](MAX_SILENT)
        self._rows = NodeRows(0, [], [])
        self.cached_until = -math.inf

    def note_report(self, report: Report, now: float) -> None:
        if self._on_silence is not None:
            self._silent.pop(report.key, None)
            self._live.pop(report.key, None)
            self._live[report.key] = _LastReport(now, report)

    def expire(self, now: float) -> None:
        """Mark as silent the nodes that have stopped reporting, and forget those that have long been silent."""
        for key in _unheard_for(HEARD_SECONDS, self._live, now):
            self._silence(key, self._live.pop(key))
        for key in _unheard_for(SILENT_SECONDS, self._silent, now):
            del self._silent[key]

    def rows(self, now: float, serial: int) -> NodeRows:
        if now >= self.cached_until:
            self.expire(now)
            status = self._swarm.status()
            heard = [self._row(status, report, age) for age, report in self._swarm.reports()]
            silent = [self._row(status, report, now - at, is_silent=True) for at, report in self._silent.values()]
            self._rows = NodeRows(serial, heard, silent)
            self.cached_until = now + _CACHE_SECONDS_PER_ROW * (len(heard) + len(silent))
        return self._rows

    def version_of(self, held: Position) -> int:
        """Return the version to show, or 0 if it is superseded. It is for positions with no mark, like our own."""
        return 0 if self._swarm.is_superseded(held) else held.version

    def _silence(self, key: bytes, last_heard: _LastReport) -> None:
        assert self._on_silence is not None
        self._silent[key] = last_heard
        self._on_silence(key)

    def _row(self, status: SwarmStatus, report: Report, age: float, is_silent: bool = False) -> NodeInfo:
        vitals = report.vitals
        vetted = self._swarm.vetted(report)
        version = vetted.held.version
        lag = max(status.head.version - version, 0) if report.holds_weights else 0
        reason = name_of(vitals.condition)
        explanation = words_for(vitals)
        if is_silent:
            reason = SILENT
            explanation = "silent" + (f", last: {explanation}" if explanation else "")
        elif report.key in status.twins:
            reason = name_of(Condition(Reason.ERROR))
            explanation = TWIN_EXPLANATION
        elif vitals.condition.reason == Reason.NONE and version < self.version_of(report.held):
            reason = name_of(Condition(Reason.FORK))
            explanation = f"holds another trainer's version {report.held.version}"
        elif lag and vitals.condition.reason in (Reason.NONE, Reason.NO_VERSION):
            reason = UNREPORTED
            explanation = "has yet to report"
        return NodeInfo(
            id=_peer_id_of(report.key),
            name=vitals.name,
            relay=report.is_relay,
            version=version,
            serving=vetted.serving.version,
            lag=lag,
            slots=report.slots,
            heard_s=round(age, 3),
            bytes_per_s=report.bytes_per_second,
            up_bytes_per_s=vitals.up,
            down_bytes_per_s=vitals.down,
            reason=reason,
            explanation=explanation,
            holds_weights=report.holds_weights,
            share_bytes=report.share_bytes,
            owner=report.is_relay and report.share_bytes is not None,
        )


def _unheard_for(seconds: float, reports: BoundedDict[bytes, _LastReport], now: float) -> list[bytes]:
    """Return the keys of the reports that are older than `seconds`. The oldest must come first in `reports`."""
    keys = []
    for key, last in reports.items():
        if now - last.heard_at <= seconds:
            break
        keys.append(key)
    return keys
