"""Pings: each neighbour's round trip, and while this node uploads, the length of its uplink's queue."""

from p2psync.protocol.messages import Ping, Pong
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_IDLE_SECONDS = 5.0
_FIRST_SAMPLES = 3  # a second apart, since one that met a busy processor would put a mate outside the site
_MIN_GAP_SECONDS = 0.04
_MOST_GAP_SECONDS = 0.25
_MAX_ROUND_TRIP = 60.0


class Prober:
    """Sends and answers pings, and gives their delays to each neighbour's `RoundTrip` and to the `Uplink`.

    `Swarm` calls it. Every neighbour is pinged each few seconds, and one of them much more often during uploads.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._probe_at = 0.0

    def ping(self, neighbour: Neighbour) -> None:
        neighbour.round_trip.pinged_at = self._state.now
        neighbour.pings.append(self._clock())
        self._state.send(neighbour.peer, Ping(self._clock()))

    def handle_ping(self, neighbour: Neighbour, ping: Ping) -> None:
        self._state.send(neighbour.peer, Pong(ping.clock, self._clock()))

    def handle_pong(self, neighbour: Neighbour, pong: Pong) -> None:
        """Take a sample. Each ping counts once, or a neighbour could make up all that set the uplink's window."""
        state = self._state
        sent_at = pong.echo / 1e6
        if pong.echo not in neighbour.pings:
            return
        neighbour.pings.remove(pong.echo)
        if 0 <= state.now - sent_at < _MAX_ROUND_TRIP:
            queue_seconds = neighbour.round_trip.measure(sent_at, pong.clock / 1e6, state.now)
            if state.uplink.pieces_in_flight:
                state.uplink.sample(queue_seconds, state.now)

    def ping_the_overdue(self) -> None:
        for neighbour in self._state.neighbours.values():
            round_trip = neighbour.round_trip
            if 0 < round_trip.samples < _FIRST_SAMPLES or self._state.now > round_trip.pinged_at + _IDLE_SECONDS:
                self.ping(neighbour)

    def probe_if_due(self) -> None:
        """During uploads, ping one neighbour to measure the uplink's queue.

        It prefers a connection with no piece on it, or the ping would measure that connection and not the uplink.
        """
        state = self._state
        uplink = state.uplink
        if state.now < self._probe_at or not uplink.pieces_in_flight:
            return
        gap = max(uplink.rtt * 0.6, min(uplink.piece_seconds, _MOST_GAP_SECONDS), _MIN_GAP_SECONDS)
        self._probe_at = state.now + gap
        awake = [neighbour for neighbour in state.neighbours.values() if not neighbour.is_silent]
        if awake:
            self.ping(
                min(
                    awake,
                    key=lambda it: (not has_clear_connection(it), it.round_trip.pinged_at + 2 * it.round_trip.rtt),
                )
            )

    def _clock(self) -> int:
        return int(self._state.now * 1e6)


def has_clear_connection(neighbour: Neighbour) -> bool:
    """Whether a control message to this neighbour would wait behind no piece."""
    return not neighbour.outbox.flights or neighbour.data_connections < neighbour.connections
