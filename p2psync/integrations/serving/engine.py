"""The interface between `p2psync serve` and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from p2psync.client.local.session import Session
from p2psync.client.rollouts.asker import Asker
from p2psync.client.rollouts.engine_session import ONE_AT_A_TIME
from p2psync.client.subscriber import Subscriber
from p2psync.errors import EngineError
from p2psync.integrations.serving.failed_proof import FailedProof
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home


@dataclass(frozen=True)
class ServeContext:
    """What one run of `serve` gives to each engine that it starts. It outlives them all."""

    session: Session
    subscriber: Subscriber
    base: str | None  # the user's --base, which is also what an adapter version may be loaded onto
    takes_rollouts: bool
    say: Callable[[str], None]
    failed_proof: FailedProof = field(default_factory=FailedProof)
    invite: str = ""


class ShareNeeded(Exception):
    """The engine needs a node that holds other tensors, or with None all. `serve` starts both again."""

    def __init__(self, only: tuple[str, ...] | None) -> None:
        self.only = only


class RestartNeeded(EngineError):
    """The version is sound, but only a fresh engine can serve it. The trainer is told of no failure."""


class Overtaken(RestartNeeded):
    """From `start`: the engine holds `loaded`, but the node has moved on to a version that needs a restart.

    The engine answers nobody, unless the supervisor calls `serve_loaded`.
    """

    def __init__(self, cause: RestartNeeded, loaded: Position, serve_loaded: Callable[[], object]) -> None:
        super().__init__(*cause.args)
        self.loaded = loaded
        self.serve_loaded = serve_loaded


class Engine(ABC):
    """An inference server that the `Supervisor` keeps at the node's version. It makes a new one for each start.

    One thread calls all methods but `generate`. A fault is an `EngineError` that names its cause. `start`, `update` and
    `reload` return the position that the engine then serves.
    """

    slots = 1  # how many requests it takes at once from a trainer of release 0.1.0
    offer = ONE_AT_A_TIME  # which is reported with each version
    answers_requests = True  # false on the hosts of an engine that only run some of its workers

    def first_share(self, home: Home) -> tuple[str, ...] | None:
        """Returns the globs with which its node starts, or None for a node that holds every tensor."""
        return None

    @abstractmethod
    def start(self, context: ServeContext) -> Position:
        """Loads the node's version, and returns once the engine serves it.

        The engine must answer nobody before its proof, and never with revoked weights.
        """

    @abstractmethod
    def update(self) -> Position:
        """Goes to the node's version, on all workers, and drops every cache of the old one.

        If this raises, the engine must answer nobody until a `reload` has succeeded.
        """

    @abstractmethod
    def reload(self) -> Position:
        """Loads all of the node's version, trusting nothing that the engine holds."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the engine has ended."""

    @abstractmethod
    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        """Returns one rollout for each of `request.samples()`. Any thread may call it.

        Raises `UsageError` for a request that the engine will never accept, and `PromptError` if one prompt is why.
        """

    @abstractmethod
    def close(self) -> None:
        """Stops the engine. It may be called at any time, even if `start` failed or never ran."""
