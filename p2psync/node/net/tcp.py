"""Opens a TCP socket to an address, and puts a failure into plain words."""

import os
import socket

import trio

from p2psync.errors import NetworkError
from p2psync.protocol.addresses import Address, address_at

_NEXT_ADDRESS_SECONDS = 0.25
_FAMILIES = {"dns4": socket.AF_INET, "dns6": socket.AF_INET6}


async def open_tcp(address: Address) -> trio.SocketStream:
    """Resolves the address and connects to it, or raises `NetworkError`. The caller sets the time limit."""
    try:
        if address.kind not in _FAMILIES:
            return await trio.open_tcp_stream(address.host, address.port)
        found = await trio.socket.getaddrinfo(address.host, address.port, _FAMILIES[address.kind], socket.SOCK_STREAM)
        return await _open_first([str(entry[4][0]) for entry in found], address.port)
    except socket.gaierror as error:
        raise NetworkError(f"the name {address.host} does not resolve") from error
    except OSError as error:
        raise NetworkError(_describe(error)) from error


def endpoints_of(tcp: trio.SocketStream) -> tuple[Address, Address]:
    """The local and the remote address of a connected socket."""
    return address_at(*tcp.socket.getsockname()[:2]), address_at(*tcp.socket.getpeername()[:2])


def _describe(error: OSError) -> str:
    """The system's words for a failed connection. trio wraps the errors of its attempts in one of its own."""
    cause = error.__cause__
    if isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    number = getattr(cause or error, "errno", None)
    return os.strerror(number).lower() if number else str(error)


async def _open_first(hosts: list[str], port: int) -> trio.SocketStream:
    """Races the addresses with staggered starts, as trio does for a name, so that a dead one costs little."""
    opened: list[trio.SocketStream] = []
    errors: list[OSError] = []

    async def attempt(host: str, failed: trio.Event) -> None:
        try:
            opened.append(await trio.open_tcp_stream(host, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for host in hosts:
                failed = trio.Event()
                nursery.start_soon(attempt, host, failed)
                with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                    await failed.wait()
        if not opened:
            raise errors[0]
        return opened.pop(0)
    finally:
        for spare in opened:
            spare.socket.close()
