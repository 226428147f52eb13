"""Measuring what a path between two hosts really does."""

import itertools
import select
import socket
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from simulations.netlab.addresses import IpVersion
from simulations.netlab.host import Host

_SO_RCVBUFFORCE = 33
_STAMP = struct.Struct("qd")  # a datagram's number, and when it was sent
_DATAGRAM_BYTES = 1452  # fills a packet over IPv6
_QUIET_SECONDS = 0.5
_CONNECT_SECONDS = 30
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class Datagrams:
    """What became of a series of UDP datagrams: the share lost, how many came out of order, and each one's delay."""

    loss: float
    reordered: int
    delays_ms: list[float]  # one way


def send_datagrams(sender: Host, receiver: Host, count: int, per_second: float, version: IpVersion = 4) -> Datagrams:
    with sender.socket(version, socket.SOCK_DGRAM) as out, receiver.socket(version, socket.SOCK_DGRAM) as inbox:
        inbox.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)  # or the probe itself would lose some
        inbox.bind(("", 0))
        target = receiver.addresses[version], inbox.getsockname()[1]
        numbers = []
        delays = []

        def receive_for(seconds: float) -> bool:
            if has_come := bool(select.select([inbox], [], [], max(seconds, 0))[0]):
                number, sent_at = _STAMP.unpack_from(inbox.recv(_DATAGRAM_BYTES))
                numbers.append(number)
                delays.append((time.monotonic() - sent_at) * 1e3)
            return has_come

        start = time.monotonic()
        for number in range(count):
            while receive_for(start + number / per_second - time.monotonic()):
                pass
            out.sendto(_STAMP.pack(number, time.monotonic()).ljust(_DATAGRAM_BYTES), target)
        while receive_for(_QUIET_SECONDS + sender.link.delay_ms / 1e3):
            pass
    reordered = sum(later < earlier for earlier, later in itertools.pairwise(numbers))
    return Datagrams(1 - len(numbers) / count, reordered, delays)


@contextmanager
def tcp_connection(client: Host, server: Host) -> Iterator[tuple[socket.socket, socket.socket]]:
    """The client's end and the server's."""
    version = min(server.addresses)
    with server.socket(version) as listener, client.socket(version) as near:
        listener.bind(("", 0))
        listener.listen()
        listener.settimeout(_CONNECT_SECONDS)
        near.settimeout(_CONNECT_SECONDS)
        near.connect((server.address, listener.getsockname()[1]))
        with listener.accept()[0] as far:
            far.settimeout(_CONNECT_SECONDS)
            yield near, far


def congestion_control(connection: socket.socket) -> str:
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()


def tcp_mbit(sending: socket.socket, receiving: socket.socket, seconds: float, warm_up_seconds: float = 0.0) -> float:
    """The payload that a connection delivers, after the warm-up. It cannot send afterwards."""

    def flood() -> None:
        block = bytes(_BLOCK_BYTES)
        with suppress(BrokenPipeError):
            while True:
                sending.sendall(block)

    def drain(duration: float) -> float:
        start = time.monotonic()
        received = 0
        block = bytearray(_BLOCK_BYTES)
        while time.monotonic() - start < duration:
            received += receiving.recv_into(block)
        return received * 8e-6 / (time.monotonic() - start)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(flood)
        try:
            if warm_up_seconds:
                drain(warm_up_seconds)
            return drain(seconds)
        finally:
            sending.shutdown(socket.SHUT_WR)
