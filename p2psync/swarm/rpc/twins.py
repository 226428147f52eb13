"""Noticing twins: nodes that run under one identity, because their homes are copies of one."""

from dataclasses import dataclass

from p2psync.protocol.records import Report

_OTHER_RUN = 1 << 16  # serials this far apart are of two runs; closer ones may only have changed places on the way
_SIGHTINGS = 3  # twins that can, part before this many
_KEEP_SECONDS = 30.0


@dataclass
class _Sighting:
    """Two runs that have both reported under one key."""

    lower: int  # the serial of the run whose reports lose
    higher: int
    at: float
    count: int = 1


class TwinWatch:
    """Tells twins from a restart, after which one of the two runs reports no more. Only `Reporter` feeds it."""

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

    def has_twin(self, key: bytes) -> bool:
        return key in self._sightings and self._sightings[key].count >= _SIGHTINGS

    def shared_keys(self) -> list[bytes]:
        return [key for key in self._sightings if self.has_twin(key)]
