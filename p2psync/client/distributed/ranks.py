"""Calls that the ranks of a torch.distributed job make together: the first rank asks, and the others answer.

Every question gets one answer, even if that is a failure, and every call ends with one outcome for all. So after an
error the ranks are still in step.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from p2psync.codec.packing import Packed, conform, pack, unpack
from p2psync.errors import Error, UsageError
from p2psync.ipc.status import Failure

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

Handlers = Mapping[str, Callable[..., object]]  # by the topic of the first rank's question

_ARRIVAL_SECONDS = 1800.0  # for a rank to reach a call, or to answer: torch's own default
_OUTCOME_SECONDS = 365 * 86400.0  # `wait` and `generate` have timeouts of their own, or none
_OUTCOME = "outcome"
_ARRIVAL = "arrival"


class _RankMessage(Packed, frozen=True):
    """A question of the first rank, another rank's answer, or the outcome of a call."""

    topic: str
    value: object = None
    failure: Failure | None = None


class _RankFailedError(Exception):
    """Carries another rank's failure out of the first rank's `lead`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def is_one_of_several() -> bool:
    """Whether this process is a rank of a larger job. One that has not imported torch.distributed is not."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_of(group: "ProcessGroup | None", distributed: bool) -> "Ranks | None":
    """Connect to the ranks of `group`. Return None for a process that works alone."""
    if group is not None and not distributed:
        raise UsageError("give group or distributed=False, not both")
    if group is None and not (distributed and is_one_of_several()):
        return None
    from p2psync.client.distributed.gloo import members_of

    members = members_of(group)
    return Ranks(members) if len(members) > 1 else None


class Ranks:
    """This process's part in the calls that a group of ranks makes together, one call at a time.

    It owns the links to the other ranks. `RankPublisher` has one, and a `Subscriber` has one for each set of ranks that
    share a model. Methods count ranks from 0 within `members`, and errors name them as torch.distributed does.
    """

    def __init__(self, members: list[int]) -> None:
        from p2psync.client.distributed.gloo import GlooLinks

        self.members = members
        self._links = GlooLinks(members, _ARRIVAL_SECONDS)
        self._call_lock = threading.Lock()
        self.open_store = self._links.open_store
        self.rank = self._links.rank
        self.is_first = self.rank == 0
        self.others = range(1, len(members))

    def call(self, name: str, lead: Callable[[], T], schema: type[T], handlers: Handlers | None = None) -> T:
        """The first rank runs `lead`, whose questions the others answer with `handlers`. All return its result."""
        with self._call_lock:
            if self.is_first:
                return self._lead(name, lead)
            return self._follow(name, schema, handlers or {})

    def ask_all(self, topic: str, schema: type[T], own: Callable[[], T], *arguments: object) -> list[T]:
        """Ask every other rank one question, run `own` meanwhile, and return all the answers in rank order."""
        return self.ask_each(topic, schema, own, dict.fromkeys(self.others, arguments))

    def ask_each(
        self, topic: str, schema: type[T], own: Callable[[], T], arguments: Mapping[int, Iterable[object]]
    ) -> list[T]:
        """Like `ask_all`, with other arguments for each rank."""
        for rank, given in arguments.items():
            self._send(rank, _RankMessage(topic, list(given)))
        try:
            first = own()
        finally:
            answers = [self._receive(rank, _ARRIVAL_SECONDS) for rank in arguments]
        return [first, *(_opened(answer, schema) for answer in answers)]

    def ask(self, rank: int, topic: str, schema: type[T]) -> T:
        self._send(rank, _RankMessage(topic, []))
        return _opened(self._receive(rank, _ARRIVAL_SECONDS), schema)

    def send_to(self, rank: int, data: bytes) -> None:
        """Send bytes to any rank, while both are answering one question. It returns once that has taken them."""
        self._links.send(rank, data, _ARRIVAL_SECONDS)

    def receive_from(self, rank: int) -> memoryview:
        return self._links.receive(rank, _ARRIVAL_SECONDS)

    def close(self) -> None:
        """Close this rank's links, which is not a collective. A rank that waits for this one raises."""
        self._links.close()

    def _lead(self, name: str, lead: Callable[[], T]) -> T:
        try:
            for rank, called in enumerate(self.ask_all(_ARRIVAL, str, lambda: name)):
                if called != name:
                    calls = f"rank {self.members[0]} called {name}, and rank {self.members[rank]} {called}"
                    raise UsageError(f"{calls}: every rank must make the same calls")
            result = lead()
        except _RankFailedError as error:
            self._conclude(_RankMessage(_OUTCOME, failure=error.failure))
            raise error.failure.as_error() from None
        except BaseException as error:
            self._conclude(_RankMessage(_OUTCOME, failure=self._failure_of(error)))
            raise
        self._conclude(_RankMessage(_OUTCOME, result))
        return result

    def _conclude(self, outcome: _RankMessage) -> None:
        """Send the outcome to all, and wait for receipts: gloo drops what is on its way when a rank closes."""
        self._links.deliver(self.others, pack(outcome), _ARRIVAL_SECONDS)

    def _follow(self, name: str, schema: type[T], handlers: Handlers) -> T:
        """Answer the first rank's questions until it sends the outcome."""
        handlers = {**handlers, _ARRIVAL: lambda: name}
        own_error: BaseException | None = None
        message = self._receive(0, _ARRIVAL_SECONDS)
        while message.topic != _OUTCOME:
            arguments = conform(message.value, list[Any], "the first rank's question")
            try:
                answer = pack(_RankMessage(message.topic, handlers[message.topic](*arguments)))
            except BaseException as error:
                own_error = error
                answer = pack(_RankMessage(message.topic, failure=self._failure_of(error)))
            self._links.send(0, answer, _OUTCOME_SECONDS)
            message = self._receive(0, _OUTCOME_SECONDS)
        self._links.acknowledge(0, _ARRIVAL_SECONDS)
        if message.failure is not None:
            raise own_error or message.failure.as_error()
        return conform(message.value, schema, "the first rank's result")

    def _failure_of(self, error: BaseException) -> Failure:
        rank = self.members[self.rank]
        if isinstance(error, Error):
            kind = Failure.of(error).kind
            text = str(error)
        else:
            kind = "Error"
            text = repr(error)
        return Failure(kind, f"on rank {rank}: {text}".encode(errors="backslashreplace").decode())

    def _send(self, rank: int, message: _RankMessage) -> None:
        self._links.send(rank, pack(message), _ARRIVAL_SECONDS)

    def _receive(self, rank: int, seconds: float) -> _RankMessage:
        return unpack(self._links.receive(rank, seconds), _RankMessage, f"a message from rank {self.members[rank]}")


def _opened(answer: _RankMessage, schema: type[T]) -> T:
    if answer.failure is not None:
        raise _RankFailedError(answer.failure)
    return conform(answer.value, schema, "another rank's answer")
