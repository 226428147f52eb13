"""Keeping an engine at its node's version, and telling the swarm which version it serves."""

import logging
import time
from collections.abc import Callable
from contextlib import closing

from p2psync.client.rollouts.asker import Asker
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.errors import EngineError, Error, MissingExtraError, NotReadyError, UsageError
from p2psync.integrations.serving.engine import Engine, Overtaken, RestartNeeded, ServeContext, ShareNeeded
from p2psync.ipc.connection import NodeGoneError
from p2psync.ipc.logs import event
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home
from p2psync.throttling import Backoff

logger = logging.getLogger("p2psync")

_CATCH_UP_SECONDS = 30.0  # without progress; an old version is then better than none
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 300.0
_HEALTHY_SECONDS = 60.0  # an engine that served for this long starts again with the shortest pause
_KEPT_STARTS = 1.0  # how long an overtaken engine is kept, as a multiple of the time that its start took


class Supervisor:
    """Owns the engine of `p2psync serve`, and replaces one that fails. The node stays up meanwhile.

    An engine is started, then updated for each version, until it fails or needs a restart. It is then closed, so
    that it answers nobody. The next starts after a pause, or as soon as the node has another version.

    If versions that need a restart come faster than the engine starts, starting over would never serve any. So from
    the second such start in a row, the engine first serves what it has loaded for a while, under that version's number.
    """

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        """The first engine is made now, so that a fault in its command shows before the node starts."""
        self._make_engine = make_engine
        self._engine = make_engine()
        self._serving: Position | None = None
        self._started_at: float | None = None  # when the latest engine began to serve
        self._has_served = False
        self._tried: Position | None = None  # the version that a failure is blamed on
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._was_overtaken = False  # in the latest start
        self._kept_until = 0.0  # before which the engine is not given a later version

    def first_share(self, home: Home) -> tuple[str, ...] | None:
        return self._engine.first_share(home)

    def run(self, context: ServeContext, observe: Callable[[NodeStatus], None]) -> None:
        """Serves until it is interrupted, the node has gone, or the engine's command proves to be at fault.

        `observe` is called with each status of the node.
        """
        self._context = context
        self._observe = observe
        generate = self._generate if context.takes_rollouts and self._engine.answers_requests else None
        self._engine_session = EngineSession(
            context.session.home, True, generate, self._engine.slots, self._engine.offer
        )
        with closing(self._engine_session):
            _wait_for_the_head(context, observe)
            pause = 0.0
            while True:
                self._wait_for_weights(pause)
                pause = self._serve_until_it_ends()
                self._engine.close()
                self._replace_engine()

    def close(self) -> None:
        self._engine.close()

    def _generate(self, request: Request, asker: Asker) -> list[Rollout]:
        if self._serving is None:
            raise EngineError("the engine serves no version now")
        return self._engine.generate(request, asker)

    def _serve_until_it_ends(self) -> float:
        """Starts the engine, and updates it until it must be replaced. Returns the pause before the next start."""
        self._started_at = None
        try:
            self._start()
            self._follow()
        except (NodeGoneError, ShareNeeded):
            raise
        except Exception as error:  # whatever a version makes an engine's libraries raise
            if stop := _find_stop(error):
                raise stop from None
            # A command that has worked before is not what is wrong.
            if isinstance(error, UsageError | MissingExtraError) and not self._has_served:
                raise
            if not isinstance(error, RestartNeeded):
                return self._note_failure(error)
            self._report(None)
            logger.info("Restarting the engine: %s", error, extra=event("restarting", retry_s=0))
        return 0.0

    def _start(self) -> None:
        serving = self._start_engine()
        self._has_served = True
        self._started_at = time.monotonic()
        self._report(serving)
        logger.info("Serving version %d", serving.version, extra=event("serving", version=serving.version))

    def _start_engine(self) -> Position:
        began = time.monotonic()
        was_overtaken = self._was_overtaken
        self._was_overtaken = False
        self._kept_until = 0.0
        try:
            return self._engine.start(self._context)
        except Overtaken as overtaken:
            self._was_overtaken = True
            if not (was_overtaken and _is_merely_behind(overtaken.loaded, self._context.session.status())):
                raise
            seconds = _KEPT_STARTS * (time.monotonic() - began)
            logger.warning("Versions come faster than the engine starts, so it is kept for %.0f s", seconds)
            overtaken.serve_loaded()
            self._kept_until = time.monotonic() + seconds
            return overtaken.loaded

    def _follow(self) -> None:
        for status in self._context.session.watch(None):
            self._observe(status)
            self._engine.check()
            if status.is_revoked:
                raise RestartNeeded(f"version {status.version} came from a key that has been replaced")
            assert self._serving is not None
            if time.monotonic() < self._kept_until and _is_merely_behind(self._serving, status):
                continue
            if status.position is not None and status.position > self._serving and not status.is_superseded:
                self._tried = status.position
                self._update()

    def _update(self) -> None:
        started = time.monotonic()
        try:
            serving = self._engine.update()
        except (NodeGoneError, RestartNeeded):
            raise
        except Error as error:
            self._report(None)
            logger.warning("The update failed, so all weights are loaded again: %s", error, extra=event("reloading"))
            serving = self._reload()
        self._report(serving)
        seconds = time.monotonic() - started
        fields = event("serving", version=serving.version, update_s=round(seconds, 3))
        logger.info("Serving version %d, after an update of %.2f s", serving.version, seconds, extra=fields)

    def _reload(self) -> Position:
        while True:
            self._engine.check()
            try:
                return self._engine.reload()
            except NotReadyError:  # the node is mending its own copy
                self._wait_for_weights(_FIRST_PAUSE_SECONDS)

    def _report(self, serving: Position | None, failure: str = "") -> None:
        self._serving = serving
        self._tried = serving or self._tried
        self._engine_session.offer = self._engine.offer
        self._engine_session.serves(serving, failure)

    def _note_failure(self, error: Exception) -> float:
        """Tells the trainer and the log why the engine failed. Returns the pause before the next start."""
        if self._started_at is not None and time.monotonic() > self._started_at + _HEALTHY_SECONDS:
            self._backoff.reset()
        pause = self._backoff.fail()
        is_expected = isinstance(error, Error)
        cause = str(error) if is_expected else repr(error)
        self._report(None, cause)
        logger.error(
            "The engine serves nothing, and starts again in %g s or with the next version: %s",
            pause,
            cause,
            exc_info=not is_expected,
            extra=event("restarting", retry_s=pause),
        )
        return pause

    def _replace_engine(self) -> None:
        """Makes the next engine. It does so before the pause, so that the server's port can answer 'not ready'."""
        while True:
            try:
                self._engine = self._make_engine()
                return
            except Error as error:  # such as a port that another program has taken since
                self._wait_for_weights(self._note_failure(error))

    def _wait_for_weights(self, pause: float) -> None:
        """Waits for a version that may be served. The one that was tried last counts only after the pause."""
        retry_at = time.monotonic() + pause
        for status in self._context.session.watch(None):
            self._observe(status)
            is_due = status.position != self._tried or time.monotonic() >= retry_at
            if status.position is not None and not status.is_revoked and is_due:
                self._tried = status.position
                return


