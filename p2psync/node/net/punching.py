"""Opens a TCP socket through two NATs, by dialling a peer that dials back at the same time."""

import errno
import socket

import trio

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address

_MOST_RESETS = 40
_RESET_GAP_SECONDS = 0.01  # at least, between two SYNs


def share_port(tcp: trio.SocketStream | trio.socket.SocketType) -> None:
    """Lets later punches leave from this socket's port. Listeners never do, so a taken port is still an error."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


async def punch_tcp(local: Address, remote: Address) -> trio.SocketStream:
    """Connects from `local` to `remote`, or raises `NetworkError`. The caller sets the time limit.

    A router that drops an early SYN leaves the hole behind it open. One that answers with a reset closes it, so the
    next SYN follows at once: the hole is then open for all but a moment of each round trip.
    """
    for _ in range(_MOST_RESETS):
        started_at = trio.current_time()
        try:
            return await _connect(local, remote)
        except OSError as error:
            if error.errno not in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH):
                raise NetworkError(f"cannot punch from {local}: {error.strerror}") from error
        await trio.sleep_until(started_at + _RESET_GAP_SECONDS)
    raise NetworkError(f"{remote} keeps refusing")


async def _connect(local: Address, remote: Address) -> trio.SocketStream:
    tcp = trio.socket.socket(socket.AF_INET6 if local.kind == "ip6" else socket.AF_INET)
    try:
        share_port(tcp)
        await tcp.bind((local.host, local.port))
        await tcp.connect((remote.host, remote.port))
        return trio.SocketStream(tcp)
    except BaseException:
        tcp.close()
        raise
