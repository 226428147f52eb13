"""Logs that this node is held up or has recovered, has skipped versions, or has heard of a failed engine."""

import logging
import re
from collections import deque

from p2psync.ipc.logs import RECOVERED, event
from p2psync.ipc.reasons import name_of
from p2psync.protocol.conditions import Condition, Vitals
from p2psync.protocol.untrusted import printable
from p2psync.swarm.status import Skip

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # a peer that is restarting is not worth a line
_CAUSES_REMEMBERED = 64
_NUMBERS = re.compile(r"[0-9.,]+")  # a problem is not new because a rate or a version in it has moved


class ProblemLog:
    """Turns the node's state, which it is shown again and again, into one line of the log for each change.

    It remembers what it has already logged. `NodeMonitor` owns it.
    """

    def __init__(self) -> None:
        self._skip: Skip | None = None
        self._logged: set[str] = set()
        self._held_up_since: float | None = None
        self._engine_causes: deque[str] = deque(maxlen=_CAUSES_REMEMBERED)

    def note_skip(self, skip: Skip | None) -> None:
        if skip is not None and skip is not self._skip:
            self._skip = skip
            before = skip.before.version
            after = skip.after.version
            fields = event("skipped", version=after, previous=before)
            logger.info("skipped from version %d to %d", before, after, extra=fields)

    def note_problem(self, problem: str | None, condition: Condition, now: float) -> None:
        """Log a problem once it has lasted, and the recovery when `problem` is None again."""
        if problem is None:
            if self._logged:
                logger.info("this node is no longer held up", extra=event(RECOVERED))
            self._logged = set()
            self._held_up_since = None
        elif self._held_up_since is None:
            self._held_up_since = now
        elif (gist := _NUMBERS.sub("", problem)) not in self._logged and now - self._held_up_since >= _GRACE_SECONDS:
            self._logged.add(gist)
            logger.warning("%s; still trying", problem, extra=event("problem", reason=name_of(condition)))

    def note_engine(self, vitals: Vitals) -> None:
        """Log each new cause of an engine's failure. A bad version fails every engine alike, and is worth one line."""
        if vitals.cause and vitals.cause not in self._engine_causes:
            self._engine_causes.append(vitals.cause)
            name = printable(vitals.name)
            fields = event("engine_failed", node=name)
            logger.warning("the engine at %s has failed: %s", name, printable(vitals.cause), extra=fields)
