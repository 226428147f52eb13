"""Transferring a few of a mirror's objects at a time."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

from p2psync.errors import Error

T = TypeVar("T")

BLOCKS_AT_ONCE = 8  # which bounds the memory that a transfer takes


async def for_each_concurrently(work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Run `work` on each item, `BLOCKS_AT_ONCE` at a time.

    After an error, no more items are started. Those that are under way finish, and then the first error is raised.
    """
    remaining = iter(items)  # shared by the tasks, so each item goes to one of them
    errors: list[Error | OSError] = []

    async def work_on_remaining() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                await work(item)
        except (Error, OSError) as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(BLOCKS_AT_ONCE):
            nursery.start_soon(work_on_remaining)
    if errors:
        raise errors[0]
