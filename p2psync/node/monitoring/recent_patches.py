"""The latest patches, and at a trainer how long each took to reach the swarm."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync.codec.dtypes import layout_of
from p2psync.codec.table import Table
from p2psync.ipc.status import PatchInfo, SpreadInfo
from p2psync.protocol.records import Position, Report, Seal

MAX_PATCHES = 10


class _HeldVersion(NamedTuple):
    """A version that this node has held, and the number of values in its weights."""

    seal: Seal
    values: int


@dataclass
class _PatchArrivals:
    """The nodes that one patch has yet to reach, and when it reached the others."""

    began_at: float
    waiting: set[bytes]
    delays: list[float] = field(default_factory=list)  # seconds after the beginning, so in order

    def info(self) -> SpreadInfo:
        nodes = len(self.delays) + len(self.waiting)

        def seconds_to(count: int) -> float | None:
            return round(self.delays[count - 1], 3) if 0 < count <= len(self.delays) else None

        return SpreadInfo(nodes, len(self.delays), seconds_to(math.ceil(nodes / 2)), seconds_to(nodes))


class RecentPatches:
    """Makes the `patches` of the status: the size of the last few patches, and at a trainer how fast each spread.

    `NodeMonitor` owns it, and tells it of each held version, each patch that begins, and each report.
    """

    def __init__(self) -> None:
        self._held: dict[Position, _HeldVersion] = {}
        self._arrivals: dict[Position, _PatchArrivals] = {}
        # The table seldom changes, so its values are counted only when it does.
        self._table_digest = b""
        self._table_values = 0

    def note_held(self, seal: Seal, table: Table) -> None:
        if self._table_digest != table.digest:
            self._table_digest = table.digest
            self._table_values = sum(entry.size // layout_of(entry.dtype).width for entry in table.entries)
        self._held[seal.position] = _HeldVersion(seal, self._table_values)
        if len(self._held) > MAX_PATCHES:
            del self._held[min(self._held)]

    def begin(self, position: Position, known: list[Report], now: float) -> None:
        """Start timing a patch. Only the workers that are known now count: a newcomer's download says nothing of it."""
        workers = {report.key for report in known if not report.is_relay}
        self._arrivals[position] = _PatchArrivals(now, workers)
        if len(self._arrivals) > MAX_PATCHES + 1:  # the newest is not held yet
            del self._arrivals[min(self._arrivals)]

    def note_report(self, report: Report, now: float) -> None:
        for position, arrivals in self._arrivals.items():
            if report.key in arrivals.waiting and report.held >= position:
                arrivals.waiting.remove(report.key)
                arrivals.delays.append(now - arrivals.began_at)

    def note_silence(self, key: bytes) -> None:
        """Stop waiting for a node that has gone silent."""
        for arrivals in self._arrivals.values():
            arrivals.waiting.discard(key)

    def infos(self) -> list[PatchInfo]:
        return [
            PatchInfo(
                version=position.version,
                step=seal.step,
                changed=seal.changed,
                values=values,
                patch_bytes=seal.patch_bytes,
                dense_bytes=seal.header.model_bytes,
                spread=self._arrivals[position].info() if position in self._arrivals else None,
            )
            for position, (seal, values) in self._held.items()
        ]
