"""One node's view of its swarm: events and the time go in, actions come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import assert_never

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.errors import FormatError
from p2psync.protocol import events, messages
from p2psync.protocol.actions import Action, Disconnect, Gossip, ServeManifest, ServeSegment
from p2psync.protocol.addresses import Address
from p2psync.protocol.chunks import ChunkExchange
from p2psync.protocol.context import Context, Neighbour, PeerFault
from p2psync.protocol.history import History
from p2psync.protocol.mesh import Mesh
from p2psync.protocol.messages import NO_ROUTE, Records, Status
from p2psync.protocol.planner import Planner
from p2psync.protocol.records import NOTHING, Part, Seal, open_record, open_seal, peer_id_of, public_key_of, swarm_id
from p2psync.protocol.reports import Reporter
from p2psync.protocol.segments import SegmentFetcher

SILENCE_SECONDS = 30.0

_STATUS_SECONDS = 1.0
_SEALS_PER_MESSAGE = 512
_NEWS_SECONDS, _BUSY_SECONDS, _IDLE_SECONDS = 0.005, 0.05, 0.2  # between ticks


@dataclass(frozen=True)
class Member:
    """Who this node is."""

    root_key: bytes
    identity: Ed25519PrivateKey
    first_serial: int  # above that of any report from an earlier run
    is_trainer: bool = False
    has_base: bool = False
    listening: Sequence[Address] = ()
    given_peers: Sequence[Address] = ()
    known_peers: Sequence[Address] = ()


class Swarm:
    def __init__(self, member: Member, random: Random, now: float) -> None:
        self.context = context = Context(random, now)
        self.peer_id = peer_id_of(public_key_of(member.identity))
        self.history = History()
        self.mesh = Mesh(context, self.peer_id, list(member.listening), member.given_peers, member.known_peers)
        self.swarm_id = swarm_id(member.root_key)
        self.reporter = Reporter(context, self.swarm_id, member.identity, member.first_serial, member.is_trainer)
        self.segments = SegmentFetcher(context)
        self._root_key = member.root_key
        self.exchange = ChunkExchange(context)
        self._planner = Planner(context, self.history, self.exchange, member.has_base)
        self._status = Status()
        self._ticked_at, self._status_at = float("-inf"), now

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due. Any event may move it."""
        if self.exchange.has_news or self.reporter.has_news:
            return self._ticked_at + _NEWS_SECONDS
        return self._ticked_at + (_BUSY_SECONDS if self.exchange.wanted or self.segments.remaining else _IDLE_SECONDS)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        context = self.context
        context.now = now
        try:
            self._dispatch(event)
        except (PeerFault, FormatError) as fault:
            assert isinstance(event, events.Received | events.ChunkArrived | events.Appraised | events.SegmentChecked)
            self.mesh.ban(event.peer)
            self._remove(event.peer, f"banned: {fault}")
        actions, context.actions = context.actions, []
        return actions

    def _dispatch(self, event: events.Event) -> None:
        match event:
            case events.ChunkArrived():
                if neighbour := self._heard_from(event.peer):
                    self.exchange.handle_chunk(neighbour, event)
                    self._planner.advance()
            case events.Received():
                if neighbour := self._heard_from(event.peer):
                    self._handle_message(neighbour, event.message)
            case events.Tick():
                self._tick()
            case events.Connected():
                self._handle_connected(event)
            case events.DialFailed():
                self.mesh.handle_dial_failed(event)
            case events.Disconnected():
                self._remove(event.peer)
            case events.Heard():
                self._add_seal(event.seal, None)
                self._planner.plan()
            case events.Produced():
                self._handle_produced(event.record)
            case events.Holding():
                self._handle_holding(event)
            case events.Settled():
                self._planner.handle_settled(event)
                self._planner.plan()
            case events.Lost():
                self.exchange.drop(event.attempt)
                self._planner.pause()
            case events.Appraised():
                self._planner.handle_appraised(event)
                self._planner.plan()
            case events.SegmentChecked():
                self.segments.handle_checked(event)
            case _:
                assert_never(event)

    def _handle_message(self, neighbour: Neighbour, message: messages.Message) -> None:
        context, peer = self.context, neighbour.peer
        match message:
            case messages.Have():
                self.exchange.handle_have(neighbour, message)
            case messages.GetChunks():
                self.exchange.handle_get_chunks(neighbour, message)
            case messages.NoChunk():
                self.exchange.handle_no_chunk(neighbour, message)
            case messages.GetParts():
                self.exchange.handle_get_parts(neighbour, message)
            case messages.Records():
                self._handle_records(neighbour, message)
            case messages.Status():
                self._handle_status(neighbour, message)
            case messages.GetSeals():
                seals = [seal.raw for seal in context.holding.log if seal.position > message.after]
                context.send(peer, Records(seals[:_SEALS_PER_MESSAGE]))
            case messages.GetManifest():
                context.actions.append(ServeManifest(peer, message.origin))
            case messages.ManifestData():
                seal = open_seal(message.seal, self._root_key)
                self._add_seal(seal, neighbour)
                self._planner.handle_manifest(neighbour, seal, message.manifest)
            case messages.GetSegments():
                context.actions += (ServeSegment(peer, message.table, index) for index in message.segments)
            case messages.SegmentData():
                self.segments.handle_segment(neighbour, message)
            case messages.Peers():
                self.mesh.handle_peers(neighbour, message)
            case messages.Reports():
                self.reporter.handle_reports(message)
            case messages.Chunk():
                raise TypeError("a chunk must come as ChunkArrived, with its hash")
            case _:
                assert_never(message)

    def _tick(self) -> None:
        context = self.context
        self._ticked_at = context.now
        for neighbour in list(context.neighbours.values()):
            if context.now - neighbour.heard_at > SILENCE_SECONDS:
                self._remove(neighbour.peer, "it has gone silent")
        self.mesh.tick(cut_off=self.reporter.hops == NO_ROUTE)
        self._planner.plan()
        self.exchange.tick()
        self.segments.tick()
        self.reporter.tick()
        self._share_status()

    def _heard_from(self, peer: str) -> Neighbour | None:
        neighbour = self.context.neighbours.get(peer)
        if neighbour is not None:
            neighbour.heard_at = self.context.now
        return neighbour

    def _handle_connected(self, event: events.Connected) -> None:
        if refusal := self.mesh.admit(event):
            self.context.actions.append(Disconnect(event.peer, refusal))
            return
        if self.history.head is not None:
            self.context.send(event.peer, Records([self.history.head.raw]))
        self.context.send(event.peer, self._current_status())
        self.exchange.handle_connected(self.context.neighbours[event.peer])

    def _remove(self, peer: str, reason_to_hang_up: str | None = None) -> None:
        if neighbour := self.context.neighbours.pop(peer, None):
            self.exchange.handle_disconnected(neighbour)
            self.segments.handle_disconnected(neighbour)
            self._planner.handle_disconnected(neighbour)
            if reason_to_hang_up:
                self.context.actions.append(Disconnect(peer, reason_to_hang_up))

    def _handle_status(self, neighbour: Neighbour, status: Status) -> None:
        earlier, neighbour.status = neighbour.status, status
        if self.history.head is not None and status.head < self.history.head.position:
            self.context.send(neighbour.peer, Records([self.history.head.raw]))
        if status != earlier:
            self._planner.plan()
            self.exchange.request_from(neighbour)

    def _handle_records(self, neighbour: Neighbour, message: Records) -> None:
        for raw in message.records:
            record = open_record(raw, self._root_key)
            if isinstance(record, Seal):
                self._add_seal(record, neighbour)
            elif record.position > self.context.tip and not self._is_litter(record):
                self.exchange.add_part(record, neighbour)
        self._planner.plan()

    def _is_litter(self, part: Part) -> bool:
        """Whether it belongs to an attempt that, by the seals that came after, was never sealed."""
        seal = self.history.seals.get(part.position)
        return part.position <= self.history.head_position and (seal is None or seal.attempt != part.attempt)

    def _add_seal(self, seal: Seal, sender: Neighbour | None) -> None:
        is_new_head = seal.position > self.history.head_position
        if self.history.add(seal, self.context.tip):
            for attempt, transfer in list(self.exchange.transfers.items()):
                if attempt == seal.attempt:
                    transfer.seal = seal
                elif transfer.seal is None and seal.header.parent < transfer.header.position <= seal.position:
                    self.exchange.drop(attempt)
        if is_new_head:
            for neighbour in self.context.neighbours.values():
                if neighbour is not sender and neighbour.status.head < seal.position:
                    self.context.send(neighbour.peer, Records([seal.raw]))

    def _handle_produced(self, record: Part | Seal) -> None:
        if isinstance(record, Part):
            self.exchange.add_part(record, None)
        else:
            self._add_seal(record, None)
            self.context.actions.append(Gossip(record))

    def _handle_holding(self, holding: events.Holding) -> None:
        self.context.holding = holding
        if holding.tip is not None:
            self._add_seal(holding.tip, None)
            self.history.forget_through(holding.tip.position)
        for attempt, transfer in list(self.exchange.transfers.items()):
            if transfer.header.position <= self.context.tip:
                self.exchange.drop(attempt)
        self.segments.handle_holding()
        self.reporter.tick()
        self._share_status()

    def _current_status(self) -> Status:
        holding, head, hops = self.context.holding, self.history.head_position, self.reporter.hops
        after, through = (holding.log[0].header.parent, holding.log[-1].position) if holding.log else (NOTHING, NOTHING)
        return Status(head, holding.held, after, through, holding.has_origin, hops)

    def _share_status(self) -> None:
        """On a timer as well as on a change: this exchange, not gossip, is what makes every node hear of the head."""
        context, status = self.context, self._current_status()
        if status != self._status or context.now >= self._status_at:
            self._status, self._status_at = status, context.now + _STATUS_SECONDS
            for peer in context.neighbours:
                context.send(peer, status)
