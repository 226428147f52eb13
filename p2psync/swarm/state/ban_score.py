"""When a neighbour has sent enough bad data to be banned. `peers/bans.py` keeps the bans."""

_SCORE_TO_BAN = 6.0
_FORGIVEN_PER_GOOD_HASH = 0.25


class PeerFault(Exception):
    """The neighbour whose message is being handled broke the rules, and is to be banned."""


class BanScore:
    """Scores one neighbour's pieces. One bad hash may be a flipped bit, but over one in five is a fault."""

    def __init__(self) -> None:
        self._score = 0.0

    def judge_hash(self, is_good: bool) -> None:
        """Count a piece, and raise `PeerFault` if that brings the score to the limit."""
        if is_good:
            self._score = max(self._score - _FORGIVEN_PER_GOOD_HASH, 0.0)
        else:
            self._score += 1
        if self._score >= _SCORE_TO_BAN:
            raise PeerFault("it keeps sending data that fails its hash")
