"""The steps of a version, on their way from the swarm to the task that takes them."""

from collections import deque
from typing import TypeVar

import trio

from p2psync.swarm.actions import PublishStep, Refuse

S = TypeVar("S", bound=PublishStep)


class StepQueue:
    """The driver adds each step as the swarm gives it. With owners, one may come long after its cause."""

    def __init__(self) -> None:
        self._steps: deque[PublishStep] = deque()
        self._waiting = trio.lowlevel.ParkingLot()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, step: PublishStep) -> None:
        self._steps.append(step)
        self._waiting.unpark_all()

    async def next(self, kind: type[S]) -> S:
        """Wait for the next step, which the sequence fixes unless it is a `Refuse`. That raises its error."""
        while not self._steps:
            await self._waiting.park()
        step = self._steps.popleft()
        if isinstance(step, Refuse):
            raise step.error
        assert isinstance(step, kind)
        return step

    def clear(self) -> None:
        self._steps.clear()
