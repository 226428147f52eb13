"""The rate limits on the work that one neighbour may cause. docs/limits.md lists them."""

from dataclasses import dataclass, field
from functools import partial

from p2psync.throttling import TokenBucket

_PIECE_BYTES_PER_MESSAGE = 2048
_PIECE_BYTES_PER_ANSWER_BYTE = 64


@dataclass(slots=True)
class PeerRateLimits:
    """A token bucket for each kind of work, far above honest use. Each `Neighbour` has a set, which handlers charge.

    Only running out of `messages` gets a ban, since an honest node might spend the others on behalf of a faulty one.
    """

    messages: TokenBucket = field(default_factory=partial(TokenBucket, 2000, 30_000))  # and each piece that one names
    answer_bytes: TokenBucket = field(default_factory=partial(TokenBucket, 1 << 20, 8 << 20))  # seals, parts, bitmaps
    manifests: TokenBucket = field(default_factory=partial(TokenBucket, 1, 8))  # and each MiB of their hashes
    records: TokenBucket = field(default_factory=partial(TokenBucket, 2000, 16_000))
    reports: TokenBucket = field(default_factory=partial(TokenBucket, 2000, 8000))
    new_reporters: TokenBucket = field(default_factory=partial(TokenBucket, 100, 4000))
    peer_lists: TokenBucket = field(default_factory=partial(TokenBucket, 2, 16))
    extra_dials: TokenBucket = field(default_factory=partial(TokenBucket, 0.5, 48))
    introductions_asked: TokenBucket = field(default_factory=partial(TokenBucket, 2, 48))
    punches: TokenBucket = field(default_factory=partial(TokenBucket, 0.5, 32))  # failed ones that it brought about
    repeats: TokenBucket = field(default_factory=partial(TokenBucket, 2, 64))  # of pieces that it has been sent
    late_chunks: TokenBucket = field(default_factory=partial(TokenBucket, 1, 64))

    def earn(self, piece_bytes: int) -> None:
        """Give tokens back for a piece that has moved, since a fast link needs more messages."""
        self.messages.give_back(piece_bytes / _PIECE_BYTES_PER_MESSAGE)
        self.answer_bytes.give_back(piece_bytes / _PIECE_BYTES_PER_ANSWER_BYTE)
