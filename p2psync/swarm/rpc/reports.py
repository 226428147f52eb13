"""Each node's signed report, merged with others on its way to the trainer."""

import math
from collections import Counter, deque

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from p2psync.protocol.conditions import Reason, Vitals
from p2psync.protocol.limits import HEARD_SECONDS, MAX_REPORTS
from p2psync.protocol.messages import MAX_ITEMS, NO_ROUTE, NO_WEIGHTS_HOPS, Outdated, Reports
from p2psync.protocol.offers import Offer
from p2psync.protocol.records import NOTHING, Position, Report, open_report, public_key_of, sign, swarm_id
from p2psync.swarm.actions import MeasureVitals, ReportReceived
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.rpc.twins import IdentityContest, TwinWatch
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.sync.publishing import Audience
from p2psync.swarm.sync.version_marks import VersionMarks

_REFRESH_SECONDS = 5.0
_MERGE_SECONDS = 0.02
_FRESH_SECONDS = 2 * HEARD_SECONDS


class Reporter:
    """Makes this node's reports, and keeps and passes on the newest of each other node. `Swarm` drives it.

    A report that loses to a higher serial is answered with the winner, which is how `twins` finds copies of a node.
    """

    def __init__(self, state: SwarmState, config: SwarmConfig, marks: VersionMarks) -> None:
        self._state = state
        self._swarm = swarm_id(config.root_key)
        self._marks = marks
        self.take_identity(config.identity)
        self._is_trainer = config.role == "trainer"
        self._is_relay = config.role in ("relay", "owner")
        self.serial = config.first_serial  # of its latest report
        self.twins = TwinWatch()  # among the nodes whose reports pass through here
        self._warned_at: dict[bytes, int] = {}  # by key, the serial of the last report whose sender was told it lost
        self._heard: dict[bytes, tuple[float, Report]] = {}
        self._came_by: dict[bytes, str] = {}  # the neighbour that first brought each of those
        self._routes: dict[bytes, str] = {}  # and the one that brought the latest
        self._serials: deque[tuple[float, int]] = deque()  # of its own latest reports
        self.serving = NOTHING
        self.slots = 0
        self.offer = Offer()
        self._fixed_vitals = config.fixed_vitals
        self._to_pass_on: dict[bytes, Report] = {}
        self._reported: tuple[str, Position, Position, int, Offer] | None = None  # to whom, and what
        self._refresh_at = 0.0
        self.deadline = math.inf  # for passing reports on

    def take_identity(self, identity: Ed25519PrivateKey) -> None:
        self._identity = identity
        self._key = public_key_of(identity)
        self._contest = IdentityContest()

    @property
    def has_twin(self) -> bool:
        """Whether another node is known to report under this one's identity."""
        return self._contest.has_twin(self._state.now)

    @property
    def hops(self) -> int:
        """The length of the shortest route to the trainer, or `NO_ROUTE`."""
        if self._is_trainer:
            return 0
        upstream = self._upstream()
        if upstream is None:
            return NO_ROUTE
        return max(upstream.status.hops + 1, 0 if self._state.holds_weights else NO_WEIGHTS_HOPS)

    def recent(self) -> list[tuple[float, Report]]:
        """The reports that passed through here lately, and their ages. At the trainer, that is the whole swarm."""
        now = self._state.now
        return [(now - at, report) for at, report in self._heard.values() if now - at <= HEARD_SECONDS]

    def vetted(self, report: Report) -> Report:
        """Puts `NOTHING` in place of a version that is of another branch, or that a new trainer has passed by."""
        is_forked = report.vitals.condition.reason == Reason.FORK
        if not self._marks.includes(report.held, report.held_mark, is_forked):
            report = replace(report, held=NOTHING)
        if not self._marks.includes(report.serving, report.serving_mark, is_forked):
            report = replace(report, serving=NOTHING)
        return report

    def route_to(self, key: bytes) -> tuple[str, int] | None:
        """The neighbour that leads to a node, and the serial of its report."""
        peer = self._routes.get(key)
        if peer is None or peer not in self._state.neighbours:
            return None
        return peer, self._heard[key][1].serial

    def is_fresh(self, serial: int) -> bool:
        """Whether this node made a report with this serial lately. A call names one, against replays."""
        return any(serial == own and self._state.now < at + _FRESH_SECONDS for at, own in self._serials)

    def audience(self) -> Audience:
        """Its rate is that at which patches reach the slow end of the swarm. One node in ten may be slower."""
        workers = [report for _, report in self.recent() if not report.is_relay]
        rates = sorted(it.bytes_per_second for it in workers if it.bytes_per_second)
        return Audience(rates[len(rates) // 10] if rates else None, any(it.share_bytes is not None for it in workers))

    def handle_reports(self, neighbour: Neighbour, message: Reports) -> None:
        now = self._state.now
        limits = neighbour.limits
        for raw in message.reports:
            if not limits.reports.take(now):
                return
            report = open_report(raw, self._swarm)
            earlier = self._heard.get(report.key)
            is_news = limits.new_reporters.take(now) if earlier is None else report.serial > earlier[1].serial
            if is_news and report.key != self._key:
                if earlier is None and len(self._heard) >= MAX_REPORTS:
                    self._evict()
                self._heard[report.key] = (now, report)
                self._routes[report.key] = neighbour.peer
                self._came_by.setdefault(report.key, neighbour.peer)
                if self._is_trainer:
                    self._state.actions.append(ReportReceived(self.vetted(report)))
                else:
                    self._to_pass_on[report.key] = report
                    self.deadline = min(self.deadline, self._state.now + _MERGE_SECONDS)
            elif earlier is not None and report.serial < earlier[1].serial:
                self.twins.note(report, earlier[1], now)
                self._state.send(neighbour.peer, Outdated(earlier[1].raw))

    def handle_outdated(self, neighbour: Neighbour, message: Outdated) -> None:
        """Acts on word that a report lost, or sends the word back the way that the report came, once for each."""
        if not neighbour.limits.reports.take(self._state.now):
            return
        winner = open_report(message.report, self._swarm)
        if winner.key == self._key:
            self._raise_serial(winner)
        elif (route := self.route_to(winner.key)) is not None:
            peer, serial = route
            if serial < winner.serial and self._warned_at.get(winner.key) != serial:
                self._warned_at[winner.key] = serial
                self._state.send(peer, message)

    def _raise_serial(self, winner: Report) -> None:
        """Raises this node's serial past that of a report which another run made under its identity."""
        state = self._state
        if winner.serial <= self.serial:
            return  # two of its own reports changed places on the way
        self.serial = self._contest.lose_to(winner, state.now, state.random)
        if winner.is_contested:
            # Not at once, or two twins that both keep their identity would answer each other without pause.
            self._refresh_at = state.now + _REFRESH_SECONDS
        else:
            self._reported = None
            self.tick()

    def tick(self) -> None:
        """Reports if this node's version, its engine or its route has changed, or if a refresh is due."""
        state = self._state
        upstream = self._upstream()
        is_due = state.now >= self._refresh_at
        if is_due:
            self._refresh_at = state.now + _REFRESH_SECONDS
            self._expire()
        if upstream is None:
            self._to_pass_on.clear()
            self._reported = None
            return
        news = upstream.peer, state.store.held, self.serving, self.slots, self.offer
        if is_due or news != self._reported:
            self._reported = news
            if self._fixed_vitals is None:
                state.actions.append(MeasureVitals())
            else:
                self.send_own_report(self._fixed_vitals)

    def send_own_report(self, vitals: Vitals) -> None:
        self.serial += 1
        self._serials.append((self._state.now, self.serial))
        self._to_pass_on[self._key] = sign(self._own_report(vitals), self._identity)
        self.pass_on()

    def pass_on(self) -> None:
        """Sends the waiting reports one hop towards the trainer."""
        self.deadline = math.inf
        while self._to_pass_on and (upstream := self._upstream()):
            batch = [self._to_pass_on.pop(key).raw for key in list(self._to_pass_on)[:MAX_ITEMS]]
            self._state.send(upstream.peer, Reports(batch))

    def _own_report(self, vitals: Vitals) -> Report:
        state = self._state
        share_bytes = 0 if state.store.share is None else state.store.share.size
        return Report(
            raw=b"",
            swarm=self._swarm,
            key=self._key,
            serial=self.serial,
            held=state.store.held,
            bytes_per_second=state.throughput.bytes_per_second,
            is_relay=self._is_relay,
            serving=self.serving,
            slots=self.slots,
            vitals=vitals,
            held_mark=self._marks.mark_at(state.store.held),
            serving_mark=self._marks.mark_at(self.serving),
            is_contested=self._contest.is_contested(state.now),
            holds_weights=state.holds_weights,
            offer=self.offer,
            share_bytes=share_bytes if state.is_partial else None,
        )

    def _expire(self) -> None:
        state = self._state
        self._heard = {report.key: self._heard[report.key] for _, report in self.recent()}
        self._came_by = {key: self._came_by[key] for key in self._heard}
        self._routes = {key: self._routes[key] for key in self._heard}
        self._warned_at = {key: serial for key, serial in self._warned_at.items() if key in self._heard}
        self.twins.expire(state.now)
        while self._serials and self._serials[0][0] + _FRESH_SECONDS < state.now:
            self._serials.popleft()

    def _evict(self) -> None:
        """Drops the latest reports of the neighbours that brought the most, since a member can make up any number."""
        counts = Counter(self._came_by.values())
        by_crowd = sorted(self._came_by, key=lambda key: counts[self._came_by[key]])
        for key in by_crowd[-(MAX_REPORTS // 8) :]:
            del self._heard[key], self._came_by[key], self._routes[key]
            self._to_pass_on.pop(key, None)

    def _upstream(self) -> Neighbour | None:
        """The neighbour that is nearest to the trainer."""
        if self._is_trainer:
            return None
        awake = (neighbour for neighbour in self._state.neighbours.values() if not neighbour.is_silent)
        nearest = min(awake, key=lambda neighbour: neighbour.status.hops, default=None)
        return nearest if nearest is not None and nearest.status.hops < NO_ROUTE - 1 else None
