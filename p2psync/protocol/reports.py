"""Each node's signed report, merged with others on its way to the trainer."""

import math
from collections import Counter, deque
from collections.abc import Callable

from p2psync.protocol.conditions import Vitals
from p2psync.protocol.context import Context, Neighbour
from p2psync.protocol.member import Member
from p2psync.protocol.messages import MAX_ITEMS, NO_ROUTE, Reports
from p2psync.protocol.records import NOTHING, Position, Report, open_report, public_key_of, sign

HEARD_SECONDS = 30.0
MAX_REPORTS = 20_000

_REFRESH_SECONDS = 5.0
_MERGE_SECONDS = 0.02
_FRESH_SECONDS = 2 * HEARD_SECONDS


class Reporter:
    def __init__(self, context: Context, swarm: bytes, member: Member) -> None:
        self._context, self._swarm, self._identity = context, swarm, member.identity
        self._is_trainer, self._is_relay = member.role == "trainer", member.role == "relay"
        self._key, self._serial = public_key_of(member.identity), member.first_serial
        self._heard: dict[bytes, tuple[float, Report]] = {}
        self._came_by: dict[bytes, str] = {}  # the neighbour that first brought each of those
        self._routes: dict[bytes, str] = {}  # and the one that brought the latest
        self._serials: deque[tuple[float, int]] = deque()  # of its own latest reports
        self.serving, self.slots = NOTHING, 0
        self.vitals: Callable[[], Vitals] = Vitals  # asked for each report; a change in them causes none
        self.on_report: Callable[[Report], None] = lambda report: None  # of each new one from another node
        self._to_pass_on: dict[bytes, Report] = {}
        self._reported: tuple[str, Position, Position, int] | None = None  # to whom, and what
        self._refresh_at = 0.0
        self.deadline = math.inf  # for passing reports on

    @property
    def hops(self) -> int:
        upstream = self._upstream()
        return 0 if self._is_trainer else NO_ROUTE if upstream is None else upstream.status.hops + 1

    def recent(self) -> list[tuple[float, Report]]:
        """The reports that passed through here lately, and their ages. At the trainer, that is the whole swarm."""
        now = self._context.now
        return [(now - at, report) for at, report in self._heard.values() if now - at <= HEARD_SECONDS]

    def route_to(self, key: bytes) -> tuple[str, int] | None:
        """The neighbour that leads to a node, and the serial of its report."""
        peer = self._routes.get(key)
        return (peer, self._heard[key][1].serial) if peer in self._context.neighbours and peer is not None else None

    def is_fresh(self, serial: int) -> bool:
        return any(serial == own and self._context.now < at + _FRESH_SECONDS for at, own in self._serials)

    def swarm_throughput(self) -> int | None:
        """In bytes a second, for the slow end of the swarm. One node in ten may be slower still."""
        rates = sorted(it.bytes_per_second for _, it in self.recent() if it.bytes_per_second and not it.is_relay)
        return rates[len(rates) // 10] if rates else None

    def handle_reports(self, neighbour: Neighbour, message: Reports) -> None:
        now, budget = self._context.now, neighbour.budget
        for raw in message.reports:
            if not budget.reports.take(now):
                return
            report = open_report(raw, self._swarm)
            earlier = self._heard.get(report.key)
            is_news = budget.new_reporters.take(now) if earlier is None else report.serial > earlier[1].serial
            if is_news and report.key != self._key:
                if earlier is None and len(self._heard) >= MAX_REPORTS:
                    self._make_room()
                self._heard[report.key] = (now, report)
                self._routes[report.key] = neighbour.peer
                self._came_by.setdefault(report.key, neighbour.peer)
                self.on_report(report)
                if not self._is_trainer:
                    self._to_pass_on[report.key] = report
                    self.deadline = min(self.deadline, self._context.now + _MERGE_SECONDS)

    def tick(self) -> None:
        context, upstream = self._context, self._upstream()
        is_due = context.now >= self._refresh_at
        if is_due:
            self._refresh_at = context.now + _REFRESH_SECONDS
            self._heard = {report.key: self._heard[report.key] for _, report in self.recent()}
            self._came_by = {key: self._came_by[key] for key in self._heard}
            self._routes = {key: self._routes[key] for key in self._heard}
            while self._serials and self._serials[0][0] + _FRESH_SECONDS < context.now:
                self._serials.popleft()
        if upstream is None:
            self._to_pass_on.clear()
            self._reported = None
            return
        news = upstream.peer, context.holding.held, self.serving, self.slots
        if is_due or news != self._reported:
            self._reported, self._serial = news, self._serial + 1
            self._serials.append((context.now, self._serial))
            state = context.holding.held, context.throughput.bytes_per_second, self._is_relay, self.serving, self.slots
            report = Report(b"", self._swarm, self._key, self._serial, *state, self.vitals())
            self._to_pass_on[self._key] = sign(report, self._identity)
            self.pass_on()

    def pass_on(self) -> None:
        self.deadline = math.inf
        while self._to_pass_on and (upstream := self._upstream()):
            batch = [self._to_pass_on.pop(key).raw for key in list(self._to_pass_on)[:MAX_ITEMS]]
            self._context.send(upstream.peer, Reports(batch))

    def _make_room(self) -> None:
        """A member can make up any number of nodes, so the neighbours that brought the most lose their latest."""
        counts = Counter(self._came_by.values())
        by_crowd = sorted(self._came_by, key=lambda key: counts[self._came_by[key]])
        for key in by_crowd[-(MAX_REPORTS // 8) :]:
            del self._heard[key], self._came_by[key], self._routes[key]
            self._to_pass_on.pop(key, None)

    def _upstream(self) -> Neighbour | None:
        if self._is_trainer:
            return None
        awake = (neighbour for neighbour in self._context.neighbours.values() if not neighbour.is_silent)
        nearest = min(awake, key=lambda neighbour: neighbour.status.hops, default=None)
        return nearest if nearest is not None and nearest.status.hops < NO_ROUTE - 1 else None
