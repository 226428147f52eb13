"""What the scheduler knows of one engine: its node's last report, and the work that it has."""

from functools import cached_property

from p2psync.ipc.node_label import node_label
from p2psync.protocol.offers import Ability
from p2psync.protocol.records import Position, Report, peer_id_of
from p2psync.protocol.rollouts import Request

QUIET_SECONDS = 12.0  # a node reports every 5 s

_WEIGHT_OF_THE_LATEST = 0.1
_MOST_SAMPLES = 32  # in a slice, whose room is free only once the longest has ended
_MOST_SAMPLES_WITHOUT_EXCHANGES = 256


class KnownEngine:
    """One node that offers rollouts. `Scheduler` owns one for each, and keeps its load.

    Load and capacity count samples. For an engine of release 0.1.0, they count requests.
    """

    def __init__(self, report: Report, now: float) -> None:
        self.key = report.key
        self.load = 0
        self.last_turn = 0  # orders the engines by when each last got work
        self.seconds = 0.0  # that its slices have lately taken, or 0 before the first
        self.answered_at = 0.0
        self.note_report(report, now)

    def note_report(self, report: Report, now: float) -> None:
        self.report = report
        self.heard_at = now
        self.has_failed = False  # since its last report or its last good answer
        self.has_exchanges = bool(report.offer.abilities & Ability.EXCHANGES)
        self.abilities = report.offer.abilities if self.has_exchanges else int(Ability.TRUNCATION)
        self.capacity = max(report.offer.capacity if self.has_exchanges else report.slots, 1)
        self.may_have_cache = not self.has_exchanges or bool(self.abilities & Ability.PREFIX_CACHE)

    def note_answer(self, seconds: float, now: float) -> None:
        self.has_failed = False
        self.seconds += (seconds - self.seconds) * (_WEIGHT_OF_THE_LATEST if self.seconds else 1)
        self.answered_at = now

    @cached_property
    def id(self) -> str:
        return peer_id_of(self.key)

    @property
    def label(self) -> str:
        return node_label(self.report.vitals.name, self.id)

    @property
    def most_samples(self) -> int:
        """How large a slice it should get."""
        if not self.has_exchanges:
            return _MOST_SAMPLES_WITHOUT_EXCHANGES
        return min(max(self.capacity // max(self.report.slots, 1), 1), _MOST_SAMPLES)

    def is_offering(self, now: float) -> bool:
        return bool(self.report.slots) and now - self.heard_at < QUIET_SECONDS

    def suits(self, oldest: Position, needs: int) -> bool:
        return self.report.serving.version >= oldest.version and not needs & ~self.abilities

    def has_room(self, may_queue: bool) -> bool:
        """With `may_queue`, it also takes work that must wait there, so that it does not idle for a round trip."""
        queued = max(self.capacity // 2, 1) if may_queue and self.has_exchanges else 0
        return self.load < self.capacity + queued and not self.has_failed

    def load_of(self, request: Request) -> int:
        if not self.has_exchanges:
            return 1
        if request.may_share_batch or self.abilities & Ability.BATCHES_SEEDED:
            return min(request.sample_count, self.capacity)
        return self.capacity  # it runs alone
