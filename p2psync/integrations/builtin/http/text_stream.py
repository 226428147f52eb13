"""Turning tokens into text as they are generated, and finding stop strings."""

from collections.abc import Callable, Sequence

_LEAD_TOKENS = 4  # of the prompt: some tokenizers drop the space before a first word
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The text of one choice, which a `CompletionJob` feeds with tokens.

    It holds back half a character, and whatever could turn out to be the start of a stop string.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: list[int], stops: list[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._read = prompt[-_LEAD_TOKENS:]
        self._unread = list[int]()
        self._held = ""
        self.length = 0  # of all that has been decoded
        self.has_stopped = False

    def add(self, token: int, is_last: bool) -> str:
        """Takes the next token, and returns the text that can be sent now."""
        self._unread.append(token)
        new = self._decode(self._read + self._unread)[len(self._decode(self._read)) :]
        if new and (is_last or not new.endswith(_UNFINISHED)):
            self._read = self._unread
            self._unread = []
            self._held += new
            self.length += len(new)
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self.has_stopped = True
            return self._held[: min(found)]
        starts = (at for at in range(len(self._held)) if any(each.startswith(self._held[at:]) for each in self._stops))
        safe = len(self._held) if is_last else next(starts, len(self._held))
        text = self._held[:safe]
        self._held = self._held[safe:]
        return text
