"""Whether a trainer may publish, and at which position."""

import math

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


class PublisherTerm:
    """`reserved` is the last position that this home handed out, so any seal past it is another trainer's."""

    def __init__(self, state: SwarmState, history: SealHistory, config: TermConfig) -> None:
        credentials = config.credentials
        reserved = config.reserved
        takeover = config.takeover
        is_guest = config.is_guest
        self.phase = TermPhase.LISTENING
        self._state = state
        self._history = history
        self.credentials = credentials
        self.reserved = reserved
        self._is_taking_over = takeover
        # A home with a past of its own and a new key goes on from that past: what came after may be a thief's.
        self._is_syncing = takeover or (reserved == NOTHING and credentials.generation > 0)
        self._needs_news = takeover or (is_guest and reserved == NOTHING)
        self._last_own = reserved
        self._inherited = reserved
        self._heard_at = math.inf
        self._started_at = self._progress_at = state.now
        self._progress: object = None
        self._first_goal = NOTHING
        self._chase_until = math.inf

    @property
    def may_follow(self) -> bool:
        """A trainer's node fetches its own versions, to mend its home, and no other trainer's."""
        return self._is_syncing or self._history.head_position <= self.reserved

    @property
    def inherited(self) -> Position:
        """Where the versions end that this run goes on from. Any later one is its own, or a rival's."""
        return self._history.head_position if self._is_syncing else self._inherited

    def has_heard_enough(self, untried_addresses: int) -> bool:
        """Whether it knows enough to publish, or to say why not. Ask a few times a second until it does."""
        state = self._state
        # A neighbour sends its head and its status before it answers a ping.
        answered = [neighbour.round_trip.is_measured for neighbour in state.neighbours.values()]
        if not self._needs_news:
            self._heard_at = self._started_at
        elif any(answered) and self._history.head is not None:
            self._heard_at = min(self._heard_at, state.now)
        has_heard = self._heard_at <= state.now and not untried_addresses and all(answered)
        listens_until = min(self._heard_at + LISTEN_SECONDS, self._started_at + REDIAL_SECONDS)
        has_listened = has_heard or state.now >= listens_until
        return has_listened and (not self._is_syncing or self._has_synced())

    def obstacle(self) -> Error | None:
        head = self._history.head
        generation = self.credentials.generation
        position = self._history.head_position
        newest = max(position.generation, self.reserved.generation)
        is_same_generation = head is not None and position.generation == generation
        if newest > generation or (is_same_generation and head and head.header.grant != self.credentials.raw_grant):
            return ReplacedError(
                f"this trainer's key has been replaced: the swarm has another, of generation {newest}. Use that "
                f"one, or make a newer one with 'p2psync key replace --generation {newest + 1}'"
            )
        if self._is_stranded and self._state.now > self._started_at + SYNC_SECONDS:
            return NetworkError(
                "a takeover must reach a node that knows a version: give the address of one, and the newest invite. "
                "A swarm that never had a version needs no takeover"
            )
        if self._is_taking_over or not is_same_generation:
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
            is_fitting = held.term == self._last_own.term and held <= self._last_own  # else it may be a thief's
        else:  # past a fork, or behind the head, some nodes would go back to a number that they have used
            is_fitting = held == head and self._history.fork is None
        return Position(*term, held.version) if held != NOTHING and held.term < term and is_fitting else None

    def last_used(self, floor: Position) -> Position:
        """The next version comes after this. `floor` is the newest position that the home has held."""
        head = self._history.head_position
        heard = head.version if head.generation == self.credentials.generation else 0
        return Position(*self._next_term(), max(self.reserved.version, floor.version, heard))

    def note_reserved(self, position: Position) -> None:
        """It is on disk."""
        self._inherited = self.inherited
        self.reserved = position
        self._is_taking_over = False
        self._is_syncing = False

    @property
    def _is_stranded(self) -> bool:
        """With neither a past nor news, it cannot know which epoch is free."""
        return self._is_taking_over and self.reserved == NOTHING and self._history.head is None

    def _next_term(self) -> Term:
        generation = self.credentials.generation
        head = self._history.head_position
        held = self._state.store.held
        epoch = max((it.epoch for it in (head, self.reserved) if it.generation == generation), default=None)
        if epoch is None:
            return generation, 0
        # To build on anything but its own last seal would be a fork.
        has_lost_own_seal = NOTHING < held < head and head.term == self.reserved.term
        return generation, epoch + (self._is_taking_over or has_lost_own_seal)

    def _has_synced(self) -> bool:
        state = self._state
        held = self._state.store.held
        if (progress := (held, state.counters.useful_bytes, self._is_stranded)) != self._progress:
            self._progress = progress
            self._progress_at = state.now
        if self._is_stranded:
            return False
        offered = max([state.mirrored, *(it.status.held for it in state.neighbours.values())])
        goal = min(offered, self._history.head_position)  # a claim counts as far as a seal backs it
        if goal == NOTHING and held == NOTHING:
            goal = self._history.head_position  # whoever holds it has yet to connect
        if self._first_goal == NOTHING:
            self._first_goal = goal
        if held >= self._first_goal:
            self._chase_until = min(self._chase_until, state.now + CHASE_SECONDS)
        is_halted = self._history.fork is not None and held != NOTHING
        return held >= goal or is_halted or state.now > min(self._progress_at + SYNC_SECONDS, self._chase_until)
