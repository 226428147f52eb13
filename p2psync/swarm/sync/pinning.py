"""A slow node's side of a pin: whom to ask for one, and when to give it up."""

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.protocol.records import Seal
from p2psync.swarm.state.delivery_failures import DeliveryFailures
from p2psync.swarm.state.swarm_state import Neighbour, Pin, SwarmState
from p2psync.throttling import Backoff

_MISSES_TO_GIVE_UP = 3  # fewer may be answers to requests from before the pin
_LEAST_PERIOD_SECONDS = 20.0
_MAX_PERIOD_SECONDS = 600.0
_SEGMENTS_PER_PERIOD = 4
_LEAST_SHARE = 1 / 8  # of the rate that the node had before the pin
_MAX_BACKOFF = 64.0


class Pinning:
    """Watches the pin in `SwarmState`, and gives it up if the neighbour does not deliver.

    Each pin in a row that fails doubles the pause before the next, and the time that the next has to deliver.
    Only `DownloadPlanner` calls it.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._failures = DeliveryFailures()
        self._backoff = Backoff(1.0, _MAX_BACKOFF)  # the seconds of the pause, and the factor on the period
        self._ask_at = 0.0
        self._period = 0.0
        self._due_at = 0.0
        self._due_bytes = 0.0
        self._received = 0

    @property
    def may_ask(self) -> bool:
        return self._state.now >= self._ask_at

    def distrust(self, neighbour: Neighbour) -> int:
        """Counts the reasons not to ask it. One that is itself skipping ahead no longer has its version on disk."""
        return self._failures.of(neighbour.peer) + (neighbour.status.held < neighbour.status.tip)

    def begin(self, peer: str, seal: Seal, bytes_per_second: float) -> None:
        self._state.pin = Pin(peer, seal)
        expected = _SEGMENTS_PER_PERIOD * min(SEGMENT_BYTES, seal.header.model_bytes // 16)
        period = max(expected / bytes_per_second if bytes_per_second else 0.0, _LEAST_PERIOD_SECONDS)
        self._period = min(period * self._backoff.delay, _MAX_PERIOD_SECONDS)
        self._due_bytes = _LEAST_SHARE * bytes_per_second * self._period / self._backoff.delay
        self._start_period()

    def review(self) -> None:
        """Ends a pin whose version is whole, and gives up one that has brought too little in its period."""
        state = self._state
        pin = self._state.pin
        if pin is None:
            return
        if state.store.held >= pin.seal.position or state.tip > pin.seal.position:
            state.pin = None
            self._backoff.reset()
            self._failures.clear(pin.peer)
        elif state.tip < pin.seal.position:  # the store is still gathering what it has at hand
            self._start_period()
        elif pin.misses >= _MISSES_TO_GIVE_UP:
            self.give_up()
        elif state.now >= self._due_at:
            if state.counters.useful_bytes - self._received <= self._due_bytes:
                self.give_up()
            self._start_period()

    def give_up(self) -> None:
        """Ends the pin. The segments that came stay, and patches can still roll them forward."""
        state = self._state
        if state.pin is not None:
            self._failures.add(state.pin.peer)
            state.pin = None
            self._ask_at = state.now + self._backoff.fail()

    def _start_period(self) -> None:
        self._due_at = self._state.now + self._period
        self._received = self._state.counters.useful_bytes
