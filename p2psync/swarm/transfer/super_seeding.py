"""Super-seeding: the trainer pushes each chunk of a new patch once, unasked, to one of its neighbours.

That way none of its uplink goes to a second copy while a first one waits.
"""

from collections import defaultdict
from functools import reduce
from operator import or_

from p2psync.bounded import BoundedDict
from p2psync.protocol.messages import Have, Piece, Pushing
from p2psync.protocol.records import NOTHING, Part, Position
from p2psync.swarm.state.outbox import QueuedRequest
from p2psync.swarm.state.patch_transfer import PatchTransfer, bits_of
from p2psync.swarm.state.pieces import Pieces, indexes_of, lowest_of
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_SMALL_BYTES = 1 << 20
_FEWEST_TAKERS = 3  # with fewer, their uplinks would limit the swarm
_MAX_SEEDS = 4  # past this many versions the links are too slow for the patch rate, and nodes must choose


class _Seed(Pieces):
    """One patch of the trainer's: the chunks that are still to be pushed, and those that went to each neighbour."""

    def __init__(self, transfer: PatchTransfer) -> None:
        super().__init__(transfer.key)
        self.transfer = transfer
        self.position = transfer.header.position
        self.unsent = 0
        self.piece_bytes = 0
        self.pushed: defaultdict[str, int] = defaultdict(int)

    def unshared_by(self, peer: str) -> int:
        """Of what a neighbour was given, how much has not turned up at any other."""
        return (self.pushed[peer] & ~self.held_by_more_than[1]).bit_count()


class SuperSeeder:
    """Chooses the neighbour for the first copy of each chunk. It has work only at the trainer's nodes.

    `Swarm` gives it new parts and the neighbours' announcements. `Uploader` asks it for a push when the uplink is free.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._seeds = BoundedDict[bytes, _Seed](_MAX_SEEDS)  # oldest first

    @property
    def position(self) -> Position:
        """The oldest version with a chunk that has not been pushed."""
        for seed in self._seeds.values():
            if seed.unsent:
                return seed.position
        return NOTHING

    def add(self, part: Part, transfer: PatchTransfer) -> None:
        if part.attempt not in self._seeds:
            self._seeds[part.attempt] = _Seed(transfer)
        seed = self._seeds[part.attempt]
        seed.known |= bits_of(part.chunks)
        seed.unsent |= bits_of(part.chunks)
        seed.piece_bytes = max(seed.piece_bytes, min(transfer.piece_bytes, part.length))
        self._state.uplink.piece_bytes = seed.piece_bytes

    def drop(self, attempt: bytes) -> None:
        self._seeds.pop(attempt, None)

    def handle_have(self, neighbour: Neighbour, message: Have) -> bool:
        """Note where chunks have turned up, and return whether the message was about a patch of this node's."""
        seed = self._seeds.get(message.key)
        if seed is not None:
            seed.add_holder(neighbour.peer, message.among(seed.known))
        return seed is not None

    def take_back(self, peer: str) -> None:
        """Push again what a neighbour that has gone did not pass on, unless the others are already asking."""
        for seed in self._seeds.values():
            lost = seed.pushed.pop(peer, 0)
            seed.forget_peer(peer)
            if seed.unsent:
                seed.unsent |= lost & ~seed.held_by_more_than[0]

    def push_to_all_if_small(self) -> None:
        """Queue a small patch for every neighbour at once.

        Where every copy fits in the window, asking and forwarding would only add round trips.
        """
        state = self._state
        takers = self._takers()
        for seed in self._seeds.values():
            if not seed.unsent:
                continue
            size = seed.unsent.bit_count() * seed.piece_bytes
            if size > _SMALL_BYTES or size * len(takers) > state.uplink.free_bytes + seed.piece_bytes:
                return
            for taker in takers:
                if indexes := list(indexes_of(seed.unsent & taker.chunks_wanted(seed.transfer))):
                    state.send(taker.peer, Pushing(seed.key, indexes))
                    taker.outbox.chunks |= {(seed.key, index): QueuedRequest(state.now, 1) for index in indexes}
            seed.unsent = 0

    def next_push(self) -> tuple[Neighbour, Piece] | None:
        """Promise the oldest unsent chunk to the idle neighbour that passes its chunks on best, and return both."""
        seed = next((seed for seed in self._seeds.values() if seed.unsent), None)
        if seed is None:
            return None
        takers = self._takers()
        if not takers:
            self._seeds.clear()
        choices = self._choices(seed, takers)
        idle = [it for it in takers if choices[it.peer] and it.outbox.can_send(it.data_connections)]
        if not idle:
            return None
        best = min(idle, key=lambda it: (seed.unshared_by(it.peer), -it.status.uplink, seed.pushed[it.peer]))
        index = lowest_of(choices[best.peer])
        seed.unsent &= ~(1 << index)
        seed.pushed[best.peer] |= 1 << index
        self._state.send(best.peer, Pushing(seed.key, [index], is_only_copy=True))
        return best, (seed.key, index)

    def _choices(self, seed: _Seed, takers: list[Neighbour]) -> dict[str, int]:
        """By peer, the unsent chunks that it wants and that no better taker does. Those that none wants stay here."""
        prompt = [taker for taker in takers if not taker.outbox.is_stalling] or takers
        choices: dict[str, int] = {}
        left = seed.unsent
        for tier in (self._best_placed(prompt), prompt, takers):
            wants = {it.peer: left and left & it.chunks_wanted(seed.transfer) for it in tier if it.peer not in choices}
            choices |= wants
            left &= ~reduce(or_, wants.values(), 0)
        seed.unsent &= ~left
        return choices

    def _best_placed(self, takers: list[Neighbour]) -> list[Neighbour]:
        """Prefer mates, or chunks would leave the site only to enter it again, and nodes that have others to feed."""
        site = self._state.site
        mates = [it for it in takers if it.peer in site.within_border]
        connected = [it for it in takers if not it.has_few_sources]
        return next((them for them in (mates, connected) if len(them) >= _FEWEST_TAKERS), takers)

    def _takers(self) -> list[Neighbour]:
        return [it for it in self._state.neighbours.values() if it.status.takes_pushes and not it.is_silent]
