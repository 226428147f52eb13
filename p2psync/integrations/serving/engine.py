"""What `p2psync serve` needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from p2psync.client.local.session import Session
from p2psync.client.subscriber import Subscriber
from p2psync.errors import EngineError
from p2psync.integrations.serving.failed_proof import FailedProof
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout


@dataclass(frozen=True)
class ServeContext:
    """Where each engine of one `serve` runs in turn. Both clients are of the same node."""

    session: Session
    subscriber: Subscriber
    base: str | None  # the user's --base, which is also what an adapter version may be loaded onto
    takes_rollouts: bool
    say: Callable[[str], None]
    failed_proof: FailedProof = field(default_factory=FailedProof)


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
    """One thread calls all but `generate`. A fault is an `EngineError` that names its cause."""

    slots = 1  # how many requests for rollouts it takes at once

    @abstractmethod
    def start(self, site: ServeContext) -> Position:
        """Returns once it serves. It answers nobody before its proof, nor with weights that the node has disowned."""

    @abstractmethod
    def update(self) -> Position:
        """Go to the node's version, on all workers, and drop every cache of the old one.

        If this raises, the engine must answer nobody until a `reload` has ended well.
        """

    @abstractmethod
    def reload(self) -> Position:
        """Load all of the node's version, trusting nothing that is there."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the engine has ended."""

    @abstractmethod
    def generate(self, request: Request) -> list[Rollout]:
        """From any thread: one for each of `request.samples()`. One that it will never take is a `UsageError`."""

    @abstractmethod
    def close(self) -> None:
        """At any time, even if `start` failed or never ran."""
