"""Which files a home gives up, and in what order, when a write would take it past `max_disk`."""

import logging
from collections.abc import Callable
from typing import Literal, TypeAlias

from p2psync.store.disk.patch_log import PatchLog
from p2psync.store.disk.retained_versions import RetainedVersions
from p2psync.store.disk.snapshot import Snapshot
from p2psync.store.retention import Retention

logger = logging.getLogger(__name__)

PinUser: TypeAlias = Literal["peers", "mirror"]


class Eviction:
    """The steps that free disk space. `DiskStore` owns it, and the `Quota` takes the steps until a write fits."""

    def __init__(
        self, log: PatchLog, snapshot: Snapshot, retained: RetainedVersions, retention: Callable[[], Retention]
    ) -> None:
        self._log = log
        self._snapshot = snapshot
        self._retained = retained
        self._retention = retention
        self.drop_pins: dict[PinUser, Callable[[], bool]] = {"peers": lambda: False, "mirror": lambda: False}

    def steps(self) -> list[Callable[[int], bool]]:
        """Return the steps in order. Each takes the bytes that are needed, and returns whether it removed anything."""
        return [
            self._drop_old_patches,
            lambda _: self.drop_pins["peers"](),
            self._drop_oldest_retained,
            lambda _: self.drop_pins["mirror"](),  # last, or a slow bucket would never get a snapshot
        ]

    def _drop_old_patches(self, size: int) -> bool:
        return self._log.drop_oldest(size, self._snapshot.base_position)

    def _drop_oldest_retained(self, _: int) -> bool:
        seals = self._retained.drop_oldest()
        if seals:
            level = logging.INFO if self._retention().number is None else logging.WARNING
            logger.log(level, "max_disk leaves no room to keep versions before %d", seals[-1].position.version)
        return bool(seals)
