"""When to write a new snapshot, and which patches and versions to keep."""

import re
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from p2psync.protocol.records import NOTHING, Position, Seal

REPLAY_LIMIT = 64  # patches after the snapshot; each costs a restart about one hash of the model
LOG_LIMIT = 1024
ALWAYS_KEPT = 4  # so that neighbours a step or two behind can finish what they are fetching
DEFAULT_VERSIONS = 12

_LEAST_REPLAY = 16  # for a small `keep_versions`: each compaction writes the whole model
_DEFAULT_VERSIONS_SHARE = 0.5  # of the model's bytes; so that by default there is one older snapshot at most
_SLACK_BYTES = 1 << 20
_SNAPSHOT_SHARE = 0.7  # of the model's bytes; about right for bf16, and only a threshold

KeepVersions: TypeAlias = int | Literal["default"]


class Limits(NamedTuple):
    """The limits on a home's disk that a node is started with."""

    keep_versions: KeepVersions | None = None  # None for what the home has stored
    max_disk: int | None = None  # bytes


class Retention(NamedTuple):
    """Which versions a home keeps. The home stores it, so that a start that does not repeat it loses nothing."""

    number: int | None = None  # of the newest versions; None for the default rules
    at_least: int = 0  # under the default rules, for a home that had so many before it stored anything

    def __str__(self) -> str:
        return f"default {self.at_least}" if self.number is None else str(self.number)

    @classmethod
    def parse(cls, text: str) -> "Retention":
        if match := re.fullmatch("default ([0-9]+)", text):
            return cls(None, int(match[1]))
        if not re.fullmatch("[1-9][0-9]*", text):
            raise ValueError("it names no number of versions")
        return cls(int(text))

    @classmethod
    def of_all(cls, whole: Collection[Seal]) -> "Retention":
        """Return a retention that keeps as many versions as these, and one more, so a rollback costs none of them."""
        positions = {seal.position for seal in whole}
        newest = max(whole, key=lambda seal: seal.position, default=None)
        is_default_enough = newest is None or versions_to_keep(whole, newest, cls()) == positions
        return cls(None, 0 if is_default_enough else len(positions) + 1)


NO_LIMITS = Limits()

BytesOf: TypeAlias = Callable[[Seal], int]  # how much of a patch a home has
_ALL_BYTES: BytesOf = attrgetter("patch_bytes")


def needs_compaction(
    log: tuple[Seal, ...],
    base: Position,
    snapshot_bytes: int,
    model_bytes: int,
    keep: int | None = None,
    bytes_of: BytesOf = _ALL_BYTES,
) -> bool:
    """Whether the patches after the base would make a restart too slow, or take too much disk."""
    replayed = [seal for seal in log if seal.position > base]
    needed_bytes = snapshot_bytes + sum(map(bytes_of, replayed))
    most = REPLAY_LIMIT if keep is None else min(REPLAY_LIMIT, max(4 * keep, _LEAST_REPLAY))
    return len(replayed) >= most or needed_bytes > 2.5 * model_bytes + _SLACK_BYTES


def patches_to_keep(
    log: tuple[Seal, ...], base: Position, model_bytes: int, keep: int | None = None, bytes_of: BytesOf = _ALL_BYTES
) -> tuple[Seal, ...]:
    """Choose the patches that a restart needs, and before those as many as cost a newcomer less than a snapshot."""
    total = 0
    most = min(LOG_LIMIT, keep or LOG_LIMIT)
    for count, seal in enumerate(reversed(log)):
        total += bytes_of(seal)
        is_useful = seal.header.parent != NOTHING and total <= _SNAPSHOT_SHARE * model_bytes and count < most
        if not (is_useful or seal.position > base or count < ALWAYS_KEPT):
            return log[len(log) - count :]
    return log


def versions_to_keep(whole: Iterable[Seal], tip: Seal, retention: Retention) -> set[Position]:
    """Choose among the versions that the disk can rebuild. By default, those within a few small patches of the tip."""
    seals = sorted({seal.position: seal for seal in whole}.values(), key=lambda seal: seal.position)
    if retention.number is not None:
        return {seal.position for seal in seals[-retention.number :]}
    near_the_tip = [
        seal
        for seal in seals[-DEFAULT_VERSIONS:]
        if abs(tip.total_bytes - seal.total_bytes) <= _DEFAULT_VERSIONS_SHARE * tip.header.model_bytes
    ]
    return {seal.position for seal in (*near_the_tip, *seals[::-1][: retention.at_least])}
