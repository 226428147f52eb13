"""Noticing twins: nodes that run under one identity, because their homes are copies of one."""

import math
from dataclasses import dataclass
from random import Random

from p2psync.protocol.limits import HEARD_SECONDS
from p2psync.protocol.records import Report

_OTHER_RUN = 1 << 16  # serials this far apart are of two runs; closer ones may only have changed places on the way
_SIGHTINGS = 3  # twins that can, part before this many
_KEEP_SECONDS = 30.0
_RAISE_BY = 1 << 24  # a serial that has lost, at least, and at most twice that


class IdentityContest:
    """Finds out whether this node has a twin, and whether it is the one to give way. Only `Reporter` feeds it.

    A report that loses to a higher serial is answered with the winner. Its sender then raises its serial past that,
    and says for a while that it is contested. If the other run is over, that is all. If it is a twin, it now loses to
    a contested report, which tells it so. Serials start from the clock, so it is the later start that gives way.
    """

    def __init__(self) -> None:
        self._contested_until = -math.inf
        self._twin_until = -math.inf

    def is_contested(self, now: float) -> bool:
        return now < self._contested_until

    def has_twin(self, now: float) -> bool:
        return now < self._twin_until

    def lose_to(self, winner: Report, now: float, random: Random) -> int:
        """Notes a report of another run under this identity, and returns the serial from which to go on."""
        self._contested_until = now + HEARD_SECONDS
        if winner.is_contested:
            self._twin_until = now + HEARD_SECONDS
        return winner.serial + _RAISE_BY + random.randrange(_RAISE_BY)


@dataclass
class _Sighting:
    """Two runs that have both reported under one key."""

    lower: int  # the serial of the run whose reports lose
    higher: int
    at: float
    count: int = 1


class TwinWatch:
    """Notices twins among other nodes. After a mere restart, one of two runs reports no more. `Reporter` feeds it."""

    def __init__(self) -> None:
        self._sightings: dict[bytes, _Sighting] = {}  # by public key

    def note(self, outdated: Report, newest: Report, now: float) -> None:
        if newest.serial - outdated.serial < _OTHER_RUN:
            return
        last = self._sightings.get(newest.key)
        if last is None:
            self._sightings[newest.key] = _Sighting(outdated.serial, newest.serial, now)
        elif outdated.serial > last.lower and newest.serial > last.higher:
            self._sightings[newest.key] = _Sighting(outdated.serial, newest.serial, now, last.count + 1)

    def expire(self, now: float) -> None:
        self._sightings = {key: it for key, it in self._sightings.items() if now - it.at < _KEEP_SECONDS}

    def _is_shared(self, key: bytes) -> bool:
        return key in self._sightings and self._sightings[key].count >= _SIGHTINGS

    def shared_keys(self) -> list[bytes]:
        return [key for key in self._sightings if self._is_shared(key)]