def _is_merely_behind(held: Position, status: NodeStatus) -> bool:
    """Whether the node's version is from the same trainer as `held`, and not from a takeover or another key."""
    return status.position is not None and status.position.term == held.term and not status.is_revoked


def _find_stop(error: BaseException | None) -> BaseException | None:
    """Returns the `SystemExit` or `KeyboardInterrupt` behind an error, if there is one.

    A signal unwinds the stack, and a library that it passes through may raise an error of its own instead.
    """
    while isinstance(error, Exception):
        error = error.__context__
    return error if isinstance(error, SystemExit | KeyboardInterrupt) else None


def _wait_for_the_head(context: ServeContext, observe: Callable[[NodeStatus], None]) -> None:
    """Waits until the node has caught up with the head that it first hears of, or has stopped making progress.

    A home that was away holds an old version at first, and must hear from its peers before that is served.
    """
    goal = 0
    progress = 0
    progress_at = time.monotonic()
    for status in context.session.watch(None):
        observe(status)
        status.raise_if_useless()
        if status.counters["useful_bytes"] != progress:
            progress = status.counters["useful_bytes"]
            progress_at = time.monotonic()
        has_heard = any(peer.version for peer in status.peers) or not status.dialling
        if has_heard and not goal:  # the goal then stays fixed, or a slow node would never start
            goal = status.head
        has_caught_up = goal > 0 and status.holds(min(goal, status.head))
        is_stuck = time.monotonic() > progress_at + _CATCH_UP_SECONDS
        if status.version and (has_caught_up or is_stuck):
            return
