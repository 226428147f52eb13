"""One simulated node: the driver of a real `Swarm`, with a modelled store and network."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple, assert_never

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.bounded import BoundedDict
from p2psync.protocol import messages
from p2psync.protocol.addresses import Address
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.protocol.handshake import FEATURES
from p2psync.protocol.limits import MAX_ERRANDS
from p2psync.protocol.messages import in_messages
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.simulator.behaviours import UNPROMPTED_SECONDS, Misbehaviour
from p2psync.simulator.links import HostLinks, LinkQueue
from p2psync.simulator.network import CLOSED, PORT, ConnectionEnd, SimulatedNetwork
from p2psync.simulator.scenario import Group
from p2psync.simulator.shares import SimulatedShare
from p2psync.simulator.store import DAMAGED, SimulatedStore
from p2psync.simulator.versions import DIGEST, SignedPatch, Versions
from p2psync.swarm import actions, events
from p2psync.swarm.config import Role, SwarmConfig
from p2psync.swarm.swarm import Swarm

_LENGTH_BYTES = 4
_SLOW_SECONDS = 3.0  # that a slow peer sits on each piece

# So that a report is as large as a real one.
_VITALS = Vitals("gpu-worker-0123", 6_000_000, 6_000_000, Condition(Reason.FETCHING_PATCH, 10**8, 10**8))
_FOR_MONITORING = (actions.StatusChanged, actions.ReportReceived)
_encode = msgspec.msgpack.Encoder().encode


class _Data(NamedTuple):
    """A message whose bytes are only counted."""

    message: messages.Chunk | messages.SegmentData | messages.ManifestData | messages.Records
    data_bytes: int
    is_damaged: bool = False


@dataclass
class Traffic:
    """What one node has sent and received since the first publication."""

    chunk_bytes_sent: int = 0
    data_bytes_received: int = 0  # in chunks and segments, needed or not
    imported_bytes: int = 0  # of those, from other regions
    control_bytes_received: int = 0


class SimulatedNode:
    """Feeds a `Swarm` its events and carries out its actions, as `node.driver.Driver` does for a real node.

    It owns the swarm, the store and its ends of the connections. A `Run` starts it, and the network delivers to it.
    """

    def __init__(
        self,
        network: SimulatedNetwork,
        versions: Versions,
        group: Group,
        start: Seal | None,
        on_version: Callable[["SimulatedNode"], None],
        role: Role = "follower",
        share: SimulatedShare | None = None,
    ) -> None:
        self.share = share
        self._carried = BoundedDict[messages.Piece, Position](2 * MAX_ERRANDS)  # with the version of a segment
        self._network = network
        self._clock = network.clock
        self._versions = versions
        self._on_version = on_version
        self._random = network.random
        self._role = role
        self.features = frozenset(FEATURES)
        self.group = group
        self.name = f"node-{len(network.by_host)}"
        self.local_host, self.public_host = network.hosts_for(group)
        self.address = Address("ip6", self.local_host, PORT)
        self.links = HostLinks(LinkQueue(group.uplink), LinkQueue(group.downlink), group.buffer)
        self.store = SimulatedStore(versions, start, share)
        self.traffic = Traffic()
        self.version = 0 if start is None else start.position.version
        self._ends: dict[str, list[ConnectionEnd]] = {}
        self._tick_at = math.inf
        network.by_host[self.local_host] = self

    def start(self, entry: list[Address], signer: str | None = None) -> None:
        """Makes the swarm, which dials `entry`. A node behind NAT does not know it, and gives out its address too."""
        config = SwarmConfig(
            self._versions.root_key,
            Ed25519PrivateKey.from_private_bytes(self.name.encode().ljust(32)),
            first_serial=0,
            role=self._role,
            holds_weights=self._role != "relay",
            listening=[self.address._replace(host="::")],
            local=[self.address],
            given_peers=[address for address in entry if address != self.address],
            max_upload=self.group.max_upload,
            max_download=self.group.max_download,
            fixed_vitals=_VITALS,
            is_partial=self.share is not None,
            share_name="" if self.share is None else self.share.name,
            signer=signer,
        )
        self.swarm = Swarm(config, Random(self._random.random()), self._clock.now)
        self.id = self.swarm.peer_id
        self._misbehaviour = Misbehaviour(self.group.behaviour, self.swarm, self._versions)
        self.handle(self.store.state())
        if self._misbehaviour.sends_unprompted:
            self._send_unprompted()

    def produce(self, patch: SignedPatch) -> None:
        """Starts to seed the parts that this node has encoded."""
        self.store.arriving.add(patch.seal.attempt)
        for part, owner in zip(patch.parts, patch.owners, strict=True):
            if owner == (None if self.share is None else self.share.owner):
                self.handle(events.Produced(part))

    def commit(self, patch: SignedPatch) -> None:
        self.store.commit(patch.seal)
        self.handle(events.Produced(patch.seal))
        self.handle(self.store.state())

    def handle(self, *happened: events.Event) -> None:
        """Handles a batch of events. All the messages that they cause for one peer go in one write."""
        if self.links.is_gone:
            return
        swarm = self.swarm
        now = self._clock.now
        to_send: dict[str, list[messages.Message]] = {}
        later: list[actions.Action] = []
        for event in happened:
            for action in swarm.handle(event, now):
                if type(action) is actions.Send:
                    to_send.setdefault(action.peer, []).append(action.message)
                elif type(action) not in _FOR_MONITORING:
                    later.append(action)
        for peer, batch in to_send.items():
            self._send(peer, batch)
        for action in later:
            self._carry_out(action)
        if (deadline := swarm.deadline) < self._tick_at:
            self._tick_at = max(deadline, now)
            self._clock.at(self._tick_at, self._tick)

    def attach(self, end: ConnectionEnd, connected: events.Connected) -> None:
        self._ends.setdefault(end.peer, []).append(end)
        self.handle(connected)

    def receive(self, end: ConnectionEnd, payload: Any) -> None:
        drop = self._network.scenario.drop
        if type(payload) is tuple:
            size, batch = payload
            self.traffic.control_bytes_received += size
            kept = [message for message in batch if not drop or self._random.random() >= drop]
            self.handle(*[events.Received(end.peer, message) for message in kept])
        elif payload is CLOSED:
            self._detach(end)
        elif not drop or self._random.random() >= drop:
            self._receive_data(end, payload)

    def _tick(self) -> None:
        if self._clock.now >= self._tick_at:
            self._tick_at = math.inf
            self.handle(events.Tick())

    def _receive_data(self, end: ConnectionEnd, data: _Data) -> None:
        peer = end.peer
        message, size, is_damaged = data
        if end.is_from_elsewhere and isinstance(message, messages.Chunk | messages.SegmentData):
            self.traffic.imported_bytes += size
        self.traffic.control_bytes_received += _size_of(message)
        if isinstance(message, messages.Chunk):
            self.traffic.data_bytes_received += size
            chunk = msgspec.structs.replace(message, data=DAMAGED) if is_damaged else message
            self.handle(events.ChunkArrived(peer, chunk, DAMAGED if is_damaged else DIGEST))
        elif isinstance(message, messages.SegmentData):
            self.traffic.data_bytes_received += size
            segment = msgspec.structs.replace(message, payload=DAMAGED) if is_damaged else message
            self.handle(events.SegmentArrived(peer, segment, size))
        else:
            self.traffic.control_bytes_received += size
            self.handle(events.Received(peer, message))

    def _detach(self, end: ConnectionEnd) -> None:
        ends = self._ends[end.peer]
        unsent = sorted(end.sending)
        ends.remove(end)
        end.close()
        if not ends:
            del self._ends[end.peer]
        closed = events.Disconnected(end.peer, len(ends), end.endpoints)
        self.handle(closed, *(events.Sent(end.peer, *piece, 0) for piece in unsent))

    def _send(self, peer: str, batch: list[messages.Message]) -> None:
        ends = self._ends.get(peer)
        if ends and self.group.behaviour != "honest":
            batch = self._misbehaviour.distort(batch)
        if ends and batch:
            size = len(_encode(batch)) - 1 + _LENGTH_BYTES * len(batch)
            ends[0].pipe.send_urgent(size, (size, batch))

    def _send_unprompted(self) -> None:
        if not self.links.is_gone:
            for peer in self._ends:
                self._send(peer, self._misbehaviour.unprompted())
            self._clock.at(self._clock.now + UNPROMPTED_SECONDS, self._send_unprompted)

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.ServePiece():
                if self.group.behaviour == "slow":
                    self._clock.at(self._clock.now + _SLOW_SECONDS, self._serve_piece, action)
                elif self._misbehaviour.serves_pieces:
                    self._serve_piece(action)
            case actions.KeepChunk(part):
                self.store.arriving.add(part.attempt)
            case actions.Discard(attempt):
                self.store.arriving.discard(attempt)
            case (
                actions.Commit()
                | actions.Select()
                | actions.EstimateFetch()
                | actions.Assemble()
                | actions.CheckSegment()
            ):
                self._clock.at(self._clock.now, self._work, action)
            case actions.Carry():
                self._clock.at(self._clock.now, self._carry, action)
            case actions.Dial(address):
                self._network.dial(self, address)
            case actions.Punch():
                self._network.punch(self, action)
            case actions.Disconnect(peer):
                for end in self._ends.pop(peer, []):
                    end.close()
            case actions.ServeParts(peer, attempt, first):
                parts = self._versions.patches[attempt].parts[first:] if self.store.has_patch(attempt) else []
                for records in in_messages(parts):
                    self._send_data(peer, _Data(records, 0))
            case actions.ServeManifest(peer):
                if self.store.held is not None and self.group.behaviour not in ("silent", "boasting"):
                    manifest = messages.ManifestData(self.store.held.raw, b"")
                    self._send_data(peer, _Data(manifest, len(DIGEST) * self._versions.segments))
            case actions.Send() | actions.Decode() | actions.GossipSeal() | actions.Remember():
                pass  # sent already; takes no time here; and only ever a shortcut
            case actions.Forward() | actions.Perform() | actions.Abandon() | actions.Return():
                raise NotImplementedError("a simulated trainer makes no calls")
            case actions.StatusChanged() | actions.ReportReceived() | actions.MeasureVitals():
                raise NotImplementedError("nothing monitors a simulated node")
            case actions.BeginTerm() | actions.Refuse() | actions.Reserve() | actions.Encode() | actions.CommitDraft():
                raise NotImplementedError("a simulated trainer's versions come signed")
            case actions.ComputeRoot() | actions.RecordSeal() | actions.WritePart() | actions.Prepare():
                raise NotImplementedError("a simulated owner's parts come signed")
            case actions.FetchFromMirror():
                raise NotImplementedError("a simulated swarm has no mirror")
            case _:
                assert_never(action)

    def _work(self, job: actions.Job) -> None:
        if self.links.is_gone:
            return
        self.handle(*self.store.do(job))
        if self.store.held is not None and self.store.held.position.version > self.version:
            self.version = self.store.held.position.version
            self._on_version(self)

    def _carry(self, order: actions.Carry) -> None:
        piece = order.piece
        is_damaged = (piece.data if isinstance(piece, messages.Chunk) else piece.payload) == DAMAGED
        if not is_damaged:
            self._carried[piece.key, piece.index] = (
                piece.position if isinstance(piece, messages.SegmentData) else NOTHING
            )
        outcome = events.Outcome.BAD if is_damaged else events.Outcome.DONE
        self.handle(events.Carried(order.peer, piece.key, piece.index, outcome))

    def _serve_piece(self, request: actions.ServePiece) -> None:
        peer = request.peer
        key = request.key
        index = request.index
        corrupt = self._network.scenario.corrupt
        is_damaged = self.group.behaviour == "corrupt" or (corrupt > 0 and self._random.random() < corrupt)
        if self.links.is_gone:
            return
        if messages.is_table(key):
            position = max(self.store.position_of_segment(index), self._carried.get((key, index), NOTHING))
            size = 0 if position == NOTHING else self._versions.segment_bytes
            self._send_data(
                peer, _Data(messages.SegmentData(key, index, position, b""), size, is_damaged), (key, index)
            )
        elif self.store.has_chunk(key, index) or (key, index) in self._carried:
            size = self._versions.chunk_bytes(key, index)
            self._send_data(peer, _Data(messages.Chunk(key, index, b""), size, is_damaged), (key, index))
        else:
            self._send(peer, [messages.Refusal(key, index)])
            self._clock.at(self._clock.now, self.handle, events.Sent(peer, key, index, 0))

    def _send_data(self, peer: str, data: _Data, piece: messages.Piece | None = None) -> None:
        if ends := self._ends.get(peer):
            end = min(reversed(ends), key=lambda end: len(end.sending))
            on_left = None
            if piece is not None:
                end.sending.add(piece)
                on_left = partial(self._note_left, end, piece, data.data_bytes)
            end.pipe.send_bulk(data.data_bytes + _size_of(data.message), data, on_left)

    def _note_left(self, end: ConnectionEnd, piece: messages.Piece, size: int) -> None:
        if end.is_open:
            end.sending.discard(piece)
            if not messages.is_table(piece[0]):
                self.traffic.chunk_bytes_sent += size
            self.handle(events.Sent(end.peer, *piece, max(size, 1)))


def _size_of(message: messages.Message) -> int:
    return _LENGTH_BYTES + len(_encode(message))
