"""Saying in the log that this node is held up, is so no longer, or has skipped versions."""

import logging
import re

from p2psync.node.logs import RECOVERED, event
from p2psync.node.reasons import name_of
from p2psync.protocol.conditions import Condition
from p2psync.protocol.planner import Skip

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # a peer that is restarting is not worth a line
_NUMBERS = re.compile(r"[0-9.,]+")  # a problem is not new because a rate or a version in it has moved


class LagLog:
    def __init__(self) -> None:
        self._skip: Skip | None = None
        self._told: set[str] = set()
        self._troubled_since: float | None = None

    def note_skip(self, skip: Skip | None) -> None:
        if skip is not None and skip is not self._skip:
            self._skip, before, after = skip, skip.before.version, skip.after.version
            fields = event("skipped", version=after, previous=before)
            logger.info("skipped from version %d to %d", before, after, extra=fields)

    def note_problem(self, problem: str | None, condition: Condition, now: float) -> None:
        if problem is None:
            if self._told:
                logger.info("this node is no longer held up", extra=event(RECOVERED))
            self._told, self._troubled_since = set(), None
        elif self._troubled_since is None:
            self._troubled_since = now
        elif (gist := _NUMBERS.sub("", problem)) not in self._told and now - self._troubled_since >= _GRACE_SECONDS:
            self._told.add(gist)
            logger.warning("%s; still trying", problem, extra=event("problem", reason=name_of(condition)))
