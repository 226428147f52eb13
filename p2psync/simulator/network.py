"""Connections between simulated nodes: dialling, punching, closing, and resets."""

from itertools import count
from random import Random
from typing import Any, Protocol

from p2psync.protocol.addresses import Address
from p2psync.protocol.limits import PUNCH_SECONDS
from p2psync.simulator.clock import Clock
from p2psync.simulator.links import HostLinks, LinkQueue, Pipe, Route
from p2psync.simulator.scenario import Group, Scenario
from p2psync.swarm.actions import Punch
from p2psync.swarm.events import Connected, DialFailed, DialFault, Endpoints, Event, Origin, PunchFailed

CLOSED = "closed"  # the last payload on a pipe
PORT = 4001

_HANDSHAKE_ROUND_TRIPS = 8  # TCP, Noise, yamux, two streams and the proof of the secret
_HANDSHAKE_BYTES = 2000
_DIAL_TIMEOUT = 8.0
_EPHEMERAL_PORTS = range(32_768, 61_000)


class NetworkNode(Protocol):
    """What the network needs of a simulated node."""

    id: str
    local_host: str  # of its interface
    public_host: str  # of its router, or the same
    features: frozenset[str]
    group: Group
    links: HostLinks

    def handle(self, *happened: Event) -> None: ...

    def attach(self, end: "ConnectionEnd", connected: Connected) -> None: ...

    def receive(self, end: "ConnectionEnd", payload: Any) -> None: ...


class ConnectionEnd:
    """One node's end of a connection."""

    __slots__ = ("endpoints", "is_from_elsewhere", "is_open", "node", "peer", "pipe", "sending")
    pipe: Pipe

    def __init__(self, node: NetworkNode, peer: str, endpoints: Endpoints) -> None:
        self.node = node
        self.endpoints = endpoints
        self.peer = peer
        self.is_open = True
        self.is_from_elsewhere = False  # the other end is in another region
        self.sending: set[tuple[bytes, int]] = set()  # pieces that have not left

    def receive(self, payload: Any) -> None:
        if self.is_open and not self.node.links.is_gone:
            self.node.receive(self, payload)

    def close(self) -> None:
        self.is_open = False
        self.pipe.abandon()
        self.pipe.send_urgent(1, CLOSED)


