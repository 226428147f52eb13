"""`Swarm`, the front door of the core: events and the time go in, and actions come out."""

from random import Random
from typing import assert_never, cast

from msgspec.structs import replace

from p2psync.errors import FormatError
from p2psync.protocol import messages
from p2psync.protocol.messages import Records, Status, is_table
from p2psync.protocol.records import (
    NOTHING,
    Part,
    Position,
    Report,
    Seal,
    open_record,
    open_seal,
    peer_id_of,
    public_key_of,
    swarm_id,
)
from p2psync.protocol.untrusted import as_line
from p2psync.swarm import events
from p2psync.swarm.actions import Action, Disconnect, GossipSeal, Send, ServeManifest, StatusChanged
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.peers.connection_scaling import ConnectionScaler
from p2psync.swarm.peers.introductions import introduce
from p2psync.swarm.peers.mesh import Mesh
from p2psync.swarm.peers.pings import Prober
from p2psync.swarm.rpc.calls import Calls
from p2psync.swarm.rpc.reports import Reporter
from p2psync.swarm.state.ban_score import PeerFault
from p2psync.swarm.state.swarm_state import STATUS_SECONDS, Neighbour, SwarmState
from p2psync.swarm.status import Counters, NeighbourStatus, PatchProgress, SwarmStatus, TermStatus
from p2psync.swarm.sync.download_planner import DownloadPlanner
from p2psync.swarm.sync.head_exchange import HeadExchange
from p2psync.swarm.sync.mirror_fallback import MirrorFallback
from p2psync.swarm.sync.owning import Owning
from p2psync.swarm.sync.publisher_term import PublisherTerm
from p2psync.swarm.sync.publishing import PublishSequence
from p2psync.swarm.sync.seal_exchange import SealExchange
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.sync.version_marks import VersionMarks
from p2psync.swarm.transfer.announcing import Announcer
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.errands import ErrandRunner
from p2psync.swarm.transfer.holdings import HoldingsExchange
from p2psync.swarm.transfer.passing_on import ChunkPasser
from p2psync.swarm.transfer.segments import SegmentFetcher
from p2psync.swarm.transfer.super_seeding import SuperSeeder
from p2psync.swarm.transfer.uploads import Uploader
from p2psync.throttling import RateLimiter

SILENCE_SECONDS = 30.0  # after which a neighbour is dropped

_BUSY_SECONDS = 0.1  # between ticks, while data moves
_REVIEW_SECONDS = 0.25
_DOWNLOAD_LOOKAHEAD_SECONDS = 0.5
_EVERYTHING = -1  # as a set of pieces
_SEGMENTS_PER_MIB = 1 << 15  # of a manifest


