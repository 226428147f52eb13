"""A host's two links, and one direction of a TCP connection across them.

Data moves in bursts, not packets. A burst waits in the sender's uplink queue, travels, waits in the receiver's
downlink queue, and is acknowledged. Loss costs what it costs TCP: a round trip or a timeout, and a smaller window.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from p2psync.simulator.clock import Clock
from p2psync.simulator.congestion import MSS, Cubic

PACKET_OVERHEAD = 66  # Ethernet, IP and TCP headers, which is also all that an acknowledgement is

_FRAME_OVERHEAD = 30  # of yamux and Noise
_MIN_TIMEOUT = 0.2
_MAX_RETRIES = 12
_MIN_BURST = 32 << 10


@dataclass(slots=True)
class LinkQueue:
    """A first-in, first-out queue in front of a link."""

    rate: float  # bytes a second
    free_at: float = 0.0

    def carry(self, size: float, now: float) -> float:
        """Queues `size` bytes, and returns when the last of them is through."""
        self.free_at = (self.free_at if self.free_at > now else now) + size / self.rate
        return self.free_at


@dataclass(slots=True)
class HostLinks:
    """A host's uplink and downlink, which all its connections share."""

    up: LinkQueue
    down: LinkQueue
    buffer: float  # seconds of queue, past which a link drops packets
    is_gone: bool = False
    cut: tuple[float, float] = (math.inf, math.inf)  # from when to when it only reaches hosts with the same cut
    delivered_from: int = 0  # bytes of whole messages, counted apart from the queues to audit them
    delivered_to: int = 0

    def cut_off_until(self, other: "HostLinks", now: float) -> float | None:
        """When the two hosts will reach each other again. None if they do now."""
        if self.cut == other.cut:
            return None
        return max((end for start, end in (self.cut, other.cut) if start <= now < end), default=None)


class Route(NamedTuple):
    """The path from one host to another."""

    rtt: float
    jitter: float
    loss: float
    slow_start_after_idle: bool
    shared: tuple[LinkQueue, ...] = ()  # the links of regions that lie on the way


@dataclass(slots=True)
class _Bulk:
    """A chunk or segment that waits for the congestion window."""

    size: int
    unsent: int
    payload: Any
    on_left: Callable[[], None] | None


