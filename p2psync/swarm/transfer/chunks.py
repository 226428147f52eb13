"""Downloading patches: passing on their parts, checking their chunks, and announcing them."""

from collections import deque
from itertools import islice

from p2psync.bounded import BoundedDict
from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.messages import NO_ROUTE, GetParts, Have, Pushing, Records, Status, in_messages
from p2psync.protocol.parts import part_holding
from p2psync.protocol.records import ATTEMPT_BYTES, MAX_CHUNKS, Header, IndexedPart, Part, PartKind
from p2psync.swarm.actions import Discard, KeepChunk, ServeParts
from p2psync.swarm.events import ChunkArrived, Selected
from p2psync.swarm.state.patch_transfer import PatchTransfer, bits_of
from p2psync.swarm.state.pieces import Pieces, indexes_of
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.transfer.fetching import Fetcher
from p2psync.swarm.transfer.passing_on import ChunkPasser

MAX_TRANSFERS = 32

_ASK_SECONDS = 0.5
_MAX_ASK_SECONDS = 5.0
_MAX_EARLY_CHUNKS = 32
_NEW_TABLES = 4
_UNHELD_NAMED = 256
_MOST_EARLY_CLAIMS = (1 << (1 << 17)) - 1  # as a set of chunks
_LAG_SECONDS = 3.0
_MAX_PROMISES = 256  # chunks that the trainer has said it will push
_PART_BYTES = 1024  # about the size of a part's record


