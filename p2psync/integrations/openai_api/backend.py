"""What the OpenAI-compatible API needs of whatever generates behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from p2psync.errors import Error
from p2psync.protocol.rollouts import Delta, Request, Rollout

Outcome: TypeAlias = Delta | list[Rollout] | Error  # any deltas come first, and then one of the others


class ApiLimits(NamedTuple):
    """The most that a server takes."""

    body_bytes: int
    requests: int  # being read, waiting or running
    choices: int  # in one request


class ApiBackend(ABC):
    """One model, or a swarm of them. `OpenAiApp` calls it on the server's event loop."""

    limits: ApiLimits

    @abstractmethod
    def version(self) -> int:
        """Returns the current version. Raises `NotReadyError` if requests cannot be taken now."""

    @abstractmethod
    async def context(self) -> int | None:
        """Returns the most tokens in a prompt and its completion, if that is known."""

    @abstractmethod
    async def tokenizer(self, version: int) -> Any:
        """Returns the tokenizer of that version or a later one, or None if it has none."""

    @abstractmethod
    def submit(self, request: Request, is_streamed: bool, put: Callable[[Outcome], None]) -> Callable[[], None]:
        """Starts generating, and returns what cancels that. `put` is called on the event loop."""
