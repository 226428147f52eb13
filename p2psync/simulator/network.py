"""Connections between simulated nodes: dialling, closing, and resets."""

from random import Random
from typing import Any, Protocol

from p2psync.protocol.addresses import Address
from p2psync.simulator.clock import Clock
from p2psync.simulator.links import HostLinks, Pipe, Route
from p2psync.simulator.scenario import Group, Scenario
from p2psync.swarm.events import Connected, DialFailed, DialFault, Event

CLOSED = "closed"  # the last payload on a pipe

_HANDSHAKE_ROUND_TRIPS = 8  # TCP, Noise, yamux, two streams and the proof of the secret
_HANDSHAKE_BYTES = 2000
_DIAL_TIMEOUT = 8.0


class NetworkNode(Protocol):
    """What the network needs of a simulated node."""

    id: str
    host: str
    group: Group
    links: HostLinks

    def handle(self, *happened: Event) -> None: ...

    def attach(self, end: "ConnectionEnd", connected: Connected) -> None: ...

    def receive(self, end: "ConnectionEnd", payload: Any) -> None: ...


class ConnectionEnd:
    """One node's end of a connection."""

    __slots__ = ("is_open", "node", "peer", "pipe", "sending")
    pipe: Pipe

    def __init__(self, node: NetworkNode, peer: str) -> None:
        self.node = node
        self.peer = peer
        self.is_open = True
        self.sending: set[tuple[bytes, int]] = set()  # pieces that have not left

    def receive(self, payload: Any) -> None:
        if self.is_open and not self.node.links.is_gone:
            self.node.receive(self, payload)

    def close(self) -> None:
        self.is_open = False
        self.pipe.abandon()
        self.pipe.send_urgent(1, CLOSED)


class SimulatedNetwork:
    """Finds nodes by host, and opens connections between them. A `Run` makes it, and the nodes dial through it."""

    def __init__(self, scenario: Scenario, clock: Clock, random: Random) -> None:
        self.scenario = scenario
        self.clock = clock
        self.random = random
        self.by_host: dict[str, NetworkNode] = {}

    def dial(self, dialler: NetworkNode, address: Address) -> None:
        """Plans a `Connected` for both nodes, or a `DialFailed` for the dialler."""
        listener = self.by_host.get(address.host)
        now = self.clock.now
        if listener is None:
            self.clock.at(now + _DIAL_TIMEOUT, dialler.handle, DialFailed(address, DialFault.UNREACHABLE, "no answer"))
            return
        route = self._route(dialler, listener)
        delay = _HANDSHAKE_ROUND_TRIPS * route.rtt + 0.002
        for _ in range(2 * _HANDSHAKE_ROUND_TRIPS if route.loss else 0):
            while self.random.random() < route.loss and delay < 3 * _DIAL_TIMEOUT:
                delay += route.rtt + 0.3
        is_blocked = listener.group.nat or dialler.links.cut_off_until(listener.links, now) is not None
        if is_blocked or listener.links.is_gone or delay >= 3 * _DIAL_TIMEOUT:
            self.clock.at(now + _DIAL_TIMEOUT, dialler.handle, DialFailed(address, DialFault.UNREACHABLE, "no answer"))
            return
        for links in (dialler.links, listener.links):
            delay = max(delay, links.up.carry(_HANDSHAKE_BYTES, now) - now)
        self.clock.at(now + delay, self._connect, dialler, listener, address, route)

    def _route(self, one: NetworkNode, other: NetworkNode) -> Route:
        """The path between two nodes has the jitter and the loss of the worse end."""
        first = one.group
        second = other.group
        rtt = self.scenario.rtt_between(first, second)
        jitter = max(first.jitter, second.jitter)
        loss = max(first.loss, second.loss)
        return Route(rtt, jitter, loss, self.scenario.slow_start_after_idle)

    def _connect(self, dialler: NetworkNode, listener: NetworkNode, address: Address, route: Route) -> None:
        near = ConnectionEnd(dialler, listener.id)
        far = ConnectionEnd(listener, dialler.id)
        near.pipe = Pipe(self.clock, self.random, dialler.links, listener.links, route, far.receive)
        far.pipe = Pipe(self.clock, self.random, listener.links, dialler.links, route, near.receive)
        dialler.attach(near, Connected(listener.id, listener.host, address))
        listener.attach(far, Connected(dialler.id, dialler.host, None))
        if self.scenario.reset_every:
            lifetime = self.random.expovariate(1 / self.scenario.reset_every)
            for end in (near, far):
                self.clock.at(self.clock.now + lifetime, end.receive, CLOSED)
