"""Turning tokens into text as they are generated, and finding stop strings."""

from collections.abc import Callable, Sequence

_LEAD_TOKENS = 4  # of the prompt: some tokenizers drop the space before a first word
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The text of one sample, which its `GrowingRollout` feeds with tokens.

    It holds back half a character, and whatever could turn out to be the start of a stop string.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: list[int], stops: Sequence[str], keeps_stop: bool = False
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._read = prompt[-_LEAD_TOKENS:]
        self._unread = list[int]()
        self._held = ""
        self.has_stopped = False

    def whole(self, tokens: list[int]) -> str:
        """Returns the text of the tokens that follow those which it has read, with no regard to stop strings."""
        return self._decode(self._read + tokens)[len(self._decode(self._read)) :]

    def add(self, token: int, is_last: bool, may_stop: bool = True) -> str:
        """Takes the next token, and returns the text that can be sent now."""
        self._unread.append(token)
        new = self.whole(self._unread)
        if new and (is_last or not new.endswith(_UNFINISHED)):
            self._read = self._unread
            self._unread = []
            self._held += new
        found = [(self._held.index(stop), stop) for stop in self._stops if may_stop and stop in self._held]
        if found:
            self.has_stopped = True
            start, stop = min(found)
            return self._held[:start] + (stop if self._keeps_stop else "")
        starts = (at for at in range(len(self._held)) if self._could_become_a_stop(self._held[at:]))
        safe = len(self._held) if is_last else next(starts, len(self._held))
        text = self._held[:safe]
        self._held = self._held[safe:]
        return text

    def _could_become_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
