"""Fetching a piece for a neighbour that no other of its neighbours can give it.

An errand goes to a neighbour that has the piece, or else one hop nearer to the trainer. The signer is a neighbour of
every owner, so any node with a route to it can get any piece, even from an owner that has no other way out.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from p2psync.bounded import BoundedDict
from p2psync.protocol.limits import MAX_ERRANDS
from p2psync.protocol.messages import Chunk, Get, GetParts, Got, Have, Piece, Refusal, SegmentData, is_table
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import MAX_CHUNKS, NOTHING, Position
from p2psync.swarm.actions import Carry
from p2psync.swarm.events import Carried, Outcome
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.uploads import Uploader

_MOST_FOR_ONE = MAX_ERRANDS * 3 // 4  # so that no neighbour can take every place
_SURVEY_SECONDS = 0.3  # between requests for what the neighbours have of a patch
_SEARCH_SECONDS = 1.0  # for a holder, where there is no nearer node to ask
_REPEAT_SECONDS = 2.0  # after which a request, or its answer, may have been lost
_LIFE_SECONDS = 20.0
_KEPT_SECONDS = 2.0  # in which a piece that was carried is served again without a new errand
_KEYS_FOLLOWED = 4


@dataclass
class _Errand:
    """One piece that neighbours wait for."""

    since: float
    askers: set[str]
    source: str | None = None  # that it has been asked of
    asked_at: float = 0.0
    failed: set[str] = field(default_factory=set)
    is_checking: bool = False


@dataclass
class _Survey:
    """What the neighbours have announced of one patch, since the first errand for it."""

    holders: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    due_at: float = 0.0


class ErrandRunner:
    """Runs errands. It owns them until their pieces are checked, and then queues those with the `Uploader`.

    `Swarm` gives it each `Get` that is an errand, and offers it every piece and refusal before the fetchers.
    """

    def __init__(self, state: SwarmState, chunks: ChunkExchange, uploader: Uploader) -> None:
        self._state = state
        self._chunks = chunks
        self._uploader = uploader
        self._errands: dict[Piece, _Errand] = {}
        self._surveys = BoundedDict[bytes, _Survey](_KEYS_FOLLOWED)
        self._carried_at = BoundedDict[Piece, float](MAX_ERRANDS)
        self.hops = 0  # of this node, as last told to its neighbours

    @property
    def is_active(self) -> bool:
        return bool(self._errands)

    def handle_get(self, neighbour: Neighbour, message: Get) -> None:
        state = self._state
        key = message.key
        own, coming = self._own_pieces(key)
        for index in dict.fromkeys(message.indexes):
            piece = key, index
            if own >> index & 1 or state.now < self._carried_at.get(piece, -_KEPT_SECONDS) + _KEPT_SECONDS:
                self._serve(neighbour, piece)
            elif not self._exists(piece):
                state.send(neighbour.peer, Refusal(key, index, "missing"))
            elif piece in self._errands:
                self._errands[piece].askers.add(neighbour.peer)
            elif coming >> index & 1 or self._is_full_for(neighbour):
                state.send(neighbour.peer, Refusal(key, index, "busy"))
            else:
                self._errands[piece] = _Errand(state.now, {neighbour.peer})
                self._pursue(piece)

    def handle_have(self, neighbour: Neighbour, message: Have) -> None:
        if (survey := self._surveys.get(message.key)) is not None:
            survey.holders[neighbour.peer] |= message.pieces
            self.tick()

    def takes_piece(self, neighbour: Neighbour, piece: Chunk | SegmentData, size: int) -> bool:
        """Has the store check the piece if an errand asked this neighbour for it, and returns whether one did."""
        state = self._state
        key = piece.key
        errand = self._errands.get((key, piece.index))
        if errand is None or errand.source != neighbour.peer or errand.is_checking:
            return False
        state.send(neighbour.peer, Got(key, piece.index))
        state.download_limit.spend(size, state.now)
        neighbour.limits.earn(size)
        errand.is_checking = True
        transfer = self._chunks.find(key)
        part = None if transfer is None else part_holding(transfer.parts, piece.index)
        state.actions.append(Carry(neighbour.peer, piece, part))
        return True

    def takes_refusal(self, neighbour: Neighbour, refusal: Refusal) -> bool:
        piece = refusal.key, refusal.index
        errand = self._errands.get(piece)
        if errand is None or errand.source != neighbour.peer or errand.is_checking:
            return False
        errand.source = None
        if refusal.reason == "early":
            self._refuse(refusal)
        elif refusal.reason == "missing":
            errand.failed.add(neighbour.peer)
            self._pursue(piece)
        return True

    def handle_carried(self, event: Carried) -> None:
        state = self._state
        piece = event.key, event.index
        errand = self._errands.get(piece)
        if errand is not None and event.outcome is Outcome.DONE:
            del self._errands[piece]
            self._carried_at.pop(piece, None)
            self._carried_at[piece] = state.now
            for asker in filter(None, map(state.neighbours.get, sorted(errand.askers))):
                self._serve(asker, piece)
        elif errand is not None:
            errand.failed.add(event.peer)
            errand.source = None
            errand.is_checking = False
        if event.outcome is not Outcome.RETRY and (source := state.neighbours.get(event.peer)):
            source.ban_score.judge_hash(event.outcome is Outcome.DONE)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for survey in self._surveys.values():
            survey.holders.pop(neighbour.peer, None)
        for errand in self._errands.values():
            if errand.source == neighbour.peer and not errand.is_checking:
                errand.source = None

    def tick(self) -> None:
        for piece, errand in list(self._errands.items()):
            if self._state.now > errand.since + _LIFE_SECONDS:
                self._refuse(Refusal(*piece, "busy"))
            elif errand.source is None:
                self._pursue(piece)
            elif not errand.is_checking and self._state.now > errand.asked_at + _REPEAT_SECONDS:
                self._ask(piece, errand.source, is_errand=True)  # a source that has the piece serves it all the same

    def _pursue(self, piece: Piece) -> None:
        """Ask a holder for the piece, or else a node that is nearer to the trainer."""
        state = self._state
        key, index = piece
        errand = self._errands[piece]
        position = self._position_of(key)
        usable = [it for it in state.neighbours.values() if not it.is_silent and it.profile.holds_weights]
        usable = [it for it in usable if it.peer not in errand.failed and it.peer not in errand.askers]
        holders = [it for it in usable if self._held_by(it, key, position) >> index & 1]
        free = [it for it in holders if is_table(key) or not it.status.is_seeding(position)]
        nearer = [it for it in usable if it.status.hops < self.hops and it.speaks_format_2]
        if holders and not free:
            self._refuse(Refusal(key, index, "early"))
        elif not state.download_limit.allows(state.now):
            return
        elif free or nearer:
            source = state.random.choice(free) if free else min(nearer, key=lambda it: it.status.hops)
            self._ask(piece, source.peer, is_errand=not free)
        elif state.now > errand.since + _SEARCH_SECONDS:
            self._refuse(Refusal(key, index, "missing"))
        if not holders and not is_table(key):
            self._survey(key, usable)

    def _ask(self, piece: Piece, source: str, is_errand: bool) -> None:
        errand = self._errands[piece]
        errand.source = source
        errand.asked_at = self._state.now
        self._state.send(source, Get(piece[0], [piece[1]], 1, is_errand=is_errand))

    def _survey(self, attempt: bytes, neighbours: list[Neighbour]) -> None:
        """Neighbours only announce the chunks that this node wants for itself, so ask them about the rest."""
        survey = self._surveys.setdefault(attempt, _Survey())
        if self._state.now >= survey.due_at:
            survey.due_at = self._state.now + _SURVEY_SECONDS
            for neighbour in neighbours:
                self._state.send(neighbour.peer, GetParts(attempt, MAX_CHUNKS))

    def _held_by(self, neighbour: Neighbour, key: bytes, position: Position) -> int:
        if is_table(key):
            return neighbour.segments_of(key) if neighbour.status.tip == position else 0
        if neighbour.status.has_patch(position):
            return -1
        survey = self._surveys.get(key)
        return 0 if survey is None else survey.holders[neighbour.peer]

    def _own_pieces(self, key: bytes) -> tuple[int, int]:
        """The pieces of a key that this node has, and those that it is fetching for itself."""
        store = self._state.store
        if (transfer := self._chunks.find(key)) is not None:
            return transfer.have, transfer.needed
        if store.share is None:
            return -1, 0
        if not is_table(key):
            return store.share.log_chunks.get(key, 0), 0
        offered = store.share.offered.bits
        return offered, store.share.wanted.bits & ~offered

    def _exists(self, piece: Piece) -> bool:
        """Whether this node knows the piece's hash."""
        key, index = piece
        if is_table(key):
            return key == self._state.store.table and index < self._state.store.segments
        transfer = self._chunks.find(key)
        return self._position_of(key) != NOTHING if transfer is None else bool(transfer.known >> index & 1)

    def _position_of(self, key: bytes) -> Position:
        if is_table(key):
            return self._state.tip
        if (transfer := self._chunks.find(key)) is not None:
            return transfer.header.position
        return next((seal.position for seal in reversed(self._state.store.log) if seal.attempt == key), NOTHING)

    def _is_full_for(self, neighbour: Neighbour) -> bool:
        own = sum(neighbour.peer in errand.askers for errand in self._errands.values())
        return len(self._errands) >= MAX_ERRANDS or own >= _MOST_FOR_ONE

    def _serve(self, neighbour: Neighbour, piece: Piece) -> None:
        self._uploader.handle_get(neighbour, Get(piece[0], [piece[1]], 1), servable=-1)

    def _refuse(self, refusal: Refusal) -> None:
        for peer in sorted(self._errands.pop((refusal.key, refusal.index)).askers & self._state.neighbours.keys()):
            self._state.send(peer, refusal)
