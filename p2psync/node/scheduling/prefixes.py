"""Which engines have seen which starts of prompts, so that the turns of an episode go where their cache is."""

from collections.abc import Sequence

import msgspec

from p2psync.bounded import BoundedDict
from p2psync.protocol.rollouts import Prompt

_SHORTEST = {"tokens": 16, "bytes": 64}  # an engine caches nothing shorter than a block
_GROWTH = 1.2
_REMEMBERED_MARKS = 1 << 17
_MARKS_PER_PROMPT = 6  # its longest ones. A later turn matches these, and a shared system prompt is soon everywhere
_ENGINES_PER_MARK = 4


def marks_of(prompt: Prompt) -> list[int]:
    """Returns hashes of ever longer starts of a prompt. Two prompts have the same marks as far as they agree."""
    content: Sequence[int]
    if prompt.tokens is not None:
        content = tuple(prompt.tokens)
    elif prompt.messages is not None:
        content = b"".join(map(msgspec.msgpack.encode, prompt.messages))
    else:
        content = (prompt.text or "").encode()
    marks = [0]
    start = 0
    stop = _SHORTEST["bytes" if prompt.tokens is None else "tokens"]
    while stop <= len(content):
        marks.append(hash((marks[-1], content[start:stop])))
        start = stop
        stop = int(stop * _GROWTH)
    return marks[1:]


class PrefixIndex:
    """Remembers, for the latest marks, the engines that were given them. `JobQueue` owns it."""

    def __init__(self) -> None:
        self._engines = BoundedDict[int, tuple[bytes, ...]](_REMEMBERED_MARKS)

    def note(self, marks: list[int], engine: bytes) -> None:
        for mark in marks[-_MARKS_PER_PROMPT:]:
            others = (each for each in self._engines.pop(mark, ()) if each != engine)
            self._engines[mark] = (engine, *others)[:_ENGINES_PER_MARK]

    def seen_by(self, marks: list[int]) -> tuple[bytes, ...]:
        """Returns the engines that have seen the longest start of this prompt that any has."""
        return next((self._engines[mark] for mark in reversed(marks) if mark in self._engines), ())
