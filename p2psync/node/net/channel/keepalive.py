"""Noticing a peer that has stopped, whose kernel still keeps the TCP connection open."""

from collections.abc import Callable

import trio

from p2psync.node.net.channel.wire import Wire

PING_SECONDS = 6.0
SILENCE_SECONDS = 24.0  # noticed up to PING_SECONDS later


async def wait_for_silence(wire: Wire, ping: Callable[[], None]) -> None:
    """Any byte is a sign of life, even part of a message. Rounds are counted, so a pause of this node cuts nobody."""
    silent_rounds = 0
    while silent_rounds < round(SILENCE_SECONDS / PING_SECONDS):
        read = wire.count_arrived()
        written = wire.bytes_written
        await trio.sleep(PING_SECONDS)
        silent_rounds = silent_rounds + 1 if wire.count_arrived() == read else 0
        # An end that only receives speaks up too: the sender's own ping may be stuck behind its data.
        if silent_rounds or wire.bytes_written == written:
            ping()
