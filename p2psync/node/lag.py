"""Saying in the log that this node is too slow, or has skipped versions."""

import logging

from p2psync.protocol.pace import Shortfall
from p2psync.protocol.planner import Planner, Skip

logger = logging.getLogger(__name__)


class LagLog:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._shortfall: Shortfall | None = None
        self._skip: Skip | None = None

    def write_news(self) -> None:
        shortfall, skip = self._planner.shortfall, self._planner.last_skip
        if skip is not None and skip is not self._skip:
            logger.info("skipped from version %d to %d", skip.before.version, skip.after.version)
        if shortfall is not None and shortfall is not self._shortfall:
            logger.warning("%s; it will skip versions", shortfall)
        elif shortfall is None and self._shortfall is not None:
            logger.info("this node is no longer slower than the patch rate")
        self._shortfall, self._skip = shortfall, skip
