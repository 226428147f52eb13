"""A process that hands each packet from a TUN device back to it later. It ends when its stdin closes.

Not every kernel has netem. VDE's wirefilter drops packets whenever it is kept off the CPU for some milliseconds,
which at 100 Mbit/s and 100 ms decides TCP's throughput. Here they wait in the device's own long queue.
"""

import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF = 0x400454CA
_IFF_TUN = 0x0001
_IFF_NO_PI = 0x1000
_MAX_PACKET_BYTES = 2048
_TICK_SECONDS = 0.0005  # waking for each packet would cost several times the CPU


def attach(device: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _IFF_TUN | _IFF_NO_PI))
    return tun


def carry(tun: int, delay: float, jitter: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        if sys.stdin in select.select([tun, sys.stdin], [], [], timeout)[0]:
            return
        now = time.monotonic()
        with suppress(BlockingIOError):
            while True:
                packet = os.read(tun, _MAX_PACKET_BYTES)
                held.append((time.monotonic() + delay + random.uniform(-jitter, jitter), packet))
        while held and held[0][0] <= now:
            os.write(tun, held.popleft()[1])
        time.sleep(_TICK_SECONDS)


if __name__ == "__main__":
    carry(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
