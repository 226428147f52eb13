"""How to reach the head: by the next patches, or by fresh segments where those are fewer bytes or the only way.

Segments of a moving head need every patch to roll them forward. A node that is too slow for those has a neighbour pin
one version, and wants no patch until it has all of that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from p2psync.protocol.messages import OWNER, GetManifest, GetSeals
from p2psync.protocol.records import NOTHING, IndexedHeader, Position, Seal, follows
from p2psync.swarm.actions import Assemble, Commit, Decode, EstimateFetch, Select
from p2psync.swarm.events import FetchEstimated, MirroredSnapshot, Outcome, Settled
from p2psync.swarm.state.ban_score import PeerFault
from p2psync.swarm.state.delivery_failures import DeliveryFailures
from p2psync.swarm.state.patch_transfer import PatchTransfer, bits_of
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.swarm.status import Shortfall, Skip
from p2psync.swarm.sync.lag_detector import LagDetector
from p2psync.swarm.sync.pinning import Pinning
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.transfer.chunks import ChunkExchange
from p2psync.swarm.transfer.holdings import offers_all

_PATCHES_AT_ONCE = 4
_ASK_SEALS_SECONDS = 1.0
_FIRST_MANIFEST_SECONDS = 3.0
_MAX_MANIFEST_SECONDS = 60.0
_MORE_MANIFEST_SECONDS = 1.0  # after each silence; a late answer still counts, so a slow link needs no more
_BETWEEN_REQUESTS_SECONDS = 1.0
_GRACE_SECONDS = 0.5  # or a neighbour that has failed need only be the first to claim each version
_RETRY_SECONDS = 5.0
_SOURCELESS_SECONDS = 5.0  # how long a patch may stand still while no neighbour offers the rest of it
_STALLED_SECONDS = 180.0  # and while one does
_MANIFEST_SHARE = 1 << 13  # a model's bytes for each byte that fetching its manifest is worth; a quarter is hashes


@dataclass
class _ManifestRequest:
    """A manifest that was asked for, to learn what fresh segments would cost."""

    peer: str
    deadline: float
    newest_offer: tuple[Seal, int] | None  # when asking for the origin: the newest version, and its cost
    asks_pin: bool
    least: Position  # what an honest answer reaches


class DownloadPlanner:
    """Chooses which patches to fetch, when the store commits one, and when to skip ahead instead.

    Each `plan` tells `ChunkExchange` which patches are wanted. If segments may be cheaper, a skip goes like this:

        asking       `GetManifest` has gone to one neighbour. Silence ends the request, and another is asked.
        estimating   The manifest came, and the store has an `EstimateFetch`. The request has no deadline now.
        assembling   Segments won, and the store has an `Assemble`. Once that settles, `SegmentFetcher` takes over.

    A node with a base model may go back to asking once, for the origin's manifest, which the base may match better.
    It owns the manifest request, the `LagDetector` and the `Pinning`. `Swarm` calls it, and so does `MirrorFallback`.
    """

    def __init__(
        self,
        state: SwarmState,
        history: SealHistory,
        chunks: ChunkExchange,
        has_base: bool,
        is_halted: Callable[[], bool],
    ) -> None:
        self._state = state
        self._history = history
        self._chunks = chunks
        self._has_base = has_base
        self._is_halted = is_halted
        self._is_busy = False  # a `Commit` or an `Assemble` has not settled
        self._request: _ManifestRequest | None = None
        self._manifest_seconds = _FIRST_MANIFEST_SECONDS
        self._last_skip_cost = 0
        self._bad_attempt: bytes | None = None
        self._paused_until = 0.0
        self._ask_seals_at = 0.0
        self._ask_manifest_at = 0.0
        self._reachable_at = state.now  # when the next patch last seemed within reach
        self._unneeded_at = state.now  # when a manifest last seemed needless
        self._overdue: dict[str, _ManifestRequest] = {}  # by peer; a late answer still counts
        self._failures = DeliveryFailures()  # for requests that came to nothing
        self._lag = LagDetector()
        self._pinning = Pinning(state)
        self._selecting: PatchTransfer | None = None
        self._last_held = NOTHING
        self._skipping_to = NOTHING
        self.last_skip: Skip | None = None

    @property
    def shortfall(self) -> Shortfall | None:
        """Set while this node is slower than the patch rate."""
        return self._lag.shortfall

    @property
    def is_working(self) -> bool:
        """Whether the store has a job that the next step waits for."""
        return self._is_busy or (self._request is not None and self._request.deadline == math.inf)

    @property
    def may_assemble(self) -> bool:
        return not self.is_working and not self._is_halted() and self._state.now >= self._paused_until

    @property
    def unusable_patches(self) -> list[Seal]:
        """The next patch, if it has come whole and its version must come as segments all the same."""
        line = self._history.line_from(self._state.store.tip, 1)
        return [seal for seal in line if seal.attempt == self._bad_attempt]

    def plan(self) -> None:
        """Decides anew what to fetch. Call it after anything that may change the answer."""
        state = self._state
        state.is_halted = self._is_halted()
        if not state.holds_weights:
            return
        if state.own_transfer is not None or state.share_name == OWNER:  # an owner follows nobody
            self._chunks.want([] if state.own_transfer is None else [state.own_transfer])
            return
        self._review_lag()
        if state.now < self._paused_until:
            return
        if state.is_halted or state.pin is not None:
            self._reachable_at = state.now
            self._want_nothing()
            return
        if self._request is not None and state.now > self._request.deadline:
            self._give_up_waiting(self._request)
        line = self._line()
        if self._request is None and not self._is_busy and state.now >= self._ask_manifest_at:
            self._consider_skipping(line)
        # A first request takes about a round trip, and whatever was fetched meanwhile might be wasted.
        is_first = self._manifest_seconds == _FIRST_MANIFEST_SECONDS
        is_waiting = self._request is not None and is_first and not self._failures.of(self._request.peer)
        is_waiting = is_waiting and not self._is_stalled  # a patch that is wanted anew would get its whole time again
        is_following = (line[-1].position if line else state.tip) >= self._history.head_position
        is_free = len(line) < _PATCHES_AT_ONCE and not self._needs_manifest and state.download_limit.rate is None
        state.takes_pushes = is_following and is_free and not is_waiting and not state.is_trainers
        self._chunks.want([] if is_waiting else self._transfers_along(line))
        self._ask_seals(line)
        self.advance()

    def advance(self) -> None:
        """Gives the store whatever it can now do with the next patch."""
        state = self._state
        wanted = self._chunks.wanted
        if (
            self._is_busy
            or not wanted
            or state.own_transfer is not None
            or not follows(wanted[0].header, state.store.tip)
        ):
            return
        transfer = wanted[0]
        if not transfer.is_selected:
            self._ask_for_share(transfer)
            return
        if transfer.seal is not None and transfer.is_complete:
            self._is_busy = True
            state.actions.append(Commit(transfer.seal, tuple(transfer.parts)))
            return
        while transfer.parts_decoded < transfer.leading_parts:
            part = transfer.parts[transfer.parts_decoded]
            if bits_of(part.chunks) & transfer.needed:
                break
            transfer.parts_decoded += 1
            state.actions.append(Decode(part))

    def _ask_for_share(self, transfer: PatchTransfer) -> None:
        """Has the store read a new table as soon as it is here, since only that says which frames to fetch."""
        has_table = transfer.leading_parts and not bits_of(transfer.parts[0].chunks) & transfer.needed
        if has_table and transfer is not self._selecting and isinstance(transfer.header, IndexedHeader):
            self._selecting = transfer
            self._state.actions.append(Select(transfer.header))

    def handle_store_state(self) -> None:
        """Notes the end of a skip, for `last_skip`."""
        held = self._state.store.held
        if NOTHING < self._skipping_to <= held:
            if self._last_held != NOTHING and held.version > self._last_held.version + 1:
                self.last_skip = Skip(self._last_held, held)
            self._skipping_to = NOTHING
        self._last_held = max(self._last_held, held)  # a node too small for two versions holds none in between

    def handle_settled(self, event: Settled) -> None:
        self._is_busy = False
        self._reachable_at = self._state.now
        pin = self._state.pin
        if pin and pin.seal.attempt == event.attempt and event.outcome is not Outcome.DONE:
            self._pinning.give_up()
        if event.outcome is Outcome.BAD:
            self._bad_attempt = event.attempt
            self._chunks.drop(event.attempt)
        elif event.outcome is Outcome.RETRY:
            self.pause()

    def pause(self) -> None:
        """Fetches nothing for a while, after a fault on this host."""
        self._paused_until = self._state.now + _RETRY_SECONDS
        self._want_nothing()

    def handle_manifest(self, neighbour: Neighbour, seal: Seal, manifest: bytes) -> None:
        """Has the store estimate a manifest that was asked for, even if it comes late."""
        request = self._request
        if request is None or request.deadline == math.inf:
            return
        if request.peer != neighbour.peer:
            request = self._overdue.get(neighbour.peer) if request.newest_offer is None else None
        if request is not None:
            self._request = request
            self._overdue = {}
            request.deadline = math.inf
            self._manifest_seconds = _FIRST_MANIFEST_SECONDS
            self._state.actions.append(EstimateFetch(neighbour.peer, seal, manifest))

    def handle_estimated(self, event: FetchEstimated) -> None:
        """Chooses between patches and segments, now that the cost of the segments is known."""
        state = self._state
        request = self._request
        seal = event.seal
        cost = event.cost
        assert request is not None  # an estimate under way has no deadline
        if seal.position < request.least:
            self._failures.add(request.peer)
        elif request.newest_offer is None:
            self._failures.clear(request.peer)
        goal = seal if request.newest_offer is None else request.newest_offer[0]
        is_void = self._is_halted() or not self._history.counts(goal)
        if is_void:
            request.newest_offer = None
        if cost is None or seal.position <= state.tip or is_void:
            self._end_request()
            if cost is None:
                raise PeerFault("it sent a manifest that does not match its seal")
        elif request.newest_offer is not None:
            newest, newest_cost = request.newest_offer
            by_origin = cost + newest.total_bytes - seal.total_bytes
            is_origin_cheaper = seal.position < newest.position and by_origin < newest_cost
            self._assemble(seal if is_origin_cheaper else newest, newest.position)
        elif request.asks_pin and (self._needs_pin or cost < self._cost_by_patches(seal, self._line())):
            self._pinning.begin(request.peer, seal, 0.0 if self.shortfall is None else self.shortfall.received)
            self._assemble(seal, seal.position)
        elif self._is_on_base and cost and seal.header.parent != NOTHING and (holders := self._origin_holders()):
            self._ask_manifest(holders, newest_offer=(seal, cost))
        elif cost < self._cost_by_patches(seal, self._line()):
            self._assemble(seal, seal.position)
        else:
            self._last_skip_cost = cost
            self._end_request()

    def handle_mirrored_snapshot(self, event: MirroredSnapshot) -> None:
        if self.may_assemble and self._history.counts(event.seal):
            self._state.pin = None
            self._assemble(event.seal, event.ready_at, event.manifest)

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        """Ends a request to it. A pin stays, so that a moment's break does not undo hours of download."""
        self._overdue.pop(neighbour.peer, None)
        if self._request is not None and self._request.peer == neighbour.peer and self._request.deadline < math.inf:
            self._failures.add(neighbour.peer)
            self._end_request()

    @property
    def _is_stalled(self) -> bool:
        """Whether the next patch has stood still for as long as any may."""
        wanted = self._chunks.wanted
        return bool(wanted) and self._state.now >= wanted[0].progress_at + _STALLED_SECONDS

    @property
    def _is_on_base(self) -> bool:
        """Whether it has a base model and no version. It then needs a manifest first: it may hold most segments."""
        return self._has_base and self._state.store.tip is None

    @property
    def _needs_manifest(self) -> bool:
        """Whether it starts from no patch. A partial node's first version, too, is cheaper as segments."""
        return self._is_on_base or (self._state.is_partial and self._state.store.tip is None)

    @property
    def _may_ask_pin(self) -> bool:
        if self.shortfall is None or not self._pinning.may_ask:
            return False
        return any(self._have_share([neighbour]) for neighbour in self._state.neighbours.values())

    def _have_share(self, neighbours: list[Neighbour]) -> bool:
        """Whether these neighbours hold, between them, all that this node wants."""
        store = self._state.store
        wanted = (1 << store.segments) - 1 if store.share is None else store.share.wanted.bits
        return offers_all(self._state, neighbours, -1 if store.tip is None else wanted)

    def _could_finish_skip(self, ahead: list[Neighbour]) -> bool:
        """A skip gives up the log, and perhaps the held weights. While an owner is gone, it might never end."""
        store = self._state.store
        has_other_table = any(it.holdings.table not in (b"", store.table) for it in ahead)
        is_reachable = any(it.status.reaches_all for it in ahead)
        return store.held == NOTHING or is_reachable or has_other_table or self._have_share(ahead)

    def _share_of(self, seal: Seal) -> float:
        """How much of a patch like this one the node fetches."""
        return self._state.share_of_segments if seal.is_indexed else 1.0

    @property
    def _needs_pin(self) -> bool:
        """Whether it is slow and lacks segments. Those would come from versions that its patches never reach."""
        return self._may_ask_pin and self._state.store.held < self._state.tip

    def _review_lag(self) -> None:
        state = self._state
        head = self._history.head
        if head is None or state.store.held >= head.position or self._is_halted():
            self._lag.reset()
        else:
            self._lag.observe(state.now, head, state.counters.useful_bytes, self._share_of(head))
        self._pinning.review()
        if state.pin is not None and (self._is_halted() or not self._history.counts(state.pin.seal)):
            state.pin = None

    def _want_nothing(self) -> None:
        self._state.takes_pushes = False
        self._chunks.want([])

    def _line(self) -> list[Seal]:
        """The next few seals whose patches could be applied."""
        line = [] if self._needs_manifest else self._history.line_from(self._state.store.tip, _PATCHES_AT_ONCE)
        return [] if line and line[0].attempt == self._bad_attempt else line

    def _transfers_along(self, line: list[Seal]) -> list[PatchTransfer]:
        """The line's patches, and after them the one that the trainer is still encoding."""
        transfers = []
        for seal in line:
            transfers.append(self._chunks.transfer_for(seal.header))
            transfers[-1].seal = seal
        if len(line) < _PATCHES_AT_ONCE and not self._needs_manifest:
            last = line[-1] if line else self._state.store.tip
            unsealed = [
                transfer
                for transfer in self._chunks.transfers.values()
                if transfer.seal is None and follows(transfer.header, last)
            ]
            if unsealed:  # more than one means that a trainer died on the earlier ones
                transfers.append(max(unsealed, key=lambda transfer: transfer.header.position))
        return [transfer for transfer in transfers if not transfer.is_own]

    def _consider_skipping(self, line: list[Seal]) -> None:
        """Asks a neighbour that is ahead for its manifest, if segments may be cheaper than patches."""
        state = self._state
        ahead = [it for it in state.neighbours.values() if it.status.held > state.tip]
        ahead = [it for it in ahead if not self._history.is_superseded(it.status.held)]
        if not ahead or not self._is_worth_a_manifest(line) or not self._could_finish_skip(ahead):
            self._unneeded_at = state.now
        elif not min(map(self._distrust, ahead)) or state.now > self._unneeded_at + _GRACE_SECONDS:
            self._ask_manifest(ahead, newest_offer=None)

    def _is_worth_a_manifest(self, line: list[Seal]) -> bool:
        head = self._history.head
        if head is None or head.position <= self._state.tip:
            return False
        cost = self._cost_by_patches(head, line)
        if cost == math.inf or self._needs_pin:
            return True
        if head.header.parent == self._state.tip or self._state.store.tip is None:
            return False  # a patch is never larger than the segments that it touches
        return cost > max(self._last_skip_cost, head.header.model_bytes // _MANIFEST_SHARE)

    def _cost_by_patches(self, goal: Seal, line: list[Seal]) -> float:
        """The bytes of patches that are left to fetch. Infinite if patches cannot get there."""
        tip = self._state.store.tip
        if not self._can_get_next_patch(line) or (tip is not None and goal.total_bytes < tip.total_bytes):
            return math.inf
        here = sum(transfer.bytes_here for transfer in self._chunks.transfers.values())
        return (goal.total_bytes - (0 if tip is None else tip.total_bytes)) * self._share_of(goal) - here

    def _can_get_next_patch(self, line: list[Seal]) -> bool:
        state = self._state
        neighbours = state.neighbours.values()
        transfer = line and self._chunks.transfers.get(line[0].attempt)
        is_logged = any(neighbour.status.can_continue(state.tip) for neighbour in neighbours)
        if not line:
            tip = state.store.tip
            is_known_bad = self._history.line_from(tip, 1) != []
            can_ask = tip is not None and is_logged and not is_known_bad and not self._history.is_dead_end(tip)
            return can_ask and state.now < self._reachable_at + _SOURCELESS_SECONDS
        if not transfer or not transfer.parts:
            return is_logged and (not transfer or state.now < transfer.progress_at + _SOURCELESS_SECONDS)
        if transfer.is_own or transfer.is_complete:
            return True
        patience = _STALLED_SECONDS if self._chunks.has_source(transfer) else _SOURCELESS_SECONDS
        return state.now < transfer.progress_at + patience

    def _ask_seals(self, line: list[Seal]) -> None:
        """Asks for the seals between the end of the line and the head, if some are missing."""
        state = self._state
        last = line[-1].position if line else state.tip
        holders = [neighbour for neighbour in state.neighbours.values() if neighbour.status.can_continue(last)]
        if line or not holders:
            self._reachable_at = state.now
        has_gap = len(line) < _PATCHES_AT_ONCE and NOTHING < last < self._history.head_position
        if has_gap and holders and state.now >= self._ask_seals_at:
            self._ask_seals_at = state.now + _ASK_SEALS_SECONDS
            state.send(state.random.choice(holders).peer, GetSeals(last))

    def _origin_holders(self) -> list[Neighbour]:
        return [neighbour for neighbour in self._state.neighbours.values() if neighbour.status.has_origin]

    def _distrust(self, neighbour: Neighbour) -> int:
        return self._failures.of(neighbour.peer) + (self._pinning.distrust(neighbour) if self._may_ask_pin else 0)

    def _ask_manifest(self, candidates: list[Neighbour], newest_offer: tuple[Seal, int] | None) -> None:
        state = self._state
        could_pin = [it for it in candidates if self._have_share([it])]
        asks_pin = newest_offer is None and self._may_ask_pin and bool(could_pin)
        candidates = could_pin if asks_pin else candidates
        lowest = min(map(self._distrust, candidates))
        neighbour = state.random.choice([it for it in candidates if self._distrust(it) == lowest])
        after_tip = state.tip._replace(version=state.tip.version + 1)  # a pin may be an older one that is shared
        if newest_offer is not None:
            least = NOTHING
        elif asks_pin:
            least = after_tip
        else:
            least = neighbour.status.held
        self._request = _ManifestRequest(
            neighbour.peer, state.now + self._manifest_seconds, newest_offer, asks_pin, least
        )
        state.send(neighbour.peer, GetManifest(newest_offer is not None, state.tip if asks_pin else None))

    def _give_up_waiting(self, request: _ManifestRequest) -> None:
        self._failures.add(request.peer)
        self._manifest_seconds = min(self._manifest_seconds + _MORE_MANIFEST_SECONDS, _MAX_MANIFEST_SECONDS)
        self._end_request()
        if request.newest_offer is None:
            self._overdue[request.peer] = request
            self._ask_manifest_at = self._state.now

    def _end_request(self) -> None:
        request = self._request
        self._request = None
        self._ask_manifest_at = self._state.now + _BETWEEN_REQUESTS_SECONDS
        if request is not None and request.newest_offer is not None:
            self._assemble(request.newest_offer[0], request.newest_offer[0].position)

    def _assemble(self, seal: Seal, ready_at: Position, manifest: bytes | None = None) -> None:
        self._request = None
        self._is_busy = True
        self._last_skip_cost = 0
        self._skipping_to = seal.position
        self._unneeded_at = self._state.now
        self._state.actions.append(Assemble(seal, ready_at, manifest))
