"""Exchanges: calls that start and cancel many tasks at an engine, and that are answered by whatever news it has.

A task is one request. So one signature covers many requests, a short one never waits for a long one, and streams pass
through any node that forwards calls. protocol/calls.md has the rules.
"""

from collections.abc import Iterator
from typing import Annotated, Generic, TypeVar

import msgspec

from p2psync.codec.packing import Count
from p2psync.protocol.rollouts import Delta

T = TypeVar("T")

HELD_EXCHANGES = 2  # that an engine keeps unanswered, so that one is at hand while the answer to the other travels
BUNDLE_BYTES = 2 << 20  # of requests or replies in one payload, unless one alone is larger


class Task(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One request, with the number by which the session knows it."""

    id: Count
    request: msgspec.Raw  # a `Request`. It is decoded apart, so that a bad one fails alone
    is_streamed: bool = False


class Exchange(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The payload of a call to an engine that has `Ability.EXCHANGES`."""

    session: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    number: Count  # from 0 within its session
    answered: Count = 0  # how many of the session's answers the trainer has had
    start: list[Task] = []
    cancel: list[Count] = []


class News(msgspec.Struct, frozen=True, omit_defaults=True):
    """The payload of the answer to an `Exchange`. Both lists have a task's id beside each item."""

    number: Count  # from 0 within its session
    deltas: list[tuple[Count, Delta]] = []
    replies: list[tuple[Count, msgspec.Raw]] = []  # each a `Reply`, which ends its task


class InOrder(Generic[T]):
    """Puts a session's exchanges, or its news, back in order: a small call can overtake a large one."""

    def __init__(self) -> None:
        self.count = 0  # of those that have been given out
        self._early: dict[int, T] = {}

    def is_new(self, number: int) -> bool:
        return number >= self.count and number not in self._early

    def add(self, number: int, item: T) -> Iterator[T]:
        """Takes an item, and yields each whose turn has now come."""
        self._early[number] = item
        while self.count in self._early:
            self.count += 1
            yield self._early.pop(self.count - 1)
