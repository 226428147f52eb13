"""The `Holdings` message, by which a partial node tells its neighbours which segments it holds."""

from blake3 import blake3

from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.messages import GetHoldings, Holdings, encode_message
from p2psync.protocol.records import MARK_BYTES
from p2psync.swarm.state.swarm_state import Neighbour, PeerHoldings, SwarmState


class HoldingsExchange:
    """Keeps this node's holdings and their mark, and fetches a neighbour's whenever its status names other ones.

    They can be large and seldom change, so each status carries only the mark. Only `Swarm` calls it.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._own = Holdings()
        self.mark = _mark_of(self._own) if state.is_partial else b""

    def handle_store_state(self) -> None:
        store = self._state.store
        if store.share is None:
            return
        own = Holdings(store.table, store.share.wanted.bitmap, store.share.offered.bitmap)
        if own != self._own:
            self._own = own
            self.mark = _mark_of(own)

    def handle_status(self, neighbour: Neighbour) -> None:
        if neighbour.status.is_partial and neighbour.status.holdings_mark != neighbour.holdings.mark:
            self._state.send(neighbour.peer, GetHoldings())

    def handle_get(self, neighbour: Neighbour) -> None:
        if self.mark and neighbour.limits.answer_bytes.take(self._state.now, 2 * len(self._own.wanted)):
            self._state.send(neighbour.peer, self._own)

    def handle_holdings(self, neighbour: Neighbour, message: Holdings) -> None:
        wanted = SegmentSet(message.wanted)
        offered = wanted if message.offered == message.wanted else SegmentSet(message.offered)
        neighbour.holdings = PeerHoldings(_mark_of(message), message.table, wanted, offered)


def offers_all(state: SwarmState, neighbours: list[Neighbour], wanted: int) -> bool:
    """Whether these neighbours have, between them, a set of the segments in this node's table."""
    for neighbour in neighbours:
        wanted &= ~neighbour.segments_of(state.store.table)
    return not wanted


def _mark_of(holdings: Holdings) -> bytes:
    return blake3(encode_message(holdings)).digest(MARK_BYTES)
