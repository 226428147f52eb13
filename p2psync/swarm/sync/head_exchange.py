"""The `Status` message, by which neighbours compare their heads and held versions each second."""

from collections.abc import Callable

from msgspec.structs import replace

from p2psync.protocol.messages import OWNER, Status
from p2psync.protocol.records import NOTHING
from p2psync.swarm.peers.pings import Prober
from p2psync.swarm.state.swarm_state import STATUS_SECONDS, SwarmState
from p2psync.swarm.sync.seal_history import SealHistory
from p2psync.swarm.transfer.holdings import HoldingsExchange, offers_all
from p2psync.swarm.transfer.super_seeding import SuperSeeder
from p2psync.throttling import TokenBucket

_REROUTES_PER_SECOND = 10  # that are told at once; the rest wait for the next review
_REROUTES_AT_ONCE = 64


class HeadExchange:
    """Sends this node's status to its neighbours, on each change and on a timer.

    Gossip may drop a seal, so this exchange is what makes every node hear of the head. It owns the status that was
    last sent. Only `Swarm` calls it.
    """

    def __init__(
        self,
        state: SwarmState,
        history: SealHistory,
        seeder: SuperSeeder,
        prober: Prober,
        holdings: HoldingsExchange,
        hops: Callable[[], int],
    ) -> None:
        self._holdings = holdings
        self._state = state
        self._history = history
        self._seeder = seeder
        self._prober = prober
        self._hops = hops
        self.last_sent = Status()
        self._due_at = state.now
        self._reroutes = TokenBucket(_REROUTES_PER_SECOND, _REROUTES_AT_ONCE)

    def current(self) -> Status:
        """Builds the status. The uplink and the number of neighbours are those last sent: they wait for the timer."""
        state = self._state
        history = self._history
        store = state.store
        hops = self._hops()
        return Status(
            head=history.head_position,
            held=store.held,
            tip=state.tip,
            log_after=store.log[0].header.parent if store.log else NOTHING,
            log_through=store.log[-1].position if store.log else NOTHING,
            has_origin=store.has_origin,
            hops=hops,
            takes_pushes=state.takes_pushes,
            seeding=self._seeder.position,
            uplink=self.last_sent.uplink,
            neighbours=self.last_sent.neighbours,
            head_mark=b"" if history.head is None else history.head.mark,
            is_forked=history.fork is not None,
            holdings_mark=self._holdings.mark,
            is_owner=state.share_name == OWNER,
            reaches_all=state.is_partial and self._reaches_all(hops),
        )

    def _reaches_all(self, hops: int) -> bool:
        """Whether a partial node's errands can get any segment."""
        state = self._state
        holders = [it for it in state.neighbours.values() if not it.is_silent and it.status.held != NOTHING]
        if hops:
            return any(it.status.hops < hops and (it.status.reaches_all or not it.status.is_partial) for it in holders)
        own = 0 if state.store.share is None else state.store.share.offered.bits
        return offers_all(state, holders, (1 << state.store.segments) - 1 & ~own)

    def share(self) -> None:
        """Sends the status to every neighbour, if it has changed or is due."""
        state = self._state
        status = self.current()
        if state.now >= self._due_at:
            self._due_at = state.now + STATUS_SECONDS
            self._prober.ping_the_overdue()
            # Only those that can bring it a patch: a site with one way in has few sources, however large it is.
            mates = state.site.within_border
            sources = [it for it in state.neighbours.values() if it.profile.holds_weights and it.peer not in mates]
            awake = sum(not neighbour.is_silent for neighbour in sources)
            status = replace(status, uplink=int(state.uplink.bytes_per_second), neighbours=awake)
        elif status == self.last_sent:
            return
        self.last_sent = status
        for peer in state.neighbours:
            state.send(peer, status)

    def handle_rerouted(self) -> None:
        """Shares the status after a neighbour's hops changed, within a limit, so that no flood is passed on."""
        if self._reroutes.take(self._state.now):
            self.share()
