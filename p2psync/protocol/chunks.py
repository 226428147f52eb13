"""Moving patches: passing on parts, announcing chunks, and asking for each from the neighbour best placed."""

from p2psync.protocol.actions import Discard, KeepChunk, ServeChunk, ServeParts
from p2psync.protocol.context import Context, Neighbour
from p2psync.protocol.events import ChunkArrived
from p2psync.protocol.messages import GetChunks, GetParts, Have, NoChunk, Records
from p2psync.protocol.records import Header, Part
from p2psync.protocol.transfer import Transfer, bits_of, part_holding

MAX_TRANSFERS = 32
PARTS_PER_MESSAGE = 256

_ASK_SECONDS = 0.5
_MAX_ASK_SECONDS = 5.0
_RARITY_SAMPLE = 4


class ChunkExchange:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.transfers: dict[bytes, Transfer] = {}
        self.wanted: list[Transfer] = []  # the ones to fetch, oldest first

    @property
    def has_news(self) -> bool:
        return any(transfer.unannounced for transfer in self.transfers.values())

    def transfer_for(self, header: Header) -> Transfer:
        if header.attempt not in self.transfers:
            self.transfers[header.attempt] = Transfer(header, self._context.now)
        return self.transfers[header.attempt]

    def want(self, transfers: list[Transfer]) -> None:
        fresh = [transfer for transfer in transfers if transfer not in self.wanted]
        self.wanted = transfers
        for transfer in fresh:
            transfer.progress_at = transfer.missing_since = self._context.now
            self._ask_if_stuck(transfer)
        if fresh:
            self._request_from_all()

    def drop(self, attempt: bytes) -> None:
        transfer = self.transfers.pop(attempt, None)
        if transfer is None:
            return
        self._announce(transfer)
        self.wanted = [other for other in self.wanted if other is not transfer]
        for neighbour in self._context.neighbours.values():
            for key in [key for key in neighbour.chunks.pending if key[0] == attempt]:
                del neighbour.chunks.pending[key]
        self._context.actions.append(Discard(attempt))

    def add_part(self, part: Part, sender: Neighbour | None) -> None:
        """`sender` is None for a part that this node made."""
        context = self._context
        if sender is not None and part.attempt not in self.transfers and len(self.transfers) >= MAX_TRANSFERS:
            return
        transfer = self.transfer_for(part.header)
        if transfer.have == transfer.known:
            transfer.missing_since = context.now
        if not transfer.add_part(part):
            return
        transfer.progress_at, transfer.ask_at = context.now, context.now + _ASK_SECONDS
        for neighbour in context.neighbours.values():
            if neighbour is not sender and max(neighbour.status.held, neighbour.status.log_through) < part.position:
                context.send(neighbour.peer, Records([part.raw]))
        if sender is None:
            transfer.is_own, transfer.have, transfer.unannounced = True, transfer.known, bits_of(part.chunks)
            self._announce(transfer)
        elif transfer.seal is not None:
            self._request_from_all()

    def handle_get_parts(self, neighbour: Neighbour, message: GetParts) -> None:
        context, transfer = self._context, self.transfers.get(message.attempt)
        if transfer is None:
            context.actions.append(ServeParts(neighbour.peer, message.attempt, message.first))
            return
        parts = [part.raw for part in transfer.parts if part.index >= message.first]
        for at in range(0, len(parts), PARTS_PER_MESSAGE):
            context.send(neighbour.peer, Records(parts[at : at + PARTS_PER_MESSAGE]))
        if transfer.have:
            context.send(neighbour.peer, Have.of(message.attempt, transfer.have))

    def handle_have(self, neighbour: Neighbour, message: Have) -> None:
        if transfer := self.transfers.get(message.attempt):
            transfer.holders[neighbour.peer] |= message.chunks & transfer.known
            self.request_from(neighbour)

    def handle_get_chunks(self, neighbour: Neighbour, message: GetChunks) -> None:
        context, transfer = self._context, self.transfers.get(message.attempt)
        for index in message.chunks:
            if transfer is None or transfer.have >> index & 1:  # with no transfer, the log may have it
                context.actions.append(ServeChunk(neighbour.peer, message.attempt, index))
            else:
                context.send(neighbour.peer, NoChunk(message.attempt, index))

    def handle_no_chunk(self, neighbour: Neighbour, message: NoChunk) -> None:
        if neighbour.chunks.pending.pop((message.attempt, message.index), None) is not None:
            transfer = self.transfers[message.attempt]
            transfer.denied[neighbour.peer] |= 1 << message.index
            transfer.requested &= ~(1 << message.index)
            self._request_from_all()

    def handle_chunk(self, neighbour: Neighbour, event: ChunkArrived) -> None:
        context, chunk = self._context, event.chunk
        key, transfer = (chunk.attempt, chunk.index), self.transfers.get(chunk.attempt)
        was_pending = key in neighbour.chunks.pending
        neighbour.chunks.answered(key, context.now)
        part = None if transfer is None else part_holding(transfer.parts, chunk.index)
        if transfer is None or part is None:
            context.counters.duplicates += 1
            return
        bit, is_good = 1 << chunk.index, event.digest == part.digest_of(chunk.index)
        if was_pending:
            transfer.requested &= ~bit
        if not is_good:
            context.counters.bad_hashes += 1
            self._ask_elsewhere(transfer, neighbour, chunk.index)
        elif transfer.have & bit:
            context.counters.duplicates += 1
        else:
            context.counters.chunks_received += 1
            transfer.have, transfer.unannounced = transfer.have | bit, transfer.unannounced | bit
            transfer.holders[neighbour.peer] |= bit
            _, size = part.extent_of(chunk.index)
            if not transfer.bytes_here:
                context.throughput.fade()
            transfer.bytes_here += size
            context.throughput.add(size, transfer.missing_since, context.now)
            transfer.progress_at, transfer.ask_at = context.now, context.now + _ASK_SECONDS
            context.actions.append(KeepChunk(part, chunk.index, chunk.data))
        neighbour.judge_hash(is_good)
        self.request_from(neighbour)

    def handle_connected(self, neighbour: Neighbour) -> None:
        for transfer in self.wanted:
            self._context.send(neighbour.peer, GetParts(transfer.header.attempt, transfer.leading_parts))

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        for attempt, index in neighbour.chunks.pending:
            self.transfers[attempt].requested &= ~(1 << index)
        for transfer in self.transfers.values():
            transfer.forget_peer(neighbour.peer)

    def tick(self) -> None:
        for neighbour in self._context.neighbours.values():
            for attempt, index in neighbour.chunks.expire(self._context.now):
                self.transfers[attempt].requested &= ~(1 << index)
                self._ask_elsewhere(self.transfers[attempt], neighbour, index)
        for transfer in self.transfers.values():
            self._announce(transfer)
        self._request_from_all()
        for transfer in self.wanted:
            self._ask_if_stuck(transfer)

    def request_from(self, neighbour: Neighbour) -> None:
        for transfer in self.wanted:
            if neighbour.chunks.room <= 0:
                return
            choices = transfer.offered_by(neighbour) & ~(transfer.have | transfer.requested)
            choices &= ~transfer.failed[neighbour.peer]
            picked = []
            while choices and neighbour.chunks.room > 0:
                index = self._pick_rare(transfer, choices)
                choices, transfer.requested = choices & ~(1 << index), transfer.requested | 1 << index
                neighbour.chunks.sent((transfer.header.attempt, index), self._context.now)
                picked.append(index)
            if picked:
                self._context.send(neighbour.peer, GetChunks(transfer.header.attempt, picked))

    def _request_from_all(self) -> None:
        if self.wanted:
            for neighbour in sorted(self._context.neighbours.values(), key=lambda neighbour: neighbour.chunks.delay):
                self.request_from(neighbour)

    def _pick_rare(self, transfer: Transfer, choices: int) -> int:
        """The rarest of a random few. The randomness keeps neighbours from all asking the source for the same."""
        lowest, candidates = (choices & -choices).bit_length() - 1, []
        for _ in range(_RARITY_SAMPLE):
            start = self._context.random.randrange(lowest, choices.bit_length())
            above = choices >> start
            candidates.append(start + (above & -above).bit_length() - 1)
        return min(candidates, key=lambda index: sum(held >> index & 1 for held in transfer.holders.values()))

    def _ask_elsewhere(self, transfer: Transfer, neighbour: Neighbour, index: int) -> None:
        bit, neighbours = 1 << index, self._context.neighbours.values()
        if transfer.have & bit:
            return
        self._context.counters.retransmissions += 1
        transfer.failed[neighbour.peer] |= bit
        if not any(transfer.offered_by(other) & ~transfer.failed[other.peer] & bit for other in neighbours):
            for other in neighbours:  # every holder has failed once: start over
                transfer.failed[other.peer] &= ~bit

    def _announce(self, transfer: Transfer) -> None:
        news, transfer.unannounced = transfer.unannounced, 0
        if news:
            for neighbour in self._context.neighbours.values():
                if lacking := news & ~transfer.offered_by(neighbour):
                    self._context.send(neighbour.peer, Have.of(transfer.header.attempt, lacking))

    def _ask_if_stuck(self, transfer: Transfer) -> None:
        """Parts and announcements are pushed once. Asking again is what makes up for any that were lost or missed."""
        context = self._context
        if context.now < transfer.ask_at or not (transfer.lacks_parts or transfer.known & ~transfer.have):
            return
        if transfer.requested and not transfer.lacks_parts:
            return
        idle = context.now - transfer.progress_at
        transfer.ask_at = context.now + min(max(idle / 2, _ASK_SECONDS), _MAX_ASK_SECONDS)
        transfer.failed.clear()
        transfer.denied.clear()
        asked = list(context.neighbours.values())
        logged = [neighbour for neighbour in asked if neighbour.status.has_patch(transfer.header.position)]
        if logged and transfer.lacks_parts and idle < _ASK_SECONDS:
            asked = [context.random.choice(logged)]
        for neighbour in asked:
            context.send(neighbour.peer, GetParts(transfer.header.attempt, transfer.leading_parts))
