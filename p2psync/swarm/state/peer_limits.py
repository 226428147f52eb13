"""How much work one neighbour may cause. docs/guarantees.md lists these limits, which are far above honest use."""

from dataclasses import dataclass, field
from functools import partial

from p2psync.throttling import Allowance

_PIECE_BYTES_PER_MESSAGE = 2048
_PIECE_BYTES_PER_ANSWER_BYTE = 64


@dataclass(slots=True)
class Budget:
    """Only running out of `messages` gets a ban. The rest an honest node might spend on behalf of a faulty one."""

    messages: Allowance = field(default_factory=partial(Allowance, 2000, 30_000))  # and each piece that one names
    answer_bytes: Allowance = field(default_factory=partial(Allowance, 1 << 20, 8 << 20))  # seals, parts, bitmaps
    manifests: Allowance = field(default_factory=partial(Allowance, 1, 8))  # and each MiB of their hashes
    records: Allowance = field(default_factory=partial(Allowance, 2000, 16_000))
    reports: Allowance = field(default_factory=partial(Allowance, 2000, 8000))
    new_reporters: Allowance = field(default_factory=partial(Allowance, 100, 4000))
    peer_lists: Allowance = field(default_factory=partial(Allowance, 2, 16))
    extra_dials: Allowance = field(default_factory=partial(Allowance, 0.5, 48))
    repeats: Allowance = field(default_factory=partial(Allowance, 2, 64))  # of pieces that it has been sent
    late_chunks: Allowance = field(default_factory=partial(Allowance, 1, 64))

    def earn(self, piece_bytes: int) -> None:
        """A fast link needs more messages, so the limits grow with the data that moves."""
        self.messages.give_back(piece_bytes / _PIECE_BYTES_PER_MESSAGE)
        self.answer_bytes.give_back(piece_bytes / _PIECE_BYTES_PER_ANSWER_BYTE)
