"""The signed pieces of a trainer's call to one node, and of that node's answer."""

from typing import Annotated, ClassVar, TypeVar

import msgspec

from p2psync.codec.packing import Count, Digest
from p2psync.errors import FormatError
from p2psync.protocol.records import Attempt, Record, Term, open_fields, swarm_id, verify, verify_trainers

PIECE_BYTES = 64 << 10
MAX_PAYLOAD_BYTES = 16 << 20
MAX_PIECES = MAX_PAYLOAD_BYTES // PIECE_BYTES + 1
URGENT_BYTES = 1024  # a piece this small travels with the control messages


class CallPiece(Record, frozen=True):
    """The fields that calls and answers share. A payload travels as `count` records, each signed by itself."""

    swarm: Digest
    id: Attempt
    node: Digest  # the public key of the node that is called
    index: Count
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_PIECES)]
    data: Annotated[bytes, msgspec.Meta(max_length=PIECE_BYTES)]

    def __post_init__(self) -> None:
        if self.count and self.index >= self.count:
            raise ValueError("a piece lies past the last")


class Call(CallPiece, frozen=True):
    """A piece of the trainer's request to one node. With a count of 0, the trainer is done with the call."""

    KIND: ClassVar[str] = "call"

    serial: Count  # of the node's latest report, so that an old call cannot be replayed
    generation: Count
    epoch: Count
    grant: bytes

    @property
    def term(self) -> Term:
        return self.generation, self.epoch


class Answer(CallPiece, frozen=True):
    """A piece of a node's answer to a call.

    With a count of 0, it is a sign that the node is still at work, and the index counts those signs.
    """

    KIND: ClassVar[str] = "answer"


def cut(payload: bytes) -> list[bytes]:
    """Cut a payload into the data of its pieces.

    A large one starts with an empty piece, which overtakes the bulk data, so that signs of life begin at once.
    """
    if len(payload) <= URGENT_BYTES:
        return [payload]
    return [b"", *(payload[at : at + PIECE_BYTES] for at in range(0, len(payload), PIECE_BYTES))]


class Assembler:
    """Joins the pieces of one call or answer, which may arrive in any order and more than once."""

    def __init__(self) -> None:
        self._pieces: dict[int, bytes] = {}
        self._is_done = False

    def add(self, piece: CallPiece) -> bytes | None:
        """Take a piece. Return the payload if this piece completes it, and None otherwise."""
        if self._is_done or not piece.count:
            return None
        self._pieces[piece.index] = piece.data
        if not all(index in self._pieces for index in range(piece.count)):
            return None
        pieces = self._pieces
        self._pieces = {}
        self._is_done = True
        return b"".join(pieces[index] for index in range(piece.count))


def open_call(raw: bytes, root_key: bytes) -> Call:
    """Decode a call, and verify that a trainer of this swarm signed it. Raises `FormatError`."""
    call = _of_swarm(open_fields(raw, Call), root_key)
    verify_trainers(call, call.generation, call.grant, root_key)
    return call


def open_answer(raw: bytes, root_key: bytes) -> Answer:
    """Decode an answer, and verify that the node which it names signed it. Raises `FormatError`."""
    answer = _of_swarm(open_fields(raw, Answer), root_key)
    verify(answer, answer.node)
    return answer


P = TypeVar("P", bound=CallPiece)


def _of_swarm(piece: P, root_key: bytes) -> P:
    if piece.swarm != swarm_id(root_key):
        raise FormatError("a call or an answer belongs to another swarm")
    return piece
