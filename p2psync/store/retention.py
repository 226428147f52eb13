"""When to write a new snapshot, and which patches and versions to keep."""

from collections.abc import Iterable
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
    keep_versions: int | None = None
    max_disk: int | None = None  # bytes


NO_LIMITS = Limits()


def needs_compaction(
    log: tuple[Seal, ...], base: Position, snapshot_bytes: int, model_bytes: int, keep: int | None = None
) -> bool:
    replayed = [seal for seal in log if seal.position > base]
    needed_bytes = snapshot_bytes + sum(seal.patch_bytes for seal in replayed)
    most = REPLAY_LIMIT if keep is None else min(REPLAY_LIMIT, max(4 * keep, _LEAST_REPLAY))
    return len(replayed) >= most or needed_bytes > 2.5 * model_bytes + _SLACK_BYTES


def patches_to_keep(
    log: tuple[Seal, ...], base: Position, model_bytes: int, keep: int | None = None
) -> tuple[Seal, ...]:
    """All that a restart needs, and before those as many as cost a newcomer less than a snapshot would."""
    total, most = 0, min(LOG_LIMIT, keep or LOG_LIMIT)
    for count, seal in enumerate(reversed(log)):
        total += seal.patch_bytes
        is_useful = seal.header.parent != NOTHING and total <= _SNAPSHOT_SHARE * model_bytes and count < most
        if not (is_useful or seal.position > base or count < ALWAYS_KEPT):
            return log[len(log) - count :]
    return log


def versions_to_keep(whole: Iterable[Seal], tip: Seal, keep: int | None) -> set[Position]:
    """Of the versions that the disk can rebuild. By default, only those that a few small patches part from the tip."""
    seals = sorted({seal.position: seal for seal in whole}.values(), key=lambda seal: seal.position)
    if keep is not None:
        return {seal.position for seal in seals[-keep:]}
    return {
        seal.position
        for seal in seals[-DEFAULT_VERSIONS:]
        if abs(tip.total_bytes - seal.total_bytes) <= _DEFAULT_VERSIONS_SHARE * tip.header.model_bytes
    }
