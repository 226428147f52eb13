"""How to reach the head: by the next patches, or by fresh segments where those are fewer bytes or the only way.

Segments of a moving head need every patch to roll them forward. A node that is too slow for those has a neighbour pin
one version, and wants no patch until it has all of that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from p2psync.protocol.messages import GetManifest, GetSeals
from p2psync.protocol.records import NOTHING, Position, Seal, follows
from p2psync.swarm.actions import Assemble, Commit, Decode, EstimateFetch
from p2psync.swarm.events import FetchEstimated, MirroredSnapshot, Outcome, Settled
from p2psync.swarm.state.patch_transfer import PatchTransfer, bits_of
from p2psync.swarm.state.strikes import Strikes
from p2psync.swarm.state.swarm_state import Neighbour, PeerFault, SwarmState
from p2psync.swarm.status import Shortfall, Skip
from p2psync.swarm.sync.lag_detector import LagDetector
from p2psync.swarm.sync.pinning import Pinning
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.transfer.chunks import ChunkExchange

_PATCHES_AT_ONCE = 4
_ASK_SEALS_SECONDS = 1.0
_FIRST_MANIFEST_SECONDS = 3.0
_MAX_MANIFEST_SECONDS = 60.0
_MORE_MANIFEST_SECONDS = 1.0  # after each silence; a late answer still counts, so a slow link needs no more
_BETWEEN_SURVEYS_SECONDS = 1.0
_GRACE_SECONDS = 0.5  # or a neighbour that has failed need only be the first to claim each version
_RETRY_SECONDS = 5.0
_SOURCELESS_SECONDS = 5.0  # how long a patch may stand still while no neighbour offers the rest of it
_STALLED_SECONDS = 180.0  # and while one does
_MANIFEST_SHARE = 1 << 13  # a model's bytes for each byte that fetching its manifest is worth; a quarter is hashes


@dataclass
class _Survey:
    """A manifest that was asked for, to learn what fresh segments would cost."""

    peer: str
    deadline: float
    rival: tuple[Seal, int] | None  # when asking for the origin: the newest version, and its cost
    asks_pin: bool
    least: Position  # what an honest answer reaches


class DownloadPlanner:
    def __init__(
        self,
        state: SwarmState,
        history: SealHistory,
        exchange: ChunkExchange,
        has_base: bool,
        is_halted: Callable[[], bool],
    ) -> None:
        self._state = state
        self._history = history
        self._exchange = exchange
        self._has_base = has_base
        self._is_halted = is_halted
        self._is_busy = False  # a Commit or an Assemble has not settled
        self._survey: _Survey | None = None
        self._manifest_seconds = _FIRST_MANIFEST_SECONDS
        self._last_fresh_cost = 0
        self._bad_attempt: bytes | None = None
        self._paused_until = 0.0
        self._ask_seals_at = 0.0
        self._survey_at = 0.0
        self._reachable_at = self._unneeded_at = state.now
        self._overdue: dict[str, _Survey] = {}
        self._strikes = Strikes()  # for surveys that came to nothing
        self._pace = LagDetector()
        self._pinning = Pinning(state)
        self._last_held = NOTHING
        self._skipping_to = NOTHING
        self.last_skip: Skip | None = None

    @property
    def shortfall(self) -> Shortfall | None:
        """Set while this node is slower than the patch rate."""
        return self._pace.shortfall

    @property
    def is_working(self) -> bool:
        """The store has a job that the next step waits for."""
        return self._is_busy or (self._survey is not None and self._survey.deadline == math.inf)

    @property
    def may_assemble(self) -> bool:
        return not self.is_working and not self._is_halted() and self._state.now >= self._paused_until

    @property
    def unusable_patches(self) -> list[Seal]:
        """The next one, if it has come whole and its version must come as segments all the same."""
        line = self._history.line_from(self._state.store.tip, 1)
        return [seal for seal in line if seal.attempt == self._bad_attempt]

    def plan(self) -> None:
        state = self._state
        state.is_halted = self._is_halted()
        self._review_pace()
        if state.now < self._paused_until:
            return
        if state.is_halted or state.pin is not None:
            self._reachable_at = state.now
            self._want_nothing()
            return
        if self._survey is not None and state.now > self._survey.deadline:
            self._give_up_waiting(self._survey)
        line = self._line()
        if self._survey is None and not self._is_busy and state.now >= self._survey_at:
            ahead = [it for it in state.neighbours.values() if it.status.held > state.tip]
            ahead = [it for it in ahead if not self._history.is_superseded(it.status.held)]
            if not ahead or not self._is_worth_a_survey(line):
                self._unneeded_at = state.now
            elif not min(map(self._distrust, ahead)) or state.now > self._unneeded_at + _GRACE_SECONDS:
                self._ask_manifest(ahead, rival=None)
        # A first survey takes about a round trip, and whatever was fetched meanwhile might be wasted.
        is_first = self._manifest_seconds == _FIRST_MANIFEST_SECONDS
        is_waiting = self._survey is not None and is_first and not self._strikes.of(self._survey.peer)
        is_following = (line[-1].position if line else state.tip) >= self._history.head_position
        is_free = len(line) < _PATCHES_AT_ONCE and not self._is_on_base and state.download_limit.rate is None
        state.takes_pushes = is_following and is_free and not is_waiting
        self._exchange.want([] if is_waiting else self._transfers_along(line))
        self._ask_seals(line)
        self.advance()

    def advance(self) -> None:
        """Hand the store whatever it can now do with the next patch."""
        state = self._state
        wanted = self._exchange.wanted
        if self._is_busy or not wanted or not follows(wanted[0].header, state.store.tip):
            return
        transfer = wanted[0]
        if transfer.seal is not None and transfer.is_complete:
            self._is_busy = True
            state.actions.append(Commit(transfer.seal, tuple(transfer.parts)))
            return
        while transfer.parts_decoded < transfer.leading_parts:
            part = transfer.parts[transfer.parts_decoded]
            if bits_of(part.chunks) & ~transfer.have:
                break
            transfer.parts_decoded += 1
            state.actions.append(Decode(part))

    def handle_store_state(self) -> None:
        held = self._state.store.held
        if NOTHING < self._skipping_to <= held:
            if self._last_held != NOTHING and held.version > self._last_held.version + 1:
                self.last_skip = Skip(self._last_held, held)
            self._skipping_to = NOTHING
        self._last_held = max(self._last_held, held)  # a node with no room for two versions holds none in between

    def handle_settled(self, event: Settled) -> None:
        self._is_busy, self._reachable_at = False, self._state.now
        if (pin := self._state.pin) and pin.seal.attempt == event.attempt and event.outcome is not Outcome.DONE:
            self._pinning.give_up()
        if event.outcome is Outcome.BAD:
            self._bad_attempt = event.attempt
            self._exchange.drop(event.attempt)
        elif event.outcome is Outcome.RETRY:
            self.pause()

    def pause(self) -> None:
        self._paused_until = self._state.now + _RETRY_SECONDS
        self._want_nothing()

    def handle_manifest(self, neighbour: Neighbour, seal: Seal, manifest: bytes) -> None:
        survey = self._survey
        if survey is None or survey.deadline == math.inf:
            return
        if survey.peer != neighbour.peer:
            survey = self._overdue.get(neighbour.peer) if survey.rival is None else None
        if survey is not None:
            self._survey = survey
            self._overdue = {}
            survey.deadline = math.inf
            self._manifest_seconds = _FIRST_MANIFEST_SECONDS
            self._state.actions.append(EstimateFetch(neighbour.peer, seal, manifest))

    def handle_estimated(self, event: FetchEstimated) -> None:
        state = self._state
        survey = self._survey
        seal = event.seal
        cost = event.cost
        assert survey is not None  # an appraisal under way has no deadline
        if seal.position < survey.least:
            self._strikes.add(survey.peer)
        elif survey.rival is None:
            self._strikes.clear(survey.peer)
        is_void = self._is_halted() or not self._history.counts(seal if survey.rival is None else survey.rival[0])
        if is_void:
            survey.rival = None
        if cost is None or seal.position <= state.tip or is_void:
            self._end_survey()
            if cost is None:
                raise PeerFault("it sent a manifest that does not match its seal")
        elif survey.rival is not None:
            newest, newest_cost = survey.rival
            by_origin = cost + newest.total_bytes - seal.total_bytes
            self._assemble(
                seal if seal.position < newest.position and by_origin < newest_cost else newest, newest.position
            )
        elif survey.asks_pin and (self._needs_pin or cost < self._cost_by_patches(seal, self._line())):
            self._pinning.begin(survey.peer, seal, 0.0 if self.shortfall is None else self.shortfall.received)
            self._assemble(seal, seal.position)
        elif self._is_on_base and cost and seal.header.parent != NOTHING and (keepers := self._origin_keepers()):
            self._ask_manifest(keepers, rival=(seal, cost))
        elif cost < self._cost_by_patches(seal, self._line()):
            self._assemble(seal, seal.position)
        else:
            self._last_fresh_cost = cost
            self._end_survey()

    def handle_mirrored_snapshot(self, event: MirroredSnapshot) -> None:
        if self.may_assemble and self._history.counts(event.seal):
            self._state.pin = None
            self._assemble(event.seal, event.ready_at, event.manifest)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        """A pin outlasts a connection, so that a moment's break does not undo hours of download."""
        self._overdue.pop(neighbour.peer, None)
        if self._survey is not None and self._survey.peer == neighbour.peer and self._survey.deadline < math.inf:
            self._strikes.add(neighbour.peer)
            self._end_survey()

    @property
    def _is_on_base(self) -> bool:
        """A node with a base model and no version must see a manifest first: it may hold most segments already."""
        return self._has_base and self._state.store.tip is None

    @property
    def _may_ask_pin(self) -> bool:
        return self.shortfall is not None and self._pinning.may_ask

    @property
    def _needs_pin(self) -> bool:
        """However few segments it lacks, they would come from versions that its patches never reach."""
        return self._may_ask_pin and self._state.store.held < self._state.tip

    def _review_pace(self) -> None:
        state = self._state
        head = self._history.head
        if head is None or state.store.held >= head.position or self._is_halted():
            self._pace.reset()
        else:
            self._pace.observe(state.now, head, state.counters.useful_bytes)
        self._pinning.review()
        if state.pin is not None and (self._is_halted() or not self._history.counts(state.pin.seal)):
            state.pin = None

    def _want_nothing(self) -> None:
        self._state.takes_pushes = False
        self._exchange.want([])

    def _line(self) -> list[Seal]:
        line = [] if self._is_on_base else self._history.line_from(self._state.store.tip, _PATCHES_AT_ONCE)
        return [] if line and line[0].attempt == self._bad_attempt else line

    def _transfers_along(self, line: list[Seal]) -> list[PatchTransfer]:
        transfers = []
        for seal in line:
            transfers.append(self._exchange.transfer_for(seal.header))
            transfers[-1].seal = seal
        if len(line) < _PATCHES_AT_ONCE and not self._is_on_base:
            last = line[-1] if line else self._state.store.tip
            unsealed = [
                transfer
                for transfer in self._exchange.transfers.values()
                if transfer.seal is None and follows(transfer.header, last)
            ]
            if unsealed:  # more than one means that a trainer died on the earlier ones
                transfers.append(max(unsealed, key=lambda transfer: transfer.header.position))
        return [transfer for transfer in transfers if not transfer.is_own]

    def _is_worth_a_survey(self, line: list[Seal]) -> bool:
        head = self._history.head
        if head is None or head.position <= self._state.tip:
            return False
        cost = self._cost_by_patches(head, line)
        if cost == math.inf or self._needs_pin:
            return True
        if head.header.parent == self._state.tip or self._state.store.tip is None:
            return False  # a patch is never larger than the segments that it touches
        return cost > max(self._last_fresh_cost, head.header.model_bytes // _MANIFEST_SHARE)

    def _cost_by_patches(self, goal: Seal, line: list[Seal]) -> float:
        tip = self._state.store.tip
        if not self._can_get_next_patch(line) or (tip is not None and goal.total_bytes < tip.total_bytes):
            return math.inf
        here = sum(transfer.bytes_here for transfer in self._exchange.transfers.values())
        return goal.total_bytes - (0 if tip is None else tip.total_bytes) - here

    def _can_get_next_patch(self, line: list[Seal]) -> bool:
        state = self._state
        neighbours = state.neighbours.values()
        transfer = line and self._exchange.transfers.get(line[0].attempt)
        is_logged = any(neighbour.status.can_continue(state.tip) for neighbour in neighbours)
        if not line:
            tip = state.store.tip
            is_known_bad = self._history.line_from(tip, 1) != []
            can_ask = tip is not None and is_logged and not is_known_bad and not self._history.is_dead_end(tip)
            return can_ask and state.now < self._reachable_at + _SOURCELESS_SECONDS
        if not transfer or not transfer.parts:
            return is_logged and (not transfer or state.now < transfer.progress_at + _SOURCELESS_SECONDS)
        if transfer.is_own or transfer.is_complete:
            return True
        patience = _STALLED_SECONDS if self._exchange.has_source(transfer) else _SOURCELESS_SECONDS
        return state.now < transfer.progress_at + patience

    def _ask_seals(self, line: list[Seal]) -> None:
        state = self._state
        last = line[-1].position if line else state.tip
        keepers = [neighbour for neighbour in state.neighbours.values() if neighbour.status.can_continue(last)]
        if line or not keepers:
            self._reachable_at = state.now
        has_gap = len(line) < _PATCHES_AT_ONCE and NOTHING < last < self._history.head_position
        if has_gap and keepers and state.now >= self._ask_seals_at:
            self._ask_seals_at = state.now + _ASK_SEALS_SECONDS
            state.send(state.random.choice(keepers).peer, GetSeals(last))

    def _origin_keepers(self) -> list[Neighbour]:
        return [neighbour for neighbour in self._state.neighbours.values() if neighbour.status.has_origin]

    def _distrust(self, neighbour: Neighbour) -> int:
        return self._strikes.of(neighbour.peer) + (self._pinning.distrust(neighbour) if self._may_ask_pin else 0)

    def _ask_manifest(self, candidates: list[Neighbour], rival: tuple[Seal, int] | None) -> None:
        state = self._state
        asks_pin = rival is None and self._may_ask_pin
        lowest = min(map(self._distrust, candidates))
        neighbour = state.random.choice([it for it in candidates if self._distrust(it) == lowest])
        after_tip = state.tip._replace(version=state.tip.version + 1)  # a pin may be an older one that is shared
        least = NOTHING if rival is not None else after_tip if asks_pin else neighbour.status.held
        self._survey = _Survey(neighbour.peer, state.now + self._manifest_seconds, rival, asks_pin, least)
        state.send(neighbour.peer, GetManifest(rival is not None, state.tip if asks_pin else None))

    def _give_up_waiting(self, survey: _Survey) -> None:
        self._strikes.add(survey.peer)
        self._manifest_seconds = min(self._manifest_seconds + _MORE_MANIFEST_SECONDS, _MAX_MANIFEST_SECONDS)
        self._end_survey()
        if survey.rival is None:
            self._overdue[survey.peer] = survey
            self._survey_at = self._state.now

    def _end_survey(self) -> None:
        survey, self._survey, self._survey_at = self._survey, None, self._state.now + _BETWEEN_SURVEYS_SECONDS
        if survey is not None and survey.rival is not None:
            self._assemble(survey.rival[0], survey.rival[0].position)

    def _assemble(self, seal: Seal, ready_at: Position, manifest: bytes | None = None) -> None:
        self._survey = None
        self._is_busy = True
        self._last_fresh_cost = 0
        self._skipping_to, self._unneeded_at = seal.position, self._state.now
        self._state.actions.append(Assemble(seal, ready_at, manifest))
