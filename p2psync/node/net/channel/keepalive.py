"""Notices a peer that has stopped, although its kernel still keeps the TCP connection open."""

from collections.abc import Callable

import trio

from p2psync.node.net.channel.encrypted_socket import EncryptedSocket

PING_SECONDS = 6.0
SILENCE_SECONDS = 24.0  # noticed up to PING_SECONDS later


async def wait_for_silence(socket: EncryptedSocket, ping: Callable[[], None]) -> None:
    """Pings an idle peer, and returns once nothing has come from it for `SILENCE_SECONDS`.

    Any byte is a sign of life, even part of a message. It counts rounds and not time, so that a pause of this node
    ends no connection.
    """
    silent_rounds = 0
    while silent_rounds < round(SILENCE_SECONDS / PING_SECONDS):
        read = socket.count_arrived()
        written = socket.bytes_written
        await trio.sleep(PING_SECONDS)
        silent_rounds = silent_rounds + 1 if socket.count_arrived() == read else 0
        # An end that only receives speaks up too: the sender's own ping may be stuck behind its data.
        if silent_rounds or socket.bytes_written == written:
            ping()