class Swarm:
    """One node's part in its swarm, as a state machine that does no I/O and reads no clock.

    A driver calls it from one thread, like this:

        swarm = Swarm(config, Random(), now)
        for action in swarm.handle(event, now):  # first a `StoreState`, and a `Tick` whenever `deadline` has come
            ...  # carry it out; many actions are answered by an event

    `status` and the other queries change nothing.

    It owns all the parts of the core, which share one `SwarmState` and append their actions to it. Its own job is to
    route: `_dispatch` names the part that handles each event, `_handle_message` the one for each message, and `_tick`
    what runs on a timer. A neighbour that makes a part raise `PeerFault` or `FormatError` is banned.
    """

    def __init__(self, config: SwarmConfig, random: Random, now: float) -> None:
        upload_limit = RateLimiter(config.max_upload, lookahead=_BUSY_SECONDS)
        download_limit = RateLimiter(config.max_download, lookahead=_DOWNLOAD_LOOKAHEAD_SECONDS)
        peer_id = peer_id_of(public_key_of(config.identity))
        state = SwarmState(random, now, upload_limit, download_limit, peer_id, config.holds_weights)
        state.is_partial = config.is_partial
        state.share_name = config.share_name
        self._state = state
        self._old_neighbours: set[str] = set()  # that speak only format 1
        self._root_key = config.root_key
        self._tick_at = now
        self._review_at = now

        # Whom to be connected to
        self._mesh = Mesh(state, config)
        self._prober = Prober(state)
        self._scaler = ConnectionScaler(state, self._mesh.puncher.limit)

        # Moving chunks and segments
        self._passer = ChunkPasser(state)
        self._chunks = ChunkExchange(state, self._passer)
        self._segments = SegmentFetcher(state)
        self._seeder = SuperSeeder(state)
        self._uploader = Uploader(state, self._seeder, self._passer)
        self._announcer = Announcer(state, self._chunks, self._segments)
        self._holdings = HoldingsExchange(state)
        self._carrier = ErrandRunner(state, self._chunks, self._uploader)

        # Which versions count, and how to reach the newest
        history = SealHistory(keeps_newest=not config.holds_weights)
        history.recall(config.evidence)
        self._history = history
        self._term = None if config.term is None else PublisherTerm(state, history, config.term)
        self._marks = VersionMarks(history, self._term)
        self._seals = SealExchange(state, history, self._chunks)
        self._heads = HeadExchange(
            state, history, self._seeder, self._prober, self._holdings, lambda: self._reporter.hops
        )
        self._planner = DownloadPlanner(state, history, self._chunks, config.has_base, self._is_halted)
        self._mirror = MirrorFallback(state, history, self._mesh, self._chunks, self._segments, self._planner)

        # Reports and calls
        self._reporter: Reporter = Reporter(state, config, self._marks)
        self._calls = Calls(state, history, self._reporter, config, self._term)

        # A trainer's own versions
        self._publishing = None
        if self._term is not None:
            self._publishing = PublishSequence(
                state,
                swarm_id(config.root_key),
                self._term,
                self._mesh,
                self._chunks,
                self._seeder,
                self._reporter.audience,
            )
        self._owning = None if config.signer is None else Owning(state, self._chunks, config.root_key, config.signer)

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due. Any event may move it."""
        deadline = min(self._tick_at, self._announcer.deadline, self._reporter.deadline, self._uploader.deadline)
        return deadline if self._publishing is None else min(deadline, self._publishing.deadline)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Takes one event, and returns the actions to carry out, in order. `now` never goes back."""
        state = self._state
        state.now = now
        try:
            self._dispatch(event)
        except (PeerFault, FormatError) as fault:
            peer = cast(events.Received, event).peer
            self._mesh.ban(peer)
            self._remove(peer, Disconnect(peer, f"banned: {as_line(fault)}"))
        if state.own_transfer is not None:
            self._duty.review()
        if state.uplink.pieces_in_flight:
            self._prober.probe_if_due()
            if self._tick_at > now + _BUSY_SECONDS:
                self._tick_at = now + _BUSY_SECONDS
        seeding = self._heads.last_sent.seeding
        if seeding is not NOTHING and seeding != self._seeder.position:
            self._heads.share()
        if now >= self._reporter.deadline:
            self._reporter.pass_on()
        if state.has_news:
            self._announcer.after_event()
        if self._old_neighbours and self.needs_format_2:
            self._drop_old_neighbours()
        actions = state.actions
        state.actions = []
        return actions

    def status(self) -> SwarmStatus:
        """Builds a frozen view. Its cost grows with the neighbours and known addresses, so not for each message."""
        state = self._state
        why_alone, is_invite_refused = self._mesh.problem() or (None, False)
        return SwarmStatus(
            head=self._history.head_position,
            tip=state.tip,
            store=state.store,
            serving=self._reporter.serving,
            fork=self._history.fork,
            term=self.term_status(),
            segments_missing=self._segments.remaining,
            patch_bytes_wanted=sum(transfer.expected_bytes for transfer in self._chunks.wanted),
            patch_bytes_here=sum(transfer.bytes_here for transfer in self._chunks.wanted),
            unusable_patches=tuple(self._planner.unusable_patches),
            is_store_working=self._planner.is_working,
            unheld=self._segments.orphans.unheld or self._chunks.unheld_segments(),
            may_assemble=self._planner.may_assemble,
            shortfall=self._planner.shortfall,
            last_skip=self._planner.last_skip,
            reach=self._mesh.reachability.reach,
            holds_weights=state.holds_weights,
            neighbours=tuple(_status_of(it, state) for it in state.neighbours.values()),
            hops=self._reporter.hops,
            untried_addresses=self._mesh.untried(),
            why_alone=why_alone,
            is_invite_refused=is_invite_refused,
            is_cut_off=self._mesh.is_cut_off,
            why_cut_off=self._mesh.why_cut_off(),
            why_stranded=self._mesh.why_stranded(),
            uplink_bytes_per_second=state.uplink.bytes_per_second,
            report_serial=self._reporter.serial,
            has_twin=self._reporter.has_twin,
            twins=frozenset(self._reporter.twins.shared_keys()),
            counters=self.counters(),
        )

    def reports(self) -> list[tuple[float, Report]]:
        """Lists the reports that passed through here lately, each after its age. A trainer has the whole swarm's."""
        return self._reporter.recent()

    # These queries are cheap enough for each message.

    @property
    def peer_id(self) -> str:
        return self._state.own_id

    @property
    def is_halted(self) -> bool:
        """Whether the weights must stay as they are: after a fork, or at a trainer that has a rival."""
        return self._state.is_halted

    @property
    def needs_format_2(self) -> bool:
        """Whether this node is partial, or has records that a node of format 1 could not read."""
        state = self._state
        seals = filter(None, (self._history.head, state.store.tip, *state.store.log))
        has_indexed = any(it.table is not None for it in self._chunks.transfers.values())
        return state.is_partial or state.is_trainers or has_indexed or any(seal.is_indexed for seal in seals)

    def is_neighbour(self, peer: str) -> bool:
        return peer in self._state.neighbours

    def counters(self) -> Counters:
        return Counters(**vars(self._state.counters))

    def term_status(self) -> TermStatus | None:
        """None unless this node is a trainer."""
        return None if self._publishing is None else self._publishing.status()

    def seal_at(self, position: Position) -> Seal | None:
        """Finds a seal that is in the log or ahead of the tip."""
        return self._history.at(position)

    def is_superseded(self, position: Position) -> bool:
        """Whether it is of an earlier term, and not known to be an ancestor of the head."""
        return self._history.is_superseded(position)

    def is_revoked(self, seal: Seal) -> bool:
        """Whether its key has been replaced, and the new trainer is known not to build on it."""
        return self._history.is_revoked(seal)

    def vetted(self, report: Report) -> Report:
        """Returns the report with `NOTHING` in place of any version that is not of this node's own line."""
        return self._reporter.vetted(report)

    def patch_progress(self, attempt: bytes) -> PatchProgress | None:
        """None unless the patch is on its way through this node."""
        transfer = self._chunks.transfers.get(attempt)
        if transfer is None:
            return None
        return PatchProgress(
            parts=tuple(transfer.parts),
            known=transfer.known & ~transfer.unwanted,
            have=transfer.have,
            lacks_parts=transfer.lacks_parts,
            is_complete=transfer.is_complete,
            is_wanted=self._mirror.wanted(attempt) is not None,
        )

    def mirror_quota(self, direction: events.Direction, now: float) -> float:
        """How many bytes of `MirrorTraffic` the user's rate limit allows now. Infinite if there is no limit."""
        return self._mirror.quota(direction, now)

    # The rest routes events to the parts.

    @property
    def _duty(self) -> PublishSequence | Owning:
        """The part that makes versions, at one of the trainer's nodes."""
        duty = self._publishing or self._owning
        assert duty is not None
        return duty

    def _dispatch(self, event: events.Event) -> None:
        match event:
            case events.Received():
                if neighbour := self._heard_from(event.peer):
                    self._handle_message(neighbour, event.message)
            case events.ChunkArrived():
                neighbour = self._heard_from(event.peer)
                if neighbour and not self._carrier.takes_piece(neighbour, event.chunk, len(event.chunk.data)):
                    self._chunks.handle_chunk(neighbour, event)
                    if self._passer.has_waiting:
                        self._uploader.pump()
                    self._planner.advance()
            case events.Sent():
                self._handle_sent(event)
            case events.Tick():
                if self._state.now >= self._tick_at:
                    self._tick()
                elif self._state.now >= self._uploader.deadline:
                    self._uploader.pump()
                if self._publishing is not None and self._state.now >= self._publishing.deadline:
                    self._publishing.tick()
            case events.SegmentArrived():
                neighbour = self._heard_from(event.peer)
                if neighbour and not self._carrier.takes_piece(neighbour, event.segment, event.size):
                    self._handle_segment(neighbour, event)
            case events.Carried():
                self._carrier.handle_carried(event)
            case events.Selected():
                self._chunks.handle_selected(event)
                self._planner.plan()
            case events.SegmentChecked():
                self._segments.handle_checked(event)
                self._mirror.handle_checked(event)
            case events.Connected():
                self._note_status_change()
                self._handle_connected(event)
            case events.DialFailed():
                self._note_status_change()
                self._mesh.contacts.handle_dial_failed(event)
            case events.PunchFailed():
                self._mesh.puncher.handle_failed(event)
            case events.Disconnected():
                self._note_status_change()
                self._handle_disconnected(event)
            case events.Heard():
                self._seals.add([event.seal], None)
                self._planner.plan()
            case events.Produced():
                self._handle_produced(event.record)
            case events.StoreState():
                self._note_status_change()
                self._handle_store_state(event)
            case events.Settled():
                self._note_status_change()
                self._planner.handle_settled(event)
                self._planner.plan()
            case events.Lost():
                self._note_status_change()
                self._chunks.drop(event.attempt)
                self._seeder.drop(event.attempt)
                self._planner.pause()
            case events.FetchEstimated():
                self._planner.handle_estimated(event)
                self._planner.plan()
            case events.Serving():
                self._reporter.serving = event.position
                self._reporter.slots = event.slots
                self._reporter.offer = event.offer
                self._reporter.tick()
            case events.Renamed():
                self._handle_renamed(event)
            case events.Calling() | events.HungUp() | events.Performed():
                self._calls.handle(event)
            case events.Mirrored():
                self._state.mirrored = max(self._state.mirrored, event.seals[-1].position)
                self._seals.add(event.seals, None)
                self._planner.plan()
            case events.MirroredParts():
                self._mirror.handle_parts(event)
            case events.MirroredChunks():
                self._mirror.handle_chunks(event)
            case events.MirroredSnapshot():
                self._planner.handle_mirrored_snapshot(event)
            case events.MirrorOffered():
                self._mirror.handle_offered(event)
            case events.MirrorTraffic():
                self._mirror.handle_traffic(event)
            case events.VitalsMeasured():
                self._reporter.send_own_report(event.vitals)
            case events.HandoverRequested() | events.PublishRequested() | events.Reserved():
                assert self._publishing is not None
                self._publishing.handle(event)
            case events.OwnersStarted() | events.RootComputed():
                assert self._publishing is not None
                self._publishing.handle(event)
                self._uploader.pump()
            case events.EncodingBegun() | events.PartEncoded() | events.ShareEncoded() | events.SharePrepared():
                assert self._owning is not None
                self._owning.handle(event)
            case events.PublishEnded():
                self._duty.handle(event)
            case _:
                assert_never(event)

    def _handle_message(self, neighbour: Neighbour, message: messages.Message) -> None:
        state = self._state
        peer = neighbour.peer
        match message:
            case messages.Have():
                if is_table(message.key):
                    if message.first < state.store.segments:
                        self._segments.handle_have(neighbour, message)
                elif not self._seeder.handle_have(neighbour, message) or state.is_trainers:
                    self._chunks.handle_have(neighbour, message)
                self._carrier.handle_have(neighbour, message)
            case messages.Get():
                self._handle_get(neighbour, message)
            case messages.Got():
                self._uploader.handle_got(neighbour, message)
            case messages.Ping():
                self._prober.handle_ping(neighbour, message)
            case messages.Pong():
                self._prober.handle_pong(neighbour, message)
                self._uploader.pump()
            case messages.Status():
                self._handle_status(neighbour, message)
            case messages.Refusal():
                fetcher = self._segments if is_table(message.key) else self._chunks
                if not self._carrier.takes_refusal(neighbour, message):
                    fetcher.handle_refusal(neighbour, message)
            case messages.Pushing():
                self._charge(neighbour, len(message.indexes))
                self._chunks.handle_pushing(neighbour, message)
            case messages.Records():
                self._handle_records(neighbour, message)
            case messages.GetParts():
                self._chunks.handle_get_parts(neighbour, message)
            case messages.GetSeals():
                self._seals.handle_get_seals(neighbour, message)
            case messages.GetManifest():
                cost = 1 + state.store.segments / _SEGMENTS_PER_MIB
                if neighbour.limits.manifests.take(state.now, cost):
                    state.actions.append(ServeManifest(peer, message.origin, message.pin_after))
            case messages.ManifestData():
                seal = open_seal(message.seal, self._root_key)
                self._seals.add([seal], neighbour)
                self._planner.handle_manifest(neighbour, seal, message.manifest)
            case messages.Peers():
                self._mesh.handle_peers(neighbour, message)
            case messages.Reports():
                if self._term is not None:
                    self._note_status_change()
                self._reporter.handle_reports(neighbour, message)
            case messages.Outdated():
                self._reporter.handle_outdated(neighbour, message)
            case messages.Widen():
                self._scaler.handle_widen(neighbour, message)
            case messages.Profile():
                neighbour.profile = message
            case messages.Introduce():
                introduce(state, neighbour, message)
            case messages.Introduction():
                self._mesh.puncher.handle_introduction(neighbour, message)
            case messages.NoIntroduction():
                self._mesh.puncher.handle_no_introduction(neighbour, message)
            case messages.PunchMore():
                self._scaler.handle_punch_more(neighbour, message)
            case messages.CallData():
                self._calls.handle_call(neighbour, message)
            case messages.AnswerData():
                self._calls.handle_answer(neighbour, message)
            case messages.GetHoldings():
                self._holdings.handle_get(neighbour)
            case messages.Holdings():
                self._holdings.handle_holdings(neighbour, message)
                self._segments.request_from(neighbour)
            case messages.Poll() | messages.Signed() | messages.Encoded() | messages.Prepared() | messages.Abort():
                self._handle_signing(peer, message)
            case messages.Chunk() | messages.SegmentData():
                raise TypeError("chunks and segments have events of their own")
            case _:
                assert_never(message)

    def _tick(self) -> None:
        """Keeps requests and uploads moving, and runs the review when that is due."""
        state = self._state
        if state.now >= self._review_at:
            self._review_at = state.now + _REVIEW_SECONDS
            self._review()
        for fetcher in (self._chunks, self._segments):
            fetcher.review_orphans()
            fetcher.review_imports()
            fetcher.ask_again_for_stragglers()
            fetcher.request_from_all()
        state.is_starved = bool(self._chunks.orphans.unheld or self._segments.orphans.unheld)
        self._carrier.hops = self._heads.last_sent.hops
        self._carrier.tick()
        self._calls.release()
        self._uploader.tick()
        is_busy = self._chunks.wanted or self._segments.wanted or self._uploader.is_active or self._calls.has_backlog
        self._tick_at = state.now + _BUSY_SECONDS if is_busy or self._carrier.is_active else self._review_at

    def _review(self) -> None:
        """Drops silent and surplus neighbours, and gives every part its turn on the timer."""
        state = self._state
        for neighbour in list(state.neighbours.values()):
            silence = state.now - neighbour.heard_at
            if silence > SILENCE_SECONDS:
                self._remove(neighbour.peer, Disconnect(neighbour.peer, "it has gone silent", is_routine=True))
            elif silence > 1.5 * STATUS_SECONDS + 2 * neighbour.round_trip.rtt and not neighbour.is_silent:
                neighbour.is_silent = True
                self._seeder.take_back(neighbour.peer)
        for neighbour in self._mesh.tick(self._heads.last_sent.hops, self._chunks.is_lagging()):
            self._remove(neighbour.peer, Disconnect(neighbour.peer, "both have enough neighbours", is_routine=True))
        self._planner.plan()
        self._chunks.tick()
        self._segments.tick()
        if self._owning is not None:
            self._owning.tick()
        self._calls.tick()
        self._reporter.tick()
        self._heads.share()

    def _note_status_change(self) -> None:
        self._state.actions.append(StatusChanged())

    def _heard_from(self, peer: str) -> Neighbour | None:
        """Finds the sender of a message, notes that it is alive, and charges it for the message."""
        neighbour = self._state.neighbours.get(peer)
        if neighbour is not None:
            neighbour.heard_at = self._state.now
            neighbour.is_silent = False
            self._charge(neighbour, 1)
        return neighbour

    def _charge(self, neighbour: Neighbour, messages: int) -> None:
        if not neighbour.limits.messages.take(self._state.now, messages):
            raise PeerFault("it sends a flood of messages")

    def _handle_connected(self, event: events.Connected) -> None:
        if leaving := self._mesh.crowding_out(event):
            self._remove(leaving.peer, Disconnect(leaving.peer, "its host has most of this node's neighbours"))
        elif leaving := self._mesh.longest_visitor(event):
            self._remove(leaving.peer, Disconnect(leaving.peer, "others wait to be introduced", is_routine=True))
        if refusal := self._mesh.admit(event, has_place=leaving is not None):
            self._state.actions.append(Disconnect(event.peer, refusal, is_routine=True))
            return
        neighbour = self._state.neighbours[event.peer]
        if neighbour.connections > 1:
            return
        if not neighbour.speaks_format_2:
            self._old_neighbours.add(event.peer)
        self._seals.tell(neighbour)
        self._state.send(event.peer, self._heads.current())
        self._prober.ping(neighbour)
        self._chunks.handle_connected(neighbour)
        self._segments.handle_connected(neighbour)

    def _handle_disconnected(self, event: events.Disconnected) -> None:
        if not event.remaining:
            self._remove(event.peer)
        elif neighbour := self._state.neighbours.get(event.peer):
            neighbour.connections = event.remaining
            neighbour.endpoints = [it for it in neighbour.endpoints if it != event.endpoints]

    def _handle_renamed(self, event: events.Renamed) -> None:
        for peer in list(self._state.neighbours):
            self._remove(peer)
        self._state.own_id = peer_id_of(public_key_of(event.identity))
        self._reporter.take_identity(event.identity)
        self._calls.take_identity(event.identity)

    def _remove(self, peer: str, hang_up: Disconnect | None = None) -> None:
        """Makes every part forget a neighbour. `hang_up` is for one whose connection is still open."""
        if neighbour := self._state.neighbours.pop(peer, None):
            for part in (self._chunks, self._segments, self._planner, self._uploader, self._scaler, self._calls):
                part.handle_disconnected(neighbour)
            self._carrier.handle_disconnected(neighbour)
            self._old_neighbours.discard(peer)
            self._seeder.take_back(peer)
            if hang_up:
                self._state.actions.append(hang_up)

    def _drop_old_neighbours(self) -> None:
        """They are sent nothing more. When one dials again, the handshake tells it to upgrade."""
        state = self._state
        state.actions = [it for it in state.actions if not (isinstance(it, Send) and it.peer in self._old_neighbours)]
        for peer in sorted(self._old_neighbours):
            self._remove(peer, Disconnect(peer, "the swarm now needs format 2: upgrade p2psync on that node"))

    def _handle_signing(self, peer: str, message: messages.SigningMessage) -> None:
        if self._owning is not None and isinstance(message, messages.Poll | messages.Signed | messages.Abort):
            self._owning.handle_message(peer, message)
        elif self._publishing and isinstance(message, messages.Encoded | messages.Prepared | messages.Abort):
            self._publishing.handle_message(peer, message)

    def _handle_get(self, neighbour: Neighbour, message: messages.Get) -> None:
        """Queues the pieces that it asks for: if their patch is not in transit, the store may have them.

        A `Get` of no pieces asks which segments this node has.
        """
        transfer = self._chunks.find(message.key)
        self._charge(neighbour, len(message.indexes))
        if message.indexes and message.is_errand and self._state.holds_weights:
            self._carrier.handle_get(neighbour, message)
        elif message.indexes:
            self._uploader.handle_get(neighbour, message, _EVERYTHING if transfer is None else transfer.have)
        elif neighbour.limits.answer_bytes.take(self._state.now, self._state.store.segments / 2):
            self._segments.tell_all(neighbour, message.key)

    def _handle_segment(self, neighbour: Neighbour, event: events.SegmentArrived) -> None:
        """Passes a segment on, but as missing if its version is past the head, since it could never be checked."""
        if event.segment.position > self._history.head_position:
            event = replace(event, segment=replace(event.segment, position=NOTHING))
        self._segments.handle_segment(neighbour, event)

    def _handle_sent(self, event: events.Sent) -> None:
        if neighbour := self._state.neighbours.get(event.peer):
            flight = neighbour.outbox.flights.get((event.key, event.index))
            if event.size and flight:
                self._scaler.handle_sent(neighbour, event.size, self._state.now - flight.started_at)
            self._uploader.handle_sent(neighbour, event)

    def _handle_status(self, neighbour: Neighbour, status: Status) -> None:
        earlier = neighbour.status
        neighbour.status = status
        if status.held != earlier.held or status.head != earlier.head:
            self._note_status_change()
        self._seals.tell(neighbour)
        self._holdings.handle_status(neighbour)
        # A new uplink or number of neighbours alone changes no plan.
        if status != earlier and replace(status, uplink=earlier.uplink, neighbours=earlier.neighbours) != earlier:
            self._planner.plan()
            self._chunks.handle_status(neighbour)
            self._segments.request_from(neighbour)
            if status.hops != earlier.hops:
                self._heads.handle_rerouted()

    def _handle_records(self, neighbour: Neighbour, message: Records) -> None:
        if not neighbour.limits.records.take(self._state.now, len(message.records)):
            return
        records = [open_record(raw, self._root_key) for raw in message.records]
        if seals := [record for record in records if isinstance(record, Seal)]:
            self._seals.add(seals, neighbour)
        for part in records if self._state.holds_weights else []:
            if isinstance(part, Part) and part.position > self._state.tip and not self._seals.is_abandoned(part):
                self._chunks.add_part(part, neighbour, self._heads.last_sent.hops)
        self._planner.plan()

    def _is_halted(self) -> bool:
        """Whether the weights must stay as they are, whatever seals there are."""
        is_forked = self._history.fork is not None and self._state.store.held != NOTHING
        return is_forked or (self._term is not None and not self._term.may_follow)

    def _handle_produced(self, record: Part | Seal) -> None:
        if isinstance(record, Part):
            self._seeder.add(record, self._chunks.add_own_part(record))
            self._seeder.push_to_all_if_small()
            self._uploader.pump()
            self._heads.share()
        else:
            self._marks.add([record])
            self._seals.add([record], None)
            self._state.actions.append(GossipSeal(record))
            if self._publishing is not None:
                self._publishing.handle_sealed(record)

    def _handle_store_state(self, store: events.StoreState) -> None:
        self._state.store = store
        self._holdings.handle_store_state()
        if store.tip is not None:
            if store.held == store.tip.position:
                self._marks.add([*store.log, store.tip])
            self._seals.add([store.tip], None)
            self._history.move_to(store.tip, store.log)
        for attempt, transfer in list(self._chunks.transfers.items()):
            if transfer.header.position <= self._state.tip:
                self._chunks.drop(attempt)
        self._planner.handle_store_state()
        self._segments.handle_store_state()
        self._reporter.tick()
        self._heads.share()


def _status_of(neighbour: Neighbour, state: SwarmState) -> NeighbourStatus:
    share = neighbour.holdings.wanted.bits.bit_count() / max(state.store.segments, 1)
    return NeighbourStatus(
        peer=neighbour.peer,
        address=neighbour.addresses[0] if neighbour.addresses else None,
        held=neighbour.status.held,
        connections=neighbour.connections,
        rtt=neighbour.round_trip.rtt,
        is_silent=neighbour.is_silent,
        origin=neighbour.endpoints[0].origin if neighbour.endpoints else None,
        is_mate=neighbour.peer in state.site.mates,
        holds_weights=neighbour.profile.holds_weights,
        share_of_segments=min(share, 1.0) if neighbour.status.is_partial else None,
    )
