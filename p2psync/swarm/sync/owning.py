"""An owner's side of a version: having its parts signed, preparing its share, and committing with the signer."""

from enum import Enum, auto
from typing import assert_never

from p2psync.codec.segment_set import SegmentSet
from p2psync.errors import NodeError
from p2psync.protocol.messages import MAX_REASON_LENGTH, Abort, Encoded, Poll, Prepared, Signed
from p2psync.protocol.records import Part, Seal, open_record, open_seal
from p2psync.protocol.untrusted import printable
from p2psync.swarm import events
from p2psync.swarm.actions import CommitDraft, Prepare, Refuse, WritePart
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.transfer.chunks import ChunkExchange

_UNPOLLED_SECONDS = 60.0  # in which the other ranks have handed their changes over, and the signer has begun to poll
_REMIND_SECONDS = 1.0


class _Stage(Enum):
    """How far an owner has come with an attempt."""

    IDLE = auto()  # it has none, or has told the driver how that ends
    ENCODING = auto()
    PREPARING = auto()  # the driver has a `Prepare`
    PREPARED = auto()  # only the signer knows how the attempt ends, so there is no timeout


class Owning:
    """Leads an owner's driver through one attempt at a time. `Signing` is the other side. Only `Swarm` calls it."""

    def __init__(self, state: SwarmState, chunks: ChunkExchange, root_key: bytes, signer: str) -> None:
        self._state = state
        self._chunks = chunks
        self._root_key = root_key
        self._signer = signer
        self._stage = _Stage.IDLE
        self._attempt = b""
        self._offer: Encoded | None = None  # until it is signed
        self._parts_signed = 0
        self._seal: Seal | None = None  # kept out of the history, so that no peer hears of it
        self._polled_at = state.now
        self._failure: Abort | None = None  # of the last attempt
        state.colleagues = (signer,)

    def handle(self, event: events.OwnerEvent | events.PublishEnded) -> None:
        match event:
            case events.EncodingBegun():
                self._begin(event)
            case events.PartEncoded(part):
                self._send_offer(Encoded(self._attempt, self._parts_signed, part.plan, part.hashes))
            case events.ShareEncoded(changed):
                self._send_offer(Encoded(self._attempt, self._parts_signed, None, changed=changed))
            case events.SharePrepared():
                if self._stage is _Stage.PREPARING:
                    self._stage = _Stage.PREPARED
                    self._state.send(self._signer, Prepared(self._attempt))
            case events.PublishEnded(failure):
                self._stage = _Stage.IDLE
                self._state.own_transfer = None
                if failure:
                    self._failure = Abort(self._attempt, failure[:MAX_REASON_LENGTH])
                    self._state.send(self._signer, self._failure)
            case _:
                assert_never(event)

    def handle_message(self, peer: str, message: Poll | Signed | Abort) -> None:
        if peer != self._signer:
            return
        match message:
            case Poll():
                self._handle_poll(message)
            case Signed():
                self._handle_signed(message)
            case Abort():
                if message.attempt == self._attempt:
                    self._fail(printable(message.reason))

    def review(self) -> None:
        """Moves on if it can. Call it after each event."""
        state = self._state
        transfer = state.own_transfer
        if transfer is None or self._stage is _Stage.IDLE:
            return
        if self._stage is _Stage.PREPARED and transfer.seal is not None:
            self._stage = _Stage.IDLE
            state.actions.append(CommitDraft())
        elif self._chunks.find(self._attempt) is not transfer:
            self._fail("its patch could not be kept, or another trainer's version came first")
        elif self._stage is _Stage.ENCODING and self._seal and not transfer.lacks_parts and not transfer.needed:
            self._stage = _Stage.PREPARING
            state.actions.append(Prepare(self._seal, tuple(transfer.parts)))

    def tick(self) -> None:
        state = self._state
        if self._stage is _Stage.PREPARED and state.now > self._polled_at + _REMIND_SECONDS:
            self._polled_at = state.now
            state.send(self._signer, Prepared(self._attempt))  # which a signer that has given up answers with `Abort`
        elif self._stage is _Stage.ENCODING and state.now > self._polled_at + _UNPOLLED_SECONDS:
            self._fail("the trainer's signer has stopped, or cannot be reached")

    def _begin(self, event: events.EncodingBegun) -> None:
        state = self._state
        self._stage = _Stage.ENCODING
        self._attempt = event.header.attempt
        self._offer = None
        self._parts_signed = 0
        self._seal = None
        self._polled_at = state.now
        state.own_transfer = self._chunks.transfer_for(event.header)
        state.own_transfer.select(SegmentSet())  # its own frames are the only ones of its share
        state.own_transfer.is_selected = True
        self._chunks.want([state.own_transfer])

    def _send_offer(self, offer: Encoded) -> None:
        if self._stage is _Stage.ENCODING:
            self._offer = offer
            self._state.send(self._signer, offer)

    def _handle_poll(self, poll: Poll) -> None:
        state = self._state
        if poll.attempt != self._attempt:
            state.send(self._signer, Abort(poll.attempt, "the version's changes were lost, as in a restart"))
            return
        self._polled_at = state.now
        if self._failure is not None and self._failure.attempt == poll.attempt:
            state.send(self._signer, self._failure)
        elif self._stage is _Stage.PREPARED:
            state.send(self._signer, Prepared(self._attempt))
        elif poll.seal and state.own_transfer is not None:
            self._seal = open_seal(poll.seal, self._root_key)
            state.own_transfer.parts_in_all = self._seal.parts
        elif self._offer is not None:
            state.send(self._signer, self._offer)

    def _handle_signed(self, message: Signed) -> None:
        part = open_record(message.part, self._root_key)
        is_awaited = self._offer is not None and (part.attempt, message.number) == (self._attempt, self._offer.number)
        if self._stage is _Stage.ENCODING and is_awaited and isinstance(part, Part):
            self._offer = None
            self._parts_signed += 1
            self._state.actions.append(WritePart(part))

    def _fail(self, reason: str) -> None:
        if self._stage is not _Stage.IDLE:
            self._stage = _Stage.IDLE
            self._state.actions.append(Refuse(NodeError(reason)))
