"""When to write a new snapshot, and which patches to keep."""

from p2psync.protocol.records import NOTHING, Position, Seal

REPLAY_LIMIT = 64  # patches after the snapshot; each costs a restart about one hash of the model
LOG_LIMIT = 1024
ALWAYS_KEPT = 4  # so that neighbours a step or two behind can finish what they are fetching

_SLACK_BYTES = 1 << 20
_SNAPSHOT_SHARE = 0.7  # of the model's bytes; about right for bf16, and only a threshold


def needs_compaction(log: tuple[Seal, ...], base: Position, snapshot_bytes: int, model_bytes: int) -> bool:
    replayed = [seal for seal in log if seal.position > base]
    needed_bytes = snapshot_bytes + sum(seal.patch_bytes for seal in replayed)
    return len(replayed) >= REPLAY_LIMIT or needed_bytes > 2.5 * model_bytes + _SLACK_BYTES


def patches_to_keep(log: tuple[Seal, ...], base: Position, model_bytes: int) -> tuple[Seal, ...]:
    """All that a restart needs, and before those as many as cost a newcomer less than a snapshot would."""
    total = 0
    for count, seal in enumerate(reversed(log)):
        total += seal.patch_bytes
        is_useful = seal.header.parent != NOTHING and total <= _SNAPSHOT_SHARE * model_bytes and count < LOG_LIMIT
        if not (is_useful or seal.position > base or count < ALWAYS_KEPT):
            return log[len(log) - count :]
    return log
