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

Handlers = Mapping[str, Callable[..., object]]

_ARRIVAL_SECONDS = 1800.0  # for a rank to reach a call, or to answer: torch's own default
_OUTCOME_SECONDS = 365 * 86400.0  # `wait` and `generate` have timeouts of their own, or none
_OUTCOME = "outcome"
_ARRIVAL = "arrival"


class _Message(Packed, frozen=True):
    topic: str
    value: object = None
    failure: Failure | None = None


class _RankFailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def is_one_of_several() -> bool:
    """A process that has not imported torch.distributed cannot have initialised it."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_of(group: "ProcessGroup | None", distributed: bool) -> "Ranks | None":
    """None for a process that works alone."""
    if group is not None and not distributed:
        raise UsageError("give group or distributed=False, not both")
    if group is None and not (distributed and is_one_of_several()):
        return None
    from p2psync.client.distributed.gloo import members_of

    members = members_of(group)
    return Ranks(members) if len(members) > 1 else None


class Ranks:
    """Methods count ranks from 0 within `members`, and errors name them as torch.distributed does."""

    def __init__(self, members: list[int]) -> None:
        from p2psync.client.distributed.gloo import Links

        self.members = members
        self._links = Links(members, _ARRIVAL_SECONDS)
        self._turn = threading.Lock()
        self.rank = self._links.rank
        self.is_first = self.rank == 0
        self.others = range(1, len(members))

    def call(self, name: str, lead: Callable[[], T], schema: type[T], handlers: Handlers | None = None) -> T:
        """The first rank runs `lead`, whose questions the others answer with `handlers`. All return its result."""
        with self._turn:
            return self._lead(name, lead) if self.is_first else self._follow(name, schema, handlers or {})

    def ask_all(self, topic: str, schema: type[T], own: Callable[[], T], *arguments: object) -> list[T]:
        """Every rank's answer. This rank works out its `own` meanwhile."""
        return self.ask_each(topic, schema, own, dict.fromkeys(self.others, arguments))

    def ask_each(
        self, topic: str, schema: type[T], own: Callable[[], T], arguments: Mapping[int, Iterable[object]]
    ) -> list[T]:
        for rank, given in arguments.items():
            self._send(rank, _Message(topic, list(given)))
        try:
            first = own()
        finally:
            answers = [self._receive(rank, _ARRIVAL_SECONDS) for rank in arguments]
        return [first, *(_opened(answer, schema) for answer in answers)]

    def ask(self, rank: int, topic: str, schema: type[T]) -> T:
        self._send(rank, _Message(topic, []))
        return _opened(self._receive(rank, _ARRIVAL_SECONDS), schema)

    def close(self) -> None:
        """Not a collective. A rank that waits for this one raises."""
        self._links.close()

    def _lead(self, name: str, lead: Callable[[], T]) -> T:
        try:
            for rank, called in enumerate(self.ask_all(_ARRIVAL, str, lambda: name)):
                if called != name:
                    calls = f"rank {self.members[0]} called {name}, and rank {self.members[rank]} {called}"
                    raise UsageError(f"{calls}: every rank must make the same calls")
            result = lead()
        except _RankFailedError as error:
            self._conclude(_Message(_OUTCOME, failure=error.failure))
            raise error.failure.as_error() from None
        except BaseException as error:
            self._conclude(_Message(_OUTCOME, failure=self._failure_of(error)))
            raise
        self._conclude(_Message(_OUTCOME, result))
        return result

    def _conclude(self, outcome: _Message) -> None:
        """The receipts matter: gloo drops what is still on its way when a rank closes."""
        self._links.deliver(self.others, pack(outcome), _ARRIVAL_SECONDS)

    def _follow(self, name: str, schema: type[T], handlers: Handlers) -> T:
        handlers = {**handlers, _ARRIVAL: lambda: name}
        own_error: BaseException | None = None
        message = self._receive(0, _ARRIVAL_SECONDS)
        while message.topic != _OUTCOME:
            arguments = conform(message.value, list[Any], "the first rank's question")
            try:
                answer = pack(_Message(message.topic, handlers[message.topic](*arguments)))
            except BaseException as error:
                own_error, answer = error, pack(_Message(message.topic, failure=self._failure_of(error)))
            self._links.send(0, answer, _OUTCOME_SECONDS)
            message = self._receive(0, _OUTCOME_SECONDS)
        self._links.acknowledge(0, _ARRIVAL_SECONDS)
        if message.failure is not None:
            raise own_error or message.failure.as_error()
        return conform(message.value, schema, "the first rank's result")

    def _failure_of(self, error: BaseException) -> Failure:
        rank = self.members[self.rank]
        kind, text = (type(error).__name__, str(error)) if isinstance(error, Error) else ("Error", repr(error))
        return Failure(kind, f"on rank {rank}: {text}".encode(errors="backslashreplace").decode())

    def _send(self, rank: int, message: _Message) -> None:
        self._links.send(rank, pack(message), _ARRIVAL_SECONDS)

    def _receive(self, rank: int, seconds: float) -> _Message:
        return unpack(self._links.receive(rank, seconds), _Message, f"a message from rank {self.members[rank]}")


def _opened(answer: _Message, schema: type[T]) -> T:
    if answer.failure is not None:
        raise _RankFailedError(answer.failure)
    return conform(answer.value, schema, "another rank's answer")