class ChunkExchange(Fetcher[PatchTransfer]):
    """Fetches the chunks of the patches that the planner wants, and checks each against its signed part.

    It owns a `PatchTransfer` for each patch in transit, including the trainer's own. `Swarm` gives it the messages
    about parts and chunks, and good chunks leave it in `KeepChunk` actions.
    """

    reach = 64  # so that parts become whole roughly in order, and are decoded while later ones arrive

    def __init__(self, state: SwarmState, passer: ChunkPasser) -> None:
        super().__init__(state)
        self._passer = passer
        self.transfers: dict[bytes, PatchTransfer] = {}  # by attempt
        self._early: deque[ChunkArrived] = deque(maxlen=_MAX_EARLY_CHUNKS)  # pushed, and faster than their part
        self._selections = BoundedDict[bytes, SegmentSet | None](_NEW_TABLES)  # this node's share of tables to come

    def find(self, key: bytes) -> PatchTransfer | None:
        return self.transfers.get(key)

    def requests_to(self, neighbour: Neighbour) -> Requests:
        return neighbour.chunks

    def offered_by(self, neighbour: Neighbour, pieces: PatchTransfer) -> int:
        # A second copy from the trainer would delay a first one, so it is left alone while it pushes.
        is_left_alone = neighbour.status.is_seeding(pieces.header.position) and self._state.takes_pushes
        return (0 if is_left_alone else self.held_by(neighbour, pieces)) | self.orphans.carried_by(neighbour, pieces)

    def held_by(self, neighbour: Neighbour, pieces: PatchTransfer) -> int:
        is_logged = pieces.seal is not None and neighbour.status.has_patch(pieces.header.position)
        held = pieces.known if is_logged else pieces.holders[neighbour.peer]
        return held & ~pieces.denied[neighbour.peer]

    def wanted_by(self, neighbour: Neighbour, pieces: PatchTransfer) -> int:
        return neighbour.chunks_wanted(pieces)

    def is_fetched_by(self, status: Status, pieces: PatchTransfer) -> bool:
        return status.takes_pushes and status.tip < pieces.header.position

    def has_source(self, transfer: PatchTransfer) -> bool:
        """Whether any neighbour has a chunk of this patch that is needed here, or expects one."""
        state = self._state
        offers = (
            self.held_by(it, transfer) | self.orphans.carried_by(it, transfer) for it in state.neighbours.values()
        )
        return state.now < transfer.early_at + _MAX_ASK_SECONDS or any(offer & transfer.needed for offer in offers)

    def unheld_segments(self) -> int:
        """Some of the tip's segments whose frames are in the chunks that no peer offers, as a set."""
        share = self._state.store.share
        if not self.orphans.unheld or not self.wanted or self.wanted[0].table != self._state.store.table:
            return 0
        segments = 0
        for index in islice(indexes_of(self.orphans.unheld), _UNHELD_NAMED):
            part = part_holding(self.wanted[0].parts, index)
            if isinstance(part, IndexedPart) and part.kind is PartKind.FRAMES:
                first, last = part.span_of(index)
                segments |= 1 << first | 1 << last
        return segments if share is None else segments & share.wanted.bits

    def is_lagging(self) -> bool:
        """Whether the chunks that three or more neighbours have, and that are not yet requested, would take long."""
        state = self._state
        common_bytes = sum(
            (it.held_by_more_than[2] & it.unasked & (it.importable | it.in_site)).bit_count() * it.piece_bytes
            for it in self.wanted
        )
        rate = state.throughput.bytes_per_second
        return bool(rate) and common_bytes / rate > max(_LAG_SECONDS, 12 * state.uplink.rtt)

    def transfer_for(self, header: Header) -> PatchTransfer:
        """The transfer of this attempt, which is begun if there is none."""
        if header.attempt not in self.transfers:
            self.transfers[header.attempt] = PatchTransfer(header, self._state.now)
            self._select(self.transfers[header.attempt])
        return self.transfers[header.attempt]

    def handle_selected(self, event: Selected) -> None:
        self._selections[event.table] = event.segments

    def want(self, transfers: list[PatchTransfer]) -> None:
        """Fetch these patches from now on, the most urgent first."""
        fresh = [transfer for transfer in transfers if transfer not in self.wanted]
        self.wanted = transfers
        for transfer in transfers:
            if not transfer.is_selected and self._select(transfer) and transfer not in fresh:
                fresh.append(transfer)
        for transfer in fresh:
            transfer.progress_at = self._state.now
            transfer.missing_since = self._state.now
            self._ask_if_stuck(transfer)
        if fresh:
            self.review_imports()
            self.request_from_all()

    def drop(self, attempt: bytes) -> None:
        transfer = self.transfers.get(attempt)
        if transfer is None:
            return
        if self._state.is_partial and transfer.header.position == self._state.tip:
            for neighbour in self._state.neighbours.values():  # its status does not say that it has the patch
                self.tell_news(neighbour)
        del self.transfers[attempt]
        self.wanted = [other for other in self.wanted if other is not transfer]
        self._forget_requests(attempt)
        self._state.actions.append(Discard(attempt))

    def add_part(self, part: Part, sender: Neighbour | None, hops: int) -> None:
        """Take a verified part, and forward it to the neighbours that are further from the trainer.

        `sender` is None for a part that this node signed. `hops` is this node's distance from the trainer.
        """
        state = self._state
        if sender is not None and part.attempt not in self.transfers and len(self.transfers) >= MAX_TRANSFERS:
            return
        transfer = self.transfer_for(part.header)
        if not transfer.needed:
            transfer.missing_since = state.now
        if not transfer.add_part(part):
            return
        transfer.progress_at = state.now
        transfer.ask_at = state.now + _ASK_SECONDS
        self._forward(part, sender, hops)
        self._take_early_claims(transfer, part)
        self._take_early_chunks(part)
        if transfer.seal is not None or transfer is state.own_transfer:
            self.request_from_all()

    def add_own_part(self, part: Part) -> PatchTransfer:
        """Take a part whose chunks this node has made."""
        state = self._state
        transfer = self.transfer_for(part.header)
        if transfer.add_part(part):
            self._forward(part, None, 0)
        transfer.is_own = not state.is_trainers
        transfer.have |= bits_of(part.chunks)
        transfer.progress_at = state.now
        state.has_news = True
        return transfer

    def _forward(self, part: Part, sender: Neighbour | None, hops: int) -> None:
        for neighbour in self._state.neighbours.values():
            status = neighbour.status
            is_downstream = status.hops > hops or status.hops == NO_ROUTE or sender is None
            lacks_it = neighbour.profile.holds_weights and max(status.held, status.log_through) < part.position
            if neighbour is not sender and is_downstream and lacks_it:
                self._state.send(neighbour.peer, Records([part.raw]))

    def handle_get_parts(self, neighbour: Neighbour, message: GetParts) -> None:
        """Send the parts of a patch in transit from memory, and have those of any other read from the log."""
        state = self._state
        transfer = self.transfers.get(message.attempt)
        limit = neighbour.limits.answer_bytes
        if not limit.take(state.now, _PART_BYTES):
            return
        if transfer is None:
            logged = next((it.parts for it in reversed(state.store.log) if it.attempt == message.attempt), 0)
            limit.take(state.now, max(logged - message.first, 0) * _PART_BYTES)
            if message.first < MAX_CHUNKS:
                state.actions.append(ServeParts(neighbour.peer, message.attempt, message.first))
            self._tell_logged(neighbour, message.attempt)
            return
        for records in in_messages([part for part in transfer.parts if part.index >= message.first]):
            if limit.take(state.now, sum(map(len, records.records))):
                state.send(neighbour.peer, records)
        if limit.take(state.now, transfer.have.bit_length()):
            self._tell(neighbour.peer, transfer, transfer.have)

    def handle_have(self, neighbour: Neighbour, message: Have) -> None:
        state = self._state
        transfer = self.transfers.get(message.key)
        is_unknown = transfer is None or message.goes_beyond(transfer.known)
        if transfer is not None:
            claimed = message.among(transfer.known)
            self._add_holder(neighbour, transfer, claimed)
            if is_unknown and neighbour.status.is_partial:
                transfer.early_claims[neighbour.peer] |= message.pieces & _MOST_EARLY_CLAIMS
            if is_unknown or claimed & transfer.unasked:
                self.request_from(neighbour)
        # Parts only travel away from the trainer, so a chunk that came another way may be here first.
        is_past = transfer is None and self._is_past(message.key)
        if not is_unknown or is_past or len(message.key) != ATTEMPT_BYTES or not state.holds_weights:
            return
        if state.now > neighbour.parts_asked_at + _ASK_SECONDS:
            neighbour.parts_asked_at = state.now
            first = 0 if transfer is None else transfer.leading_parts
            state.send(neighbour.peer, GetParts(message.key, first))

    def handle_status(self, neighbour: Neighbour) -> None:
        for transfer in self.wanted:
            if transfer.seal is not None and neighbour.status.has_patch(transfer.header.position):
                self._add_holder(neighbour, transfer, transfer.known)
        self.request_from(neighbour)

    def handle_pushing(self, neighbour: Neighbour, message: Pushing) -> None:
        """Count the chunks that a neighbour promises as requested from it, so that nobody else is asked for them.

        Any neighbour can claim to be that near the trainer, so one that lets its promises lapse is no longer believed.
        """
        is_believed = neighbour.status.hops <= 1 and neighbour.limits.late_chunks.has_some(self._state.now)
        transfer = self.transfers.get(message.attempt)
        if not is_believed or transfer is None:
            return
        for index in message.indexes:
            is_needed = transfer.unasked >> index & 1 and not transfer.avoided[neighbour.peer] >> index & 1
            if is_needed and len(neighbour.chunks.pending) < _MAX_PROMISES:
                transfer.requested |= 1 << index
                if message.is_only_copy and neighbour.status.hops == 0:
                    transfer.only_copies |= 1 << index
                neighbour.chunks.sent((message.attempt, index), self._state.now)

    def handle_chunk(self, neighbour: Neighbour, event: ChunkArrived) -> None:
        chunk = event.chunk
        transfer = self.transfers.get(chunk.attempt)
        part = None if transfer is None else part_holding(transfer.parts, chunk.index)
        size = 0 if part is None else part.extent_of(chunk.index)[1]
        was_asked = self._receive(neighbour, chunk.attempt, chunk.index, size)
        if transfer is not None and part is not None:
            is_new = not transfer.have >> chunk.index & 1
            is_good = self._check(neighbour, transfer, part, event)
            if is_new or was_asked or not is_good:  # or repeats of one good chunk would make up for any bad ones
                neighbour.ban_score.judge_hash(is_good)
            self.tell_news(neighbour)
        elif not was_asked and not self._is_past(chunk.attempt):
            self._early.append(event)  # even on one connection, chunks and parts have streams of their own
        else:
            self._state.counters.duplicates += 1
        self.request_from(neighbour)

    def handle_connected(self, neighbour: Neighbour) -> None:
        for transfer in self.wanted:
            self._state.send(neighbour.peer, GetParts(transfer.key, transfer.leading_parts))

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        super().handle_disconnected(neighbour)
        for transfer in self.transfers.values():
            transfer.forget_peer(neighbour.peer)

    def tell_news(self, neighbour: Neighbour) -> bool:
        """Announce the new chunks that a neighbour may lack, and return whether there were any.

        A trainer that is seeding hears of every chunk: that is how it learns whether its first copies are passed on.
        """
        peer = neighbour.peer
        status = neighbour.status
        has_told = False
        if not neighbour.profile.holds_weights:
            return False
        for transfer in self.transfers.values():
            news = transfer.have & ~transfer.told[peer]
            if not news:
                continue
            position = transfer.header.position
            if not status.is_seeding(position):
                if status.log_through >= position:
                    continue
                news &= neighbour.chunks_wanted(transfer, if_unknown=-1) & ~transfer.holders[peer]
            if news:
                self._tell(peer, transfer, news)
                has_told = True
        return has_told

    def tick(self) -> None:
        self._expire()
        for transfer in self.wanted:
            self._ask_if_stuck(transfer)

    def _ask_elsewhere(self, neighbour: Neighbour, pieces: PatchTransfer, index: int) -> None:
        neighbour.limits.late_chunks.charge(self._state.now)
        super()._ask_elsewhere(neighbour, pieces, index)

    def _is_past(self, attempt: bytes) -> bool:
        """Whether this attempt is one of the last few that were logged."""
        return any(seal.attempt == attempt for seal in self._state.store.log[-4:])

    def _check(self, neighbour: Neighbour, transfer: PatchTransfer, part: Part, event: ChunkArrived) -> bool:
        """Keep a chunk if it is good and new, and return whether its hash was right."""
        state = self._state
        chunk = event.chunk
        bit = 1 << chunk.index
        if event.digest != part.digest_of(chunk.index):
            state.counters.bad_hashes += 1
            self._ask_elsewhere(neighbour, transfer, chunk.index)
            return False
        if transfer.have & bit:
            state.counters.duplicates += 1
            return True
        _, size = part.extent_of(chunk.index)
        state.counters.chunks_received += 1
        state.counters.useful_bytes += size
        transfer.have |= bit
        state.has_news = True
        self._add_holder(neighbour, transfer, bit)
        if not transfer.bytes_here:
            state.throughput.fade()
        transfer.bytes_here += size
        state.throughput.add(size, transfer.missing_since, state.now)
        transfer.progress_at = state.now
        transfer.ask_at = state.now + _ASK_SECONDS
        state.actions.append(KeepChunk(part, chunk.index, chunk.data))
        if transfer.only_copies & bit and neighbour.status.hops == 0:
            self._passer.add(transfer, chunk.index)
        return True

    def _take_early_claims(self, transfer: PatchTransfer, part: Part) -> None:
        """A partial node's status never stands in for a `Have`, so one that came before its part must not be lost."""
        for peer, claims in transfer.early_claims.items():
            if (claimed := claims & bits_of(part.chunks)) and (neighbour := self._state.neighbours.get(peer)):
                self._add_holder(neighbour, transfer, claimed)

    def _tell_logged(self, neighbour: Neighbour, attempt: bytes) -> None:
        """Announce what a partial node has of a logged patch."""
        store = self._state.store
        seal = next((it for it in reversed(store.log) if it.attempt == attempt), None)
        if store.share is None or seal is None:
            return
        logged = Pieces(attempt)
        logged.have = store.share.log_chunks[attempt]
        if neighbour.limits.answer_bytes.take(self._state.now, logged.have.bit_length() / 8):
            self._tell(neighbour.peer, logged, logged.have)

    def _select(self, transfer: PatchTransfer) -> bool:
        """Tell a transfer which frames this node wants, and return whether that is known. Till then, none."""
        state = self._state
        if not state.is_partial or transfer.table is None:
            return True
        if state.store.share is not None and transfer.table == state.store.table:
            transfer.is_selected = True
            transfer.select(state.store.share.wanted)
        else:
            transfer.is_selected = transfer.table in self._selections
            transfer.select(self._selections.get(transfer.table, SegmentSet()))
        return transfer.is_selected

    def _take_early_chunks(self, part: Part) -> None:
        for event in [it for it in self._early if it.chunk.attempt == part.attempt and it.chunk.index in part.chunks]:
            self._early.remove(event)
            if neighbour := self._state.neighbours.get(event.peer):
                transfer = self.transfers[part.attempt]
                # It was never missed, but it did travel. With no time at all, the node could report no rate.
                transfer.missing_since = min(transfer.missing_since, self._state.now - neighbour.round_trip.rtt / 2)
                self._check(neighbour, transfer, part, event)

    def _ask_if_stuck(self, transfer: PatchTransfer) -> None:
        """Ask the neighbours again for the parts and announcements of a patch that has stopped arriving.

        Both are pushed only once, so this is what makes up for any that were lost or missed.
        """
        state = self._state
        if state.now < transfer.ask_at or not (transfer.lacks_parts or transfer.needed):
            return
        if transfer.requested and not transfer.lacks_parts:
            return
        idle = state.now - transfer.progress_at
        transfer.ask_at = state.now + min(max(idle / 2, _ASK_SECONDS), _MAX_ASK_SECONDS)
        transfer.avoided.clear()
        transfer.denied.clear()
        asked = list(state.neighbours.values())
        logged = [neighbour for neighbour in asked if neighbour.status.has_patch(transfer.header.position)]
        if logged and transfer.lacks_parts and idle < _ASK_SECONDS:
            asked = [state.random.choice(logged)]
        for neighbour in asked:
            state.send(neighbour.peer, GetParts(transfer.key, transfer.leading_parts))
