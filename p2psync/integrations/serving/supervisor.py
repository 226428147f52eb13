"""Keeping an engine at its node's version, and telling the swarm which version it serves."""

import logging
import time
from collections.abc import Callable
from contextlib import closing

from p2psync.client.rollouts.attendant import Attendant
from p2psync.errors import EngineError, Error, NodeError, NotReadyError
from p2psync.integrations.serving.engine import Engine, Site
from p2psync.node.ipc import Status
from p2psync.node.logs import event
from p2psync.protocol.records import Position

logger = logging.getLogger("p2psync")

_CATCH_UP_SECONDS = 30.0  # without progress; an old version is then better than none


def supervise(engine: Engine, site: Site, observe: Callable[[Status], None]) -> None:
    """Runs until it is interrupted, or raises when the engine cannot go on. The caller closes the engine."""
    generate = engine.generate if site.takes_rollouts else None
    with closing(Attendant(site.session.home, True, generate, engine.slots)) as attendant:
        _wait_for_the_head(site, observe)
        attendant.serves(serving := engine.start(site))
        logger.info("Serving version %d", serving.version, extra=event("serving", version=serving.version))
        for status in site.session.watch(None):
            observe(status)
            engine.check()
            if status.position is not None and status.position > serving and not status.is_superseded:
                serving = _update(engine, site, attendant, serving)


def _update(engine: Engine, site: Site, attendant: Attendant, serving: Position) -> Position:
    started = time.monotonic()
    try:
        serving = engine.update()
    except NodeError:
        raise
    except Error as error:
        attendant.serves(None)
        logger.warning("The update failed, so all weights are loaded again: %s", error, extra=event("reloading"))
        serving = _reload(engine, site)
    attendant.serves(serving)
    seconds = time.monotonic() - started
    fields = event("serving", version=serving.version, update_s=round(seconds, 3))
    logger.info("Serving version %d, after an update of %.2f s", serving.version, seconds, extra=fields)
    return serving


def _reload(engine: Engine, site: Site) -> Position:
    while True:
        try:
            engine.check()
            return engine.reload()
        except NotReadyError:  # the node is mending its own copy
            site.subscriber.wait()
        except Error as error:
            raise EngineError(f"the engine cannot take the swarm's version, and has stopped: {error}") from error


def _wait_for_the_head(site: Site, observe: Callable[[Status], None]) -> None:
    """A home that was away holds an old version at first, and must hear from its peers before that is served."""
    goal, progress, progress_at = 0, 0, time.monotonic()
    for status in site.session.watch(None):
        observe(status)
        status.raise_if_useless()
        if status.counters["useful_bytes"] != progress:
            progress, progress_at = status.counters["useful_bytes"], time.monotonic()
        has_heard = any(peer.version for peer in status.peers) or not status.dialling
        goal = goal or (status.head if has_heard else 0)  # fixed, or a slow node would never start
        is_stuck = time.monotonic() > progress_at + _CATCH_UP_SECONDS
        if status.version and ((goal and status.holds(min(goal, status.head))) or is_stuck):
            return
