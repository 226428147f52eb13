"""Opening parallel connections to a neighbour, for as long as they add throughput.

Loss or distance holds one TCP connection to a rate of its own, whatever the links could carry.
"""

from dataclasses import dataclass

from p2psync.protocol.addresses import parse_if_valid
from p2psync.protocol.limits import MAX_CONNECTIONS_PER_PEER
from p2psync.protocol.messages import PunchMore, Widen
from p2psync.swarm.actions import Dial, Punch
from p2psync.swarm.events import Endpoints, Origin
from p2psync.swarm.peers.pings import has_clear_connection
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState
from p2psync.throttling import TokenBucket

_TRIAL_SECONDS = 1.0
_TRIAL_ROUND_TRIPS = 16
_BUSY_SHARE = 0.7
_WORTHWHILE_GAIN = 1.25
_REST_SECONDS = 120.0
_DIAL_GAP_SECONDS = 1.0
_SPARE_PORTS = range(10_000, 32_768)  # below those that systems hand out, so seldom in use
# What holds back a connection that is both near and fast is a processor.
_NEAR_RTT = 0.005
_FAST_BYTES_PER_SECOND = 1e6


@dataclass
class _Trial:
    """A measurement of the uploads to one neighbour, over a fixed number of data connections."""

    since: float
    connections: int
    busy_seconds: float = 0.0  # summed over the connections
    sent_bytes: int = 0
    sent_pieces: int = 0


@dataclass
class _Scaling:
    """How the search for the best number of connections to one neighbour stands."""

    trial: _Trial
    earlier_connections: int = 0  # before the last increase
    earlier_rate: float = 0.0
    rest_until: float = 0.0
    dial_at: float = 0.0


class ConnectionScaler:
    """Doubles the data connections to a neighbour while they are busy, and the last increase raised the rate.

    The sender measures and decides. The end that dialled opens the connections, if need be when a `Widen` asks it to.
    Between two NATs, an end whose router keeps ports picks new ones, since only it knows how they look from outside.
    `Swarm` calls it for each piece that has left.
    """

    def __init__(self, state: SwarmState, punch_limit: TokenBucket) -> None:
        self._state = state
        self._punch_limit = punch_limit
        self._scalings: dict[str, _Scaling] = {}

    def handle_sent(self, neighbour: Neighbour, size: int, seconds: float) -> None:
        """Count a piece that kept its connection busy for `seconds`, and judge the trial if that completes it."""
        state = self._state
        scaling = self._scaling_of(neighbour)
        trial = scaling.trial
        started_at = state.now - seconds
        if trial.connections != neighbour.data_connections or not trial.sent_pieces:
            trial = _Trial(started_at, neighbour.data_connections)
            scaling.trial = trial
        trial.busy_seconds += state.now - max(started_at, trial.since)
        trial.sent_bytes += size
        trial.sent_pieces += 1
        elapsed = state.now - trial.since
        is_long_enough = elapsed >= max(_TRIAL_SECONDS, _TRIAL_ROUND_TRIPS * neighbour.round_trip.rtt)
        if is_long_enough and trial.sent_pieces >= 2 * trial.connections:
            scaling.trial = _Trial(state.now, neighbour.data_connections)
            if trial.busy_seconds >= _BUSY_SHARE * elapsed * trial.connections and state.now >= scaling.rest_until:
                self._judge(neighbour, scaling, trial.connections * trial.sent_bytes / trial.busy_seconds, trial.since)

    def handle_widen(self, neighbour: Neighbour, message: Widen) -> None:
        state = self._state
        scaling = self._scaling_of(neighbour)
        if not _can_widen(neighbour) or state.now < scaling.dial_at:
            return
        scaling.dial_at = state.now + _dial_gap(neighbour)
        more = min(message.connections, MAX_CONNECTIONS_PER_PEER) - neighbour.connections
        if more <= 0 or not neighbour.limits.extra_dials.take(state.now, more):
            return
        if neighbour.dialled is not None:
            state.actions += [Dial(neighbour.dialled)] * more
            return
        if not self._punch_limit.take(state.now, more):
            return
        first = _punched(neighbour)[0]
        ports = state.random.sample(_SPARE_PORTS, more)
        state.send(neighbour.peer, PunchMore(str(first.remote), ports))
        state.actions += [Punch(neighbour.peer, first.local._replace(port=port), first.remote) for port in ports]

    def handle_punch_more(self, neighbour: Neighbour, message: PunchMore) -> None:
        """The neighbour only names ports. Their host is the one that its connection comes from."""
        state = self._state
        own = parse_if_valid(message.address)
        known = next((it for it in _punched(neighbour) if it.observed == own), None)
        ports = message.ports[: max(MAX_CONNECTIONS_PER_PEER - neighbour.connections, 0)]
        limits = neighbour.limits.extra_dials, self._punch_limit
        if known is not None and all(limit.take(state.now, len(ports)) for limit in limits):
            self._scaling_of(neighbour).dial_at = state.now + _dial_gap(neighbour)
            state.actions += [Punch(neighbour.peer, known.local, known.remote._replace(port=port)) for port in ports]

    def handle_disconnected(self, neighbour: Neighbour) -> None:
        self._scalings.pop(neighbour.peer, None)

    def _scaling_of(self, neighbour: Neighbour) -> _Scaling:
        if neighbour.peer not in self._scalings:
            self._scalings[neighbour.peer] = _Scaling(_Trial(self._state.now, neighbour.data_connections))
        return self._scalings[neighbour.peer]

    def _judge(self, neighbour: Neighbour, scaling: _Scaling, rate: float, since: float) -> None:
        """Ask for more connections, unless something else limits the `rate` that was measured from `since`."""
        state = self._state
        was_queued = state.uplink.queued_at > since
        is_uplink_full = was_queued and any(map(has_clear_connection, state.neighbours.values()))
        is_near_and_fast = neighbour.round_trip.rtt < _NEAR_RTT and rate > _FAST_BYTES_PER_SECOND
        if is_uplink_full or is_near_and_fast or neighbour.connections >= MAX_CONNECTIONS_PER_PEER:
            return
        if scaling.earlier_connections < neighbour.data_connections and rate < _WORTHWHILE_GAIN * scaling.earlier_rate:
            scaling.rest_until = state.now + _REST_SECONDS
            return
        scaling.earlier_connections = neighbour.data_connections
        scaling.earlier_rate = rate
        request = Widen(min(max(4, 2 * neighbour.data_connections) + 1, MAX_CONNECTIONS_PER_PEER))  # one is for control
        if _can_widen(neighbour):
            self.handle_widen(neighbour, request)
        else:
            state.send(neighbour.peer, request)


def _dial_gap(neighbour: Neighbour) -> float:
    """Long enough for new connections to finish their handshakes."""
    return _DIAL_GAP_SECONDS + 10 * neighbour.round_trip.rtt


def _can_widen(neighbour: Neighbour) -> bool:
    """Only the end that dialled is sure to be able to again."""
    return neighbour.dialled is not None or any(it.keeps_port for it in _punched(neighbour)[:1])


def _punched(neighbour: Neighbour) -> list[Endpoints]:
    return [it for it in neighbour.endpoints if it.origin is Origin.PUNCHED]
