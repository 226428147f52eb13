"""Retrying work on the mirror, and remembering why it failed."""

import logging
from collections.abc import Awaitable, Callable

import trio

from p2psync.errors import Error
from p2psync.node.mirror.encrypted_bucket import describe_problem
from p2psync.options.mirror_location import Location
from p2psync.throttling import Backoff

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 8.0


class Retrier:
    """Keeps the last failure of one activity, such as polling or pruning, and spaces out that activity's retries.

    It owns `problem`, which the node's status shows, and a backoff that doubles with each failure in a row. The reader,
    the writer and a snapshot's upload have one for each activity that can fail on its own.
    """

    def __init__(self, location: Location) -> None:
        self.problem: str | None = None
        self._location = location
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)

    def note_failure(self, cause: object, level: int = logging.INFO) -> None:
        """Keep the cause as `problem`, and log it unless it repeats the last one.

        The default level is low, since the node itself warns of any problem that holds it up.
        """
        if str(cause) != self.problem:
            self.problem = str(cause)
            logger.log(level, "%s", describe_problem(self._location, cause))

    def note_success(self) -> None:
        """Clear `problem`, and reset the backoff."""
        self.problem = None
        self._backoff.reset()

    async def back_off(self) -> None:
        """Sleep until the next try is due."""
        await trio.sleep(self._backoff.fail())

    async def run_forever(
        self, step: Callable[[], Awaitable[bool]], wait_for_change: Callable[[], Awaitable[None]]
    ) -> None:
        """Call `step` again and again, and back off whenever it fails.

        `step` returns whether there is more to do at once. If there is not, `wait_for_change` is awaited first.
        """
        while True:
            try:
                has_more = await step()
            except (Error, OSError) as error:
                self.note_failure(error)
                await self.back_off()
                continue
            if has_more:
                await trio.lowlevel.checkpoint()
            else:
                await wait_for_change()
