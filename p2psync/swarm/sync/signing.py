"""The signer's side of a version that owners encode."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.errors import NodeError
from p2psync.protocol.messages import Abort, Encoded, Poll, Prepared, Signed
from p2psync.protocol.parts import PartSigner, UnsignedPart
from p2psync.protocol.records import Header, PartKind, Seal
from p2psync.protocol.untrusted import printable
from p2psync.swarm.actions import ComputeRoot, KeepChunk, RecordSeal, Refuse
from p2psync.swarm.events import OwnersStarted, RootComputed
from p2psync.swarm.state.ban_score import PeerFault
from p2psync.swarm.state.swarm_state import SwarmState
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.super_seeding import SuperSeeder

POLL_SECONDS = 0.25

_ABSENT_SECONDS = 10.0  # in which an owner whose connection broke has dialled again


@dataclass
class _OwnerProgress:
    """How far one owner has come."""

    seen_at: float
    last_signed: Signed | None = None
    changed: int | None = None  # lanes, once it has encoded all
    is_prepared: bool = False

    @property
    def next_number(self) -> int:
        return 0 if self.last_signed is None else self.last_signed.number + 1


class Signing:
    """Signs the owners' parts in the order in which they come, and seals the version in a two-phase commit.

        collecting   Each owner sends `Encoded` for each of its parts, and gets `Signed`.
        rooting      All have finished, and the driver has a `ComputeRoot`.
        preparing    The owners are polled with the seal, which no other node has seen. Each answers `Prepared`.
        recording    The driver has a `RecordSeal`. Only once the seal is in the signer's log is it announced.

    Until then any failure aborts the attempt, and a seal that was never announced has no effect. Every message may be
    lost or repeated, since each poll makes an owner say again where it stands. `PublishSequence` owns it.
    """

    def __init__(
        self,
        state: SwarmState,
        chunks: ChunkExchange,
        seeder: SuperSeeder,
        header: Header,
        parent: Seal | None,
        key: Ed25519PrivateKey,
        started: OwnersStarted,
    ) -> None:
        self._state = state
        self._chunks = chunks
        self._seeder = seeder
        self._parent = parent
        self._step = started.step
        self._signer = PartSigner(header, key)
        self._owners = {peer: _OwnerProgress(state.now) for peer in started.owners}
        self._hash_list = bytearray()
        self._seal: Seal | None = None
        self._has_ended = False  # with a `RecordSeal` or a `Refuse`
        self.attempt = header.attempt
        self._transfer = chunks.transfer_for(header)
        self._transfer.select(started.wanted)
        self._transfer.is_selected = True
        state.colleagues = started.owners
        state.own_transfer = self._transfer
        chunks.want([self._transfer])
        self._add_own(started.table)
        self.poll()

    def poll(self) -> None:
        state = self._state
        if self._has_ended:
            return
        for number, (peer, owner) in enumerate(self._owners.items()):
            if peer in state.neighbours:
                owner.seen_at = state.now
                state.send(peer, Poll(self.attempt, b"" if self._seal is None else self._seal.raw))
            elif state.now > owner.seen_at + _ABSENT_SECONDS:
                self._fail(f"the trainer's node {number} has stopped, or cannot be reached")
                return

    def handle_message(self, peer: str, message: Encoded | Prepared | Abort) -> None:
        owner = self._owners.get(peer)
        if owner is None or self._has_ended:
            return
        match message:
            case Encoded():
                self._handle_encoded(peer, owner, message)
            case Prepared():
                owner.is_prepared = self._seal is not None
            case Abort():
                self._fail(f"at the trainer's node {list(self._owners).index(peer)}, {printable(message.reason)}")

    def handle_root(self, event: RootComputed) -> None:
        if self._has_ended:
            return
        for part in event.hash_list:
            self._add_own(part)
        changed = sum(owner.changed or 0 for owner in self._owners.values())
        self._seal = self._signer.seal(event.root, self._parent, changed, self._step)
        self.poll()

    def review(self) -> None:
        """Moves on if it can. Call it after each event."""
        if self._has_ended:
            return
        if self._chunks.find(self.attempt) is not self._transfer:
            self._fail("the signer could not keep its patch")
        elif self._seal and all(it.is_prepared for it in self._owners.values()) and not self._transfer.needed:
            self._has_ended = True
            self._state.actions.append(RecordSeal(self._seal, tuple(self._signer.parts)))

    def _handle_encoded(self, peer: str, owner: _OwnerProgress, message: Encoded) -> None:
        state = self._state
        if owner.last_signed is not None and message.number == owner.last_signed.number:
            state.send(peer, owner.last_signed)
        if message.number != owner.next_number or owner.changed is not None:
            return
        if message.plan is None:
            owner.changed = message.changed
            if all(it.changed is not None for it in self._owners.values()):
                state.actions.append(ComputeRoot(bytes(self._hash_list)))
            return
        try:
            if message.plan.kind is not PartKind.FRAMES:
                raise ValueError("only the signer makes such a part")
            part = self._signer.sign_plan(message.plan)
        except ValueError as error:
            raise PeerFault(f"it asks for a signature on a malformed part: {error}") from None
        self._hash_list += message.hashes
        owner.last_signed = Signed(message.number, part.raw)
        state.send(peer, owner.last_signed)
        self._chunks.add_part(part, None, 0)

    def _add_own(self, unsigned: UnsignedPart) -> None:
        part = self._signer.sign_plan(unsigned.plan)
        for index in part.chunks:
            offset, length = part.extent_of(index)
            self._state.actions.append(KeepChunk(part, index, unsigned.data[offset - part.offset :][:length]))
        self._seeder.add(part, self._chunks.add_own_part(part))
        self._seeder.push_to_all_if_small()

    def _fail(self, reason: str) -> None:
        self._has_ended = True
        self._state.actions.append(Refuse(NodeError(reason)))
