"""The latest patches, and at a trainer how long each took to reach the swarm."""

import math
from dataclasses import dataclass, field

from p2psync.codec.dtypes import layout_of
from p2psync.codec.table import Table
from p2psync.ipc.status import PatchInfo, SpreadInfo
from p2psync.protocol.records import Position, Report, Seal

MAX_PATCHES = 10


@dataclass
class _PatchArrivals:
    began_at: float
    waiting: set[bytes]
    arrivals: list[float] = field(default_factory=list)  # seconds after the beginning, so in order

    def info(self) -> SpreadInfo:
        nodes = len(self.arrivals) + len(self.waiting)

        def seconds_to(count: int) -> float | None:
            return round(self.arrivals[count - 1], 3) if 0 < count <= len(self.arrivals) else None

        return SpreadInfo(nodes, len(self.arrivals), seconds_to(math.ceil(nodes / 2)), seconds_to(nodes))


class RecentPatches:
    def __init__(self) -> None:
        self._held: dict[Position, tuple[Seal, int]] = {}  # and how many values the version has
        self._spreads: dict[Position, _PatchArrivals] = {}
        self._counted = b"", 0  # a table's digest, and its values

    def note_held(self, seal: Seal, table: Table) -> None:
        if self._counted[0] != table.digest:
            self._counted = table.digest, sum(entry.size // layout_of(entry.dtype).width for entry in table.entries)
        self._held[seal.position] = seal, self._counted[1]
        if len(self._held) > MAX_PATCHES:
            del self._held[min(self._held)]

    def begin(self, position: Position, nodes: set[bytes], now: float) -> None:
        """Only these nodes count: a newcomer's download says nothing about the patch."""
        self._spreads[position] = _PatchArrivals(now, nodes)
        if len(self._spreads) > MAX_PATCHES + 1:  # the newest is not held yet
            del self._spreads[min(self._spreads)]

    def note_report(self, report: Report, now: float) -> None:
        for position, spread in self._spreads.items():
            if report.key in spread.waiting and report.held >= position:
                spread.waiting.remove(report.key)
                spread.arrivals.append(now - spread.began_at)

    def note_silence(self, key: bytes) -> None:
        for spread in self._spreads.values():
            spread.waiting.discard(key)

    def infos(self) -> list[PatchInfo]:
        return [
            PatchInfo(
                version=position.version,
                step=seal.step,
                changed=seal.changed,
                values=values,
                patch_bytes=seal.patch_bytes,
                dense_bytes=seal.header.model_bytes,
                spread=self._spreads[position].info() if position in self._spreads else None,
            )
            for position, (seal, values) in self._held.items()
        ]