class Pipe:
    """One direction of a TCP connection. It owns the congestion window and the data that waits for it.

    A `ConnectionEnd` writes to it. `deliver` gets each payload, in the order in which its last byte was sent.
    """

    def __init__(
        self,
        clock: Clock,
        random: Random,
        sender: HostLinks,
        receiver: HostLinks,
        route: Route,
        deliver: Callable[[Any], None],
    ) -> None:
        self._clock = clock
        self._random = random
        self._sender = sender
        self._receiver = receiver
        self._route = route
        self._deliver = deliver
        self._one_way = route.rtt / 2
        self._timeout = route.rtt + _MIN_TIMEOUT
        narrowest = min(queue.rate for queue in (sender.up, *route.shared, receiver.down))
        self._burst = max(int(narrowest * route.rtt / 5), _MIN_BURST)
        self._cubic = Cubic()
        self._bulk: deque[_Bulk] = deque()
        self._urgent: list[tuple[int, Any]] = []
        self._acks: deque[tuple[float, int, float, int]] = deque()  # when, bytes, when sent, and how it fared
        self._in_flight = 0
        self._most_in_flight = 0
        self._arrives_at = 0.0
        self._delivers_at = 0.0
        self._sent_at = 0.0
        self._is_waking = False

    def send_urgent(self, size: int, payload: Any) -> None:
        """Sends a control message. It overtakes waiting bulk data, but must wait for the window too."""
        if self._bulk:
            self._urgent.append((size, payload))
        else:
            self._transmit(size, size, payload, is_bulk=False)

    def send_bulk(self, size: int, payload: Any, on_left: Callable[[], None] | None = None) -> None:
        """Queues data behind the window. `on_left` is called once its last byte has been sent."""
        now = self._clock.now
        if not self._bulk:
            self._take_acks()
            idle = now - self._sent_at
            if not self._in_flight and idle > self._timeout and self._route.slow_start_after_idle:
                self._cubic.decay(int(idle / self._timeout), idle)
                self._most_in_flight = 0
        self._bulk.append(_Bulk(size, size, payload, on_left))
        self._pump()

    def abandon(self) -> None:
        """Drops the bulk data that has not left."""
        self._bulk.clear()
        self._flush_urgent()

    def _pump(self) -> None:
        self._take_acks()
        window = int(self._cubic.window)
        while self._bulk:
            item = self._bulk[0]
            free = window - self._in_flight
            if free > 0:
                self._flush_urgent()
            size = min(item.unsent, self._burst)
            if free < size:
                if free < window // 3:
                    break  # or the window would crumble into ever more, ever smaller bursts
                size = free // MSS * MSS or free
            item.unsent -= size
            self._in_flight += size
            self._sent_at = self._clock.now
            self._most_in_flight = max(self._most_in_flight, self._in_flight)
            self._transmit(size, item.size, None if item.unsent else item.payload, is_bulk=True)
            if not item.unsent:
                self._bulk.popleft()
                if item.on_left is not None:
                    self._clock.at(self._clock.now, item.on_left)
        self._wake_for_next_ack()

    def _flush_urgent(self) -> None:
        if self._urgent:
            urgent = self._urgent
            self._urgent = []
            for size, payload in urgent:
                self._transmit(size, size, payload, is_bulk=False)

    def _wake_for_next_ack(self) -> None:
        if self._bulk and self._acks and not self._is_waking:
            self._is_waking = True
            self._clock.at(max(self._acks[0][0], self._clock.now), self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        if not self._sender.is_gone:
            self._pump()

    def _take_acks(self) -> None:
        acks = self._acks
        cubic = self._cubic
        while acks and acks[0][0] <= self._clock.now:
            at, size, sent_at, losses = acks.popleft()
            if losses:
                cubic.cut(sent_at, at, is_timeout=losses > 1)
            elif cubic.window < 2 * self._most_in_flight:  # a window that is not used does not grow
                cubic.grow(size, at)
            self._in_flight -= size

    def _transmit(self, size: int, whole_size: int, payload: Any, is_bulk: bool) -> None:
        """Puts one burst on the sender's uplink. Only a message's last burst carries its payload."""
        now = self._clock.now
        route = self._route
        up = self._sender.up
        packets = (size + _FRAME_OVERHEAD + MSS - 1) // MSS
        wire = size + _FRAME_OVERHEAD + packets * PACKET_OVERHEAD
        # 1 stands for a loss that the next packets reveal, and each step above that for a timeout.
        losses = int(is_bulk and up.free_at - now > self._sender.buffer)
        if route.loss:
            lost = self._count_lost(packets)
            wire += lost * wire // packets
            losses = max(losses, self._recovery(lost, is_bulk))
        first_bit = (up.free_at if up.free_at > now else now) + self._one_way
        left_at = up.carry(wire, now)
        for queue in route.shared:
            losses = losses or int(is_bulk and queue.free_at - now > self._sender.buffer)
            left_at = max(left_at, queue.carry(wire, now))
        arrival = left_at + self._one_way
        if route.jitter:
            arrival += self._random.random() * route.jitter
        if arrival > self._arrives_at:  # jitter does not reorder a connection
            self._arrives_at = arrival
        acked = size if is_bulk else 0
        self._clock.at(self._arrives_at, self._arrive, wire, first_bit, acked, now, losses, whole_size, payload)

    def _count_lost(self, packets: int) -> int:
        if self._route.loss >= 1:
            return packets
        lost = 0
        per_packet = math.log1p(-self._route.loss)
        while True:
            delivered = int(math.log1p(-self._random.random()) / per_packet)  # in a row, before the next loss
            packets -= delivered + 1
            if packets < 0:
                return lost
            lost += 1

    def _recovery(self, lost: int, is_bulk: bool) -> int:
        """Rates a loss as `_transmit` counts them. Packets that are sent again may be lost again."""
        if not lost:
            return 0
        losses = 1 if is_bulk and self._in_flight > (lost + 1) * MSS else 2
        while losses <= _MAX_RETRIES and (lost := self._count_lost(lost)):
            losses += 1
        return losses

    def _arrive(
        self, wire: int, first_bit: float, acked: int, sent_at: float, losses: int, whole_size: int, payload: Any
    ) -> None:
        """Passes one burst through the receiver's downlink, and plans its acknowledgement and delivery."""
        now = self._clock.now
        receiver = self._receiver
        sender = self._sender
        if receiver.is_gone or self._delivers_at == math.inf:
            return
        down = receiver.down
        if acked and down.free_at - now > receiver.buffer:
            losses = losses or 1
        # The downlink takes the burst while the uplink is still sending it.
        start = now - wire / down.rate
        here_at = max(down.carry(wire, first_bit if first_bit > start else start), now)
        acks = PACKET_OVERHEAD * ((wire // (MSS + PACKET_OVERHEAD)) // 2 + 1)
        acked_at = receiver.up.carry(acks, now)
        sender.down.free_at += acks / sender.down.rate
        if losses:
            here_at += self._route.rtt if losses == 1 else self._timeout * (2 ** (losses - 1) - 1)
        if sender.cut != receiver.cut and (healed_at := sender.cut_off_until(receiver, now)) is not None:
            losses = _MAX_RETRIES + 1 if healed_at == math.inf else 2
            here_at = max(here_at, min(healed_at + (healed_at - now) / 2, 1e18) + self._timeout)  # TCP has backed off
        if losses > _MAX_RETRIES:
            self._delivers_at = math.inf
            return
        if acked:
            acked_at = max(acked_at, here_at if losses > 1 else down.free_at) + self._one_way
            self._acks.append((acked_at, acked, sent_at, losses))
            self._wake_for_next_ack()
        is_in_order = self._delivers_at < now
        if here_at > self._delivers_at:
            self._delivers_at = here_at
        if payload is None:
            return
        if is_in_order and self._delivers_at - now < 1e-9:
            self._complete(whole_size, payload)
        else:
            self._clock.at(self._delivers_at, self._complete, whole_size, payload)

    def _complete(self, size: int, payload: Any) -> None:
        self._sender.delivered_from += size
        self._receiver.delivered_to += size
        self._deliver(payload)
