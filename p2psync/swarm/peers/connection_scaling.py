"""More connections to a neighbour, for as long as they add throughput.

Loss or distance holds one TCP connection to a rate of its own, whatever the links could carry.
"""

from dataclasses import dataclass

from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER
from p2psync.protocol.messages import Widen
from p2psync.swarm.actions import Dial
from p2psync.swarm.peers.pings import has_clear_connection
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_TRIAL_SECONDS = 1.0
_TRIAL_ROUND_TRIPS = 16
_BUSY_SHARE = 0.7
_WORTHWHILE_GAIN = 1.25
_REST_SECONDS = 120.0
_DIAL_GAP_SECONDS = 1.0
_NEAR_RTT, _FAST_BYTES_PER_SECOND = 0.005, 1e6  # what holds such a connection back is a processor


@dataclass
class _Trial:
    since: float
    lanes: int
    busy_seconds: float = 0.0  # summed over the lanes
    sent_bytes: int = 0
    sent_pieces: int = 0


@dataclass
class _Width:
    trial: _Trial
    narrower: tuple[int, float] | None = None  # the lanes and the rate before the last widening
    rest_until: float = 0.0
    dial_at: float = 0.0


class ConnectionScaler:
    def __init__(self, context: SwarmState) -> None:
        self._context = context
        self._widths: dict[str, _Width] = {}

    def handle_sent(self, neighbour: Neighbour, size: int, seconds: float) -> None:
        """`seconds` is how long the piece kept its connection busy."""
        context = self._context
        width = self._width_of(neighbour)
        trial = width.trial
        started_at = context.now - seconds
        if trial.lanes != neighbour.lanes or not trial.sent_pieces:
            trial = width.trial = _Trial(started_at, neighbour.lanes)
        trial.busy_seconds += context.now - max(started_at, trial.since)
        trial.sent_bytes, trial.sent_pieces = trial.sent_bytes + size, trial.sent_pieces + 1
        elapsed = context.now - trial.since
        is_long_enough = elapsed >= max(_TRIAL_SECONDS, _TRIAL_ROUND_TRIPS * neighbour.path.rtt)
        if is_long_enough and trial.sent_pieces >= 2 * trial.lanes:
            width.trial = _Trial(context.now, neighbour.lanes)
            if trial.busy_seconds >= _BUSY_SHARE * elapsed * trial.lanes and context.now >= width.rest_until:
                self._judge(neighbour, width, trial.lanes * trial.sent_bytes / trial.busy_seconds, trial.since)

    def handle_widen(self, neighbour: Neighbour, message: Widen) -> None:
        context = self._context
        width = self._width_of(neighbour)
        if neighbour.dialled is not None and context.now >= width.dial_at:
            width.dial_at = context.now + _DIAL_GAP_SECONDS + 10 * neighbour.path.rtt
            more = min(message.connections, MAX_CONNECTIONS_PER_PEER) - neighbour.connections
            if more > 0 and neighbour.budget.extra_dials.take(context.now, more):
                context.actions += [Dial(neighbour.dialled)] * more

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        self._widths.pop(neighbour.peer, None)

    def _width_of(self, neighbour: Neighbour) -> _Width:
        if neighbour.peer not in self._widths:
            self._widths[neighbour.peer] = _Width(_Trial(self._context.now, neighbour.lanes))
        return self._widths[neighbour.peer]

    def _judge(self, neighbour: Neighbour, width: _Width, rate: float, since: float) -> None:
        context = self._context
        is_uplink_full = context.uplink.queued_at > since and any(
            map(has_clear_connection, context.neighbours.values())
        )
        is_near_and_fast = neighbour.path.rtt < _NEAR_RTT and rate > _FAST_BYTES_PER_SECOND
        if is_uplink_full or is_near_and_fast or neighbour.connections >= MAX_CONNECTIONS_PER_PEER:
            return
        lanes, earlier_rate = width.narrower or (0, 0.0)
        if lanes < neighbour.lanes and rate < _WORTHWHILE_GAIN * earlier_rate:
            width.rest_until = context.now + _REST_SECONDS
            return
        width.narrower = (neighbour.lanes, rate)
        request = Widen(min(max(4, 2 * neighbour.lanes) + 1, MAX_CONNECTIONS_PER_PEER))
        if neighbour.dialled is None:  # only the end that dialled is sure to be able to again
            context.send(neighbour.peer, request)
        else:
            self.handle_widen(neighbour, request)
