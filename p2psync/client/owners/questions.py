"""Asking every rank's `Participant` one question, with an argument that has the type of the method's parameter."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar, get_type_hints

from p2psync.client.distributed.ranks import Handlers, Ranks
from p2psync.client.owners.participant import Participant
from p2psync.codec.packing import conform

A = TypeVar("A")
R = TypeVar("R")

Question = Callable[[Participant, A], R]  # one of the methods in `Participant.topics`


class Questions:
    """The first rank's line to all participants, of which it calls its own directly."""

    def __init__(self, ranks: Ranks, own: Participant) -> None:
        self._ranks = ranks
        self._own = own

    def ask_all(self, question: Question[A, R], argument: A) -> list[R]:
        return self.ask_each(question, [argument] * len(self._ranks.members))

    def ask_each(self, question: Question[A, R], arguments: Sequence[A]) -> list[R]:
        return list(self.ask_some(question, dict(enumerate(arguments))).values())

    def ask_some(self, question: Question[A, R], by_rank: Mapping[int, A]) -> dict[int, R]:
        """Returns the answers by rank, in order. The ranks work on theirs at the same time."""
        others = {rank: [by_rank[rank]] for rank in sorted(by_rank) if rank}
        own: Callable[[], Any] = partial(question, self._own, by_rank[0]) if 0 in by_rank else lambda: None
        answers = self._ranks.ask_each(question.__name__, _types_of(question.__name__)[1], own, others)
        return {rank: answer for rank, answer in zip([0, *others], answers, strict=True) if rank in by_rank}


def handlers_of(participant: Participant) -> Handlers:
    def answer(topic: str, argument: object) -> object:
        return getattr(participant, topic)(conform(argument, _types_of(topic)[0], "the first rank's question"))

    return {topic: partial(answer, topic) for topic in Participant.topics}


@cache
def _types_of(topic: str) -> tuple[Any, Any]:
    """Returns those of a question's argument and of its answer."""
    argument, answer = get_type_hints(getattr(Participant, topic)).values()
    return argument, answer
