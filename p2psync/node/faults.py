"""Damage done on purpose to outgoing data, to try a swarm on a bad network."""

from random import Random

import msgspec

from p2psync.protocol.messages import Chunk, Message, SegmentData


class Faults:
    def __init__(self, loss: float, random: Random) -> None:
        self._loss, self._random = loss, random
        self.dropped = self.corrupted = 0

    def pass_through(self, message: Chunk | SegmentData) -> list[Message]:
        """Of the share `loss`, half vanish and half arrive with a flipped bit."""
        field = "data" if isinstance(message, Chunk) else "payload"
        if self._random.random() >= self._loss or not getattr(message, field):
            return [message]
        if self._random.random() < 0.5:
            self.dropped += 1
            return []
        self.corrupted += 1
        damaged = bytearray(getattr(message, field))
        damaged[self._random.randrange(len(damaged))] ^= 1 << self._random.randrange(8)
        return [msgspec.structs.replace(message, **{field: bytes(damaged)})]
