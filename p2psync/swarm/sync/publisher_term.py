"""Whether a trainer may publish, and at which position: restarts, takeovers, new keys and handovers."""

import math
from enum import Enum, auto

from p2psync.errors import Error, ForkError, NetworkError, ReplacedError
from p2psync.protocol.records import NOTHING, Position, Term
from p2psync.swarm.config import TermConfig
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.status import TermPhase, describe_fork
from p2psync.swarm.sync.seal_history import SealHistory

LISTEN_SECONDS = 2.0  # at a start, for news that the home is no longer the swarm's trainer
REDIAL_SECONDS = 12.0  # by then every worker that knows this address has dialled it
SYNC_SECONDS = 30.0  # without progress
CHASE_SECONDS = 10.0  # after a head that the old trainer keeps moving


class _Basis(Enum):
    """What a trainer's next version builds on."""

    OWN_PAST = auto()  # the versions of its own home, if it has any
    NEW_KEY = auto()  # the swarm's weights, since its key is of a later generation and its home has no past
    TAKEOVER = auto()  # the swarm's weights, in the next epoch


class PublisherTerm:
    """Decides whether this trainer may publish, and at which position.

    Positions are saved to disk before use, and `reserved` is the latest. A seal beyond it is therefore another
    trainer's. `PublishSequence` moves the term through its phases:

        LISTENING   It waits for its neighbours' news and, unless its basis is OWN_PAST, for their weights.
            | `listen` finds that it has heard enough
        HANDOVER    If a new term begins, it seals the held weights again, at `handover_position`.
            | `activate`, whether or not there was a handover
        ACTIVE      It publishes.

    The first reservation makes the basis OWN_PAST for good, and the node then follows no other trainer.
    A fork or a successor is not a phase: `obstacle` finds it in the history, in whichever phase it becomes known.
    """

    def __init__(self, state: SwarmState, history: SealHistory, config: TermConfig) -> None:
        self._state = state
        self._history = history
        self.credentials = config.credentials
        self.reserved = config.reserved
        self.phase = TermPhase.LISTENING
        self._basis = _basis_of(config)
        self._has_had_owners = config.has_had_owners
        self._needs_news = config.takeover or (config.is_guest and config.reserved == NOTHING)
        self._reserved_at_start = config.reserved
        self._inherited = config.reserved
        self._started_at = state.now
        self._heard_at = math.inf if self._needs_news else state.now  # when it first knew the swarm's head
        self._progress: object = None  # of the sync; any change in it is progress
        self._progress_at = state.now
        self._first_goal = NOTHING
        self._chase_until = math.inf

    @property
    def may_follow(self) -> bool:
        """Whether the node may fetch the head. A trainer fetches only its own versions, to repair its home."""
        return self._basis is not _Basis.OWN_PAST or self._history.head_position <= self.reserved

    @property
    def inherited(self) -> Position:
        """Where the versions end that this run goes on from. Any later one is its own, or a rival's."""
        return self._inherited if self._basis is _Basis.OWN_PAST else self._history.head_position

    def listen(self, untried_addresses: int) -> None:
        """Moves on to HANDOVER once it knows enough to publish, or to say why not. Call it until it has."""
        lacks_own_weights = self._has_had_owners and bool(self._state.store.missing)
        must_sync = self._basis is not _Basis.OWN_PAST or lacks_own_weights
        if self._has_listened(untried_addresses) and (not must_sync or self._has_synced()):
            self.phase = TermPhase.HANDOVER

    def activate(self) -> None:
        self.phase = TermPhase.ACTIVE

    def obstacle(self) -> Error | None:
        """Says why this trainer may not publish, if it may not."""
        head = self._history.head
        generation = self.credentials.generation
        position = self._history.head_position
        newest = max(position.generation, self.reserved.generation)
        is_same_generation = head is not None and position.generation == generation
        is_other_key = head is not None and head.header.grant != self.credentials.raw_grant
        if newest > generation or (is_same_generation and is_other_key):
            return ReplacedError(
                f"this trainer's key has been replaced: the swarm has another, of generation {newest}. Use that "
                f"one, or make a newer one with 'p2psync key replace --generation {newest + 1}'"
            )
        if self._is_stranded and self._state.now > self._started_at + SYNC_SECONDS:
            return NetworkError(
                "a takeover must reach a node that knows a version: give the address of one, and the newest invite. "
                "A swarm that never had a version needs no takeover"
            )
        if self._basis is _Basis.TAKEOVER or not is_same_generation:
            return None
        cure = "start the one that should go on with takeover=True (--takeover)"
        if self._history.fork is not None:
            return ForkError(f"{describe_fork(self._history.fork)}: stop both, and {cure}")
        if position <= self.reserved:
            return None
        if self.reserved != NOTHING and self.reserved.generation == generation and position.epoch > self.reserved.epoch:
            return ReplacedError(f"another trainer has taken this swarm over, in epoch {position.epoch}")
        return ForkError(
            f"another trainer has published version {position.version} with this key, and a second would fork the "
            f"swarm: {cure}"
        )

    def handover_position(self) -> Position | None:
        """Where to seal the held weights again, unchanged, so that the swarm hears at once of a new term."""
        held = self._state.store.held
        term = self._next_term()
        head = self._history.head_position
        if held.generation < self.credentials.generation:
            own = self._reserved_at_start
            is_safe = held.term == own.term and held <= own  # else it may be a thief's
        else:  # past a fork, or behind the head, some nodes would go back to a number that they have used
            is_safe = held == head and self._history.fork is None
        if held == NOTHING or held.term >= term or not is_safe:
            return None
        return Position(*term, held.version)

    def last_used(self, floor: Position) -> Position:
        """The position after which the next version comes. `floor` is the newest that the home has held."""
        head = self._history.head_position
        heard = head.version if head.generation == self.credentials.generation else 0
        return Position(*self._next_term(), max(self.reserved.version, floor.version, heard))

    def note_reserved(self, position: Position) -> None:
        """Takes note that the position is on disk."""
        self._inherited = self.inherited
        self.reserved = position
        self._basis = _Basis.OWN_PAST

    @property
    def _is_stranded(self) -> bool:
        """Whether it takes over with neither a past nor news, and so cannot know which epoch is free."""
        return self._basis is _Basis.TAKEOVER and self.reserved == NOTHING and self._history.head is None

    def _next_term(self) -> Term:
        generation = self.credentials.generation
        head = self._history.head_position
        held = self._state.store.held
        epoch = max((it.epoch for it in (head, self.reserved) if it.generation == generation), default=None)
        if epoch is None:
            return generation, 0
        # To build on anything but its own last seal would be a fork.
        has_lost_own_seal = NOTHING < held < head and head.term == self.reserved.term
        if self._basis is _Basis.TAKEOVER or has_lost_own_seal:
            return generation, epoch + 1
        return generation, epoch

    def _has_listened(self, untried_addresses: int) -> bool:
        """Whether every known address has answered or failed, or has had its time."""
        state = self._state
        # A neighbour sends its head and its status before it answers a ping.
        answered = [neighbour.round_trip.is_measured for neighbour in state.neighbours.values()]
        if any(answered) and self._history.head is not None:
            self._heard_at = min(self._heard_at, state.now)
        if self._heard_at <= state.now and not untried_addresses and all(answered):
            return True
        return state.now >= min(self._heard_at + LISTEN_SECONDS, self._started_at + REDIAL_SECONDS)

    def _has_synced(self) -> bool:
        """Whether it holds the newest weights on offer, or has waited long enough for them."""
        state = self._state
        held = self._state.store.held
        progress = (held, state.counters.useful_bytes, self._is_stranded)
        if progress != self._progress:
            self._progress = progress
            self._progress_at = state.now
        if self._is_stranded:
            return False
        offered = max([state.mirrored, *(it.status.held for it in state.neighbours.values())])
        goal = min(offered, self._history.head_position)  # a claim counts as far as a seal backs it
        only_meets_relays = {it.profile.holds_weights for it in state.neighbours.values()} == {False}
        if goal == NOTHING and (held == NOTHING or only_meets_relays):
            goal = self._history.head_position  # whoever holds it has yet to connect
        if self._first_goal == NOTHING:
            self._first_goal = goal
        if held >= self._first_goal:
            self._chase_until = min(self._chase_until, state.now + CHASE_SECONDS)
        is_halted = self._history.fork is not None and held != NOTHING
        return held >= goal or is_halted or state.now > min(self._progress_at + SYNC_SECONDS, self._chase_until)


def _basis_of(config: TermConfig) -> _Basis:
    """A home with a past of its own and a new key goes on from that past: what came after may be a thief's."""
    if config.takeover:
        return _Basis.TAKEOVER
    if config.reserved == NOTHING and config.credentials.generation > 0:
        return _Basis.NEW_KEY
    return _Basis.OWN_PAST
