"""What lies between a host and the core."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """Loss, delay and jitter strike what the host sends, so a packet between two hosts meets them once.

    Two hosts with `loss=0.01, delay_ms=50` lose 1% in each direction, and have a round trip of 100 ms.
    """

    uplink_mbit: float | None = None  # of Ethernet frames: TCP over IPv4 carries 1448 bytes in each 1514
    downlink_mbit: float | None = None
    loss: float = 0.0
    delay_ms: float = 0.0
    jitter_ms: float = 0.0  # the most that a packet's delay strays either way; packets stay in order

    def __post_init__(self) -> None:
        if not 0 <= self.loss < 1:
            raise ValueError(f"loss is a share from 0 up to 1, not {self.loss}")
        if not 0 <= self.jitter_ms <= self.delay_ms:
            raise ValueError(f"jitter must be from 0 up to the delay of {self.delay_ms} ms, not {self.jitter_ms}")


@dataclass(frozen=True)
class Nat:
    """Masquerades IPv4, and lets in nothing that nobody inside asked for."""

    forwards: tuple[tuple[int, int], ...] = ()  # pairs of a public TCP port and the host's
    keeps_ports: bool = True  # or else each connection gets a random one, and no hole can be punched
    resets: bool = False  # it answers an unasked packet with a reset, and does not just drop it
    is_double: bool = False  # a carrier's NAT of the same kind lies beyond the home's
    idle_seconds: int | None = None  # after which it forgets a connection, and does not take it up again
