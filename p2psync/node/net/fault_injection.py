"""Drops, damages and delays outgoing data on purpose, to try a swarm on a bad network without root."""

from random import Random

import msgspec

from p2psync.options.node_settings import FaultSettings
from p2psync.protocol.messages import Chunk, Message, SegmentData


class FaultInjector:
    """Applies a node's `FaultSettings`, which by default do nothing, and counts the pieces that it spoils.

    A node has one. Each `Link` asks it when to send, and `Uploads` passes each piece through it.
    """

    def __init__(self, settings: FaultSettings, random: Random) -> None:
        self._settings = settings
        self._random = random
        self._uplink_free_at = 0.0
        self.dropped = 0
        self.corrupted = 0

    @property
    def holds_back(self) -> bool:
        """Whether messages must wait for `due_at` before they are sent."""
        return self._settings.uplink is not None or self._settings.delay > 0

    def due_at(self, size: int, now: float) -> float:
        """Books a message on the simulated uplink, which all links share, and returns when it would reach the peer."""
        uplink = self._settings.uplink
        self._uplink_free_at = max(self._uplink_free_at, now) + (size / uplink if uplink else 0.0)
        return self._uplink_free_at + self._settings.delay

    def pass_through(self, message: Chunk | SegmentData) -> list[Message]:
        """Returns what to send for a piece. Of the share `loss`, half vanish and half get a flipped bit."""
        field = "data" if isinstance(message, Chunk) else "payload"
        if self._random.random() >= self._settings.loss or not getattr(message, field):
            return [message]
        if self._random.random() < 0.5:
            self.dropped += 1
            return []
        self.corrupted += 1
        damaged = bytearray(getattr(message, field))
        damaged[self._random.randrange(len(damaged))] ^= 1 << self._random.randrange(8)
        return [msgspec.structs.replace(message, **{field: bytes(damaged)})]