class SimulatedNetwork:
    """Gives nodes their addresses, and opens connections between them. A `Run` makes it, and the nodes dial through it.

    A punchable NAT keeps each port as it is, and a strict one picks a new port for each connection.
    """

    def __init__(self, scenario: Scenario, clock: Clock, random: Random) -> None:
        self.scenario = scenario
        self.clock = clock
        self.random = random
        self.by_host: dict[str, NetworkNode] = {}  # by the address of the interface
        self._shared = {
            region: (LinkQueue(link.uplink), LinkQueue(link.downlink)) for region, link in scenario.shared_links.items()
        }
        self._ports = count()
        self._holes: dict[tuple[Address, Address], tuple[NetworkNode, Punch]] = {}  # by the two ends, seen from outside

    def hosts_for(self, group: Group) -> tuple[str, str]:
        """The local and the public address of the next node. They only begin alike behind a shared link."""
        number = len(self.by_host)
        is_shared = group.region in self._shared
        network = list(self._shared).index(group.region) + 1 if is_shared else 0x1000 + number
        if group.nat:
            return f"fd00:0:{network:x}::{number + 1:x}", f"2001:db8:{network:x}::ffff"
        public = f"2001:db8:{network:x}::{number + 1:x}"
        return public, public

    def dial(self, dialler: NetworkNode, address: Address) -> None:
        """Plans a `Connected` for both nodes, or a `DialFailed` for the dialler."""
        listener = self.by_host.get(address.host)
        is_open = listener is not None and (not listener.group.nat or self._are_on_one_lan(dialler, listener))
        delay = self._handshake_seconds(dialler, listener) if listener is not None and is_open else None
        if listener is None or delay is None:
            failure = DialFailed(address, DialFault.UNREACHABLE, "no answer")
            self.clock.at(self.clock.now + _DIAL_TIMEOUT, dialler.handle, failure)
            return
        local = Address("ip6", dialler.local_host, self._next_port())
        seen = local if self._are_on_one_lan(dialler, listener) else self._translated(dialler, local)
        target = address.without_peer()
        near = ConnectionEnd(dialler, listener.id, Endpoints(Origin.DIALLED, local, target, seen))
        far = ConnectionEnd(listener, dialler.id, Endpoints(Origin.ACCEPTED, target, seen, target))
        self.clock.at(self.clock.now + delay, self._connect, near, far, address)

    def punch(self, node: NetworkNode, punch: Punch) -> None:
        """Opens a hole for a while. A connection comes about if the other end opens the matching one."""
        seen = self._translated(node, punch.local)
        other, theirs = self._holes.get((punch.remote, seen), (None, None))
        delay = None if other is None else self._handshake_seconds(node, other)
        if other is None or theirs is None or delay is None:
            self._holes[seen, punch.remote] = node, punch
            self.clock.at(self.clock.now + PUNCH_SECONDS, self._close_hole, seen, punch)
            return
        del self._holes[punch.remote, seen]
        near = ConnectionEnd(node, other.id, Endpoints(Origin.PUNCHED, punch.local, punch.remote, seen))
        far = ConnectionEnd(other, node.id, Endpoints(Origin.PUNCHED, theirs.local, seen, punch.remote))
        self.clock.at(self.clock.now + delay, self._connect, near, far, None)

    def _close_hole(self, seen: Address, punch: Punch) -> None:
        node, waiting = self._holes.get((seen, punch.remote), (None, None))
        if node is not None and waiting is punch:
            del self._holes[seen, punch.remote]
            node.handle(PunchFailed(punch.peer, punch.local, punch.remote))

    def _translated(self, node: NetworkNode, local: Address) -> Address:
        port = self._next_port() if node.group.nat is True else local.port
        return Address("ip6", node.public_host, port)

    def _next_port(self) -> int:
        return _EPHEMERAL_PORTS[next(self._ports) % len(_EPHEMERAL_PORTS)]

    def _are_on_one_lan(self, one: NetworkNode, other: NetworkNode) -> bool:
        return one.group.region == other.group.region and one.group.region in self._shared

    def _handshake_seconds(self, one: NetworkNode, other: NetworkNode) -> float | None:
        """None if the handshake never ends."""
        now = self.clock.now
        route = self._route(one, other)
        delay = _HANDSHAKE_ROUND_TRIPS * route.rtt + 0.002
        for _ in range(2 * _HANDSHAKE_ROUND_TRIPS if route.loss else 0):
            while self.random.random() < route.loss and delay < 3 * _DIAL_TIMEOUT:
                delay += route.rtt + 0.3
        if one.links.cut_off_until(other.links, now) is not None or other.links.is_gone or delay >= 3 * _DIAL_TIMEOUT:
            return None
        for links in (one.links, other.links):
            delay = max(delay, links.up.carry(_HANDSHAKE_BYTES, now) - now)
        return delay

    def _route(self, sender: NetworkNode, receiver: NetworkNode) -> Route:
        """The path between two nodes has the jitter and the loss of the worse end."""
        first = sender.group
        second = receiver.group
        rtt = self.scenario.rtt_between(first, second)
        jitter = max(first.jitter, second.jitter)
        loss = max(first.loss, second.loss)
        shared = []
        if first.region != second.region:
            shared = [*self._shared.get(first.region, ())[:1], *self._shared.get(second.region, ())[1:]]
        return Route(rtt, jitter, loss, self.scenario.slow_start_after_idle, tuple(shared))

    def _connect(self, near: ConnectionEnd, far: ConnectionEnd, dialled: Address | None) -> None:
        for end, other in [(near, far), (far, near)]:
            route = self._route(end.node, other.node)
            end.is_from_elsewhere = end.node.group.region != other.node.group.region
            end.pipe = Pipe(self.clock, self.random, end.node.links, other.node.links, route, other.receive)
        for end, other, address in [(near, far, dialled), (far, near, None)]:
            features = end.node.features & other.node.features
            end.node.attach(end, Connected(end.peer, end.endpoints.remote.host, address, end.endpoints, features))
        if self.scenario.reset_every:
            lifetime = self.random.expovariate(1 / self.scenario.reset_every)
            for end in (near, far):
                self.clock.at(self.clock.now + lifetime, end.receive, CLOSED)
