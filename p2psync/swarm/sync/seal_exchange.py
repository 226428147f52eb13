"""Sending seals to the neighbours that lack them, and taking in those that arrive."""

from collections.abc import Sequence

from p2psync.protocol.messages import MAX_ITEMS, GetSeals, Records
from p2psync.protocol.records import Part, Seal
from p2psync.swarm.actions import Remember
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.transfer.chunks import ChunkExchange


class SealExchange:
    """Adds seals to the `SealHistory`, and acts on what is new: it tells neighbours, and drops patches that lost.

    It has no state of its own. Only `Swarm` calls it.
    """

    def __init__(self, state: SwarmState, history: SealHistory, chunks: ChunkExchange) -> None:
        self._state = state
        self._history = history
        self._chunks = chunks

    def add(self, seals: Sequence[Seal], sender: Neighbour | None) -> None:
        state = self._state
        history = self._history
        head = history.head_position
        fork = history.fork
        for seal in history.add(seals):
            self._settle_transfers(seal)
        if history.term != head.term:
            for attempt, transfer in list(self._chunks.transfers.items()):
                if transfer.seal is not None and not history.counts(transfer.seal):
                    self._chunks.drop(attempt)
        tip = state.store.tip
        is_newly_revoked = tip is not None and history.note_if_revoked(tip)
        if history.term != head.term or history.fork is not fork or is_newly_revoked:
            state.actions.append(Remember(history.evidence))
        if history.head_position != head or history.fork is not fork:
            for neighbour in state.neighbours.values():
                if neighbour is not sender:
                    self.tell(neighbour)

    def tell(self, neighbour: Neighbour) -> None:
        """Sends it the seals that, by its status, it has not heard: the head, a fork, or a rival of its own head."""
        history = self._history
        status = neighbour.status
        news = []
        if history.head is not None and status.head < history.head.position:
            news.append(history.head)
        own = history.at(status.head)
        if own is not None and own.mark != status.head_mark:
            news.append(own)
        if history.fork is not None and not status.is_forked and status.head.term <= history.term:
            self._state.send(neighbour.peer, Records([seal.raw for seal in history.fork]))
        if news:
            self._state.send(neighbour.peer, Records([seal.raw for seal in news]))

    def handle_get_seals(self, neighbour: Neighbour, message: GetSeals) -> None:
        state = self._state
        limit = neighbour.limits.answer_bytes
        if limit.has_some(state.now):
            seals = [seal.raw for seal in state.store.log if seal.position > message.after][:MAX_ITEMS]
            limit.take(state.now, sum(map(len, seals)) + len(state.store.log))
            state.send(neighbour.peer, Records(seals))

    def is_abandoned(self, part: Part) -> bool:
        """Whether it belongs to an attempt that, by the seals that came after, was never sealed."""
        seal = self._history.seals.get(part.position)
        return part.position <= self._history.head_position and (seal is None or seal.attempt != part.attempt)

    def _settle_transfers(self, seal: Seal) -> None:
        """Gives a new seal to its patch, and drops the unsealed attempts that it passes by."""
        for attempt, transfer in list(self._chunks.transfers.items()):
            if attempt == seal.attempt:
                transfer.seal = seal
            elif transfer.is_own:
                continue  # its encoder may still be writing, if this seal is a rival's
            elif transfer.seal is None and seal.header.parent < transfer.header.position <= seal.position:
                self._chunks.drop(attempt)
