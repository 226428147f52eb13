"""Pings: each neighbour's round trip, and while this node uploads, the length of its uplink's queue."""

from p2psync.protocol.messages import Ping, Pong
from p2psync.swarm.state.swarm_state import Neighbour, SwarmState

_IDLE_SECONDS = 5.0
_MIN_GAP_SECONDS = 0.04
_MOST_GAP_SECONDS = 0.25
_MAX_ROUND_TRIP = 60.0


class Prober:
    def __init__(self, context: SwarmState) -> None:
        self._context = context
        self._probe_at = 0.0

    def ping(self, neighbour: Neighbour) -> None:
        neighbour.path.pinged_at = self._context.now
        neighbour.pings.append(self._clock())
        self._context.send(neighbour.peer, Ping(self._clock()))

    def handle_ping(self, neighbour: Neighbour, ping: Ping) -> None:
        self._context.send(neighbour.peer, Pong(ping.clock, self._clock()))

    def handle_pong(self, neighbour: Neighbour, pong: Pong) -> None:
        """Each ping counts once, or a neighbour could make up all the samples that set the uplink's window."""
        context = self._context
        sent_at = pong.echo / 1e6
        if pong.echo not in neighbour.pings:
            return
        neighbour.pings.remove(pong.echo)
        if 0 <= context.now - sent_at < _MAX_ROUND_TRIP:
            queue_seconds = neighbour.path.measure(sent_at, pong.clock / 1e6, context.now)
            if context.uplink.pieces_in_flight:
                context.uplink.sample(queue_seconds, context.now)

    def ping_the_overdue(self) -> None:
        for neighbour in self._context.neighbours.values():
            if self._context.now > neighbour.path.pinged_at + _IDLE_SECONDS:
                self.ping(neighbour)

    def probe_if_due(self) -> None:
        """Best on a connection with no piece on it, or the ping would measure that connection and not the uplink."""
        context = self._context
        uplink = self._context.uplink
        if context.now < self._probe_at or not uplink.pieces_in_flight:
            return
        self._probe_at = context.now + max(
            uplink.rtt * 0.6, min(uplink.piece_seconds, _MOST_GAP_SECONDS), _MIN_GAP_SECONDS
        )
        awake = [neighbour for neighbour in context.neighbours.values() if not neighbour.is_silent]
        if awake:
            self.ping(min(awake, key=lambda it: (not has_clear_connection(it), it.path.pinged_at + 2 * it.path.rtt)))

    def _clock(self) -> int:
        return int(self._context.now * 1e6)


def has_clear_connection(neighbour: Neighbour) -> bool:
    return not neighbour.outbox.flights or neighbour.lanes < neighbour.connections
