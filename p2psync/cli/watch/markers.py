"""The marker files with which trainers say that a checkpoint is whole."""

import re
from contextlib import suppress
from pathlib import Path

from p2psync.cli.watch.listing import Stamp, numbered_in, saved_at, weights_in
from p2psync.errors import CheckpointError
from p2psync.system.text_files import read_text

MARKER = "STABLE"  # prime-rl writes it last, into broadcasts/step_N

_TRACKER = "latest_checkpointed_iteration.txt"  # verl and Megatron write a step's number there once it is saved
_TRACKED = re.compile(r"(?:global_step|iter)_([0-9]+)")


def has_marker(stamp: Stamp) -> bool:
    """Whether the checkpoint has a marker. One that is older than the weights is left from an earlier save."""
    return any(name == MARKER.encode() and when >= saved_at(weights_in(stamp)) for name, _, when in stamp)


def signs_of_a_marker_to_come(path: Path, did_the_last_have_one: bool) -> int:
    """How many things say that this checkpoint's trainer writes the marker. Its own counts too, even if stale."""
    if not path.is_dir():
        return 0
    has_one_beside = any((each / MARKER).exists() for each in numbered_in(path.parent))
    is_a_broadcast = path.parent.name == "broadcasts" and path.name.startswith("step_")
    return did_the_last_have_one + has_one_beside + is_a_broadcast


def is_marker_awaited(path: Path, did_the_last_have_one: bool) -> bool:
    """Whether the checkpoint lacks a marker that its trainer is sure to write. One sign alone may be chance."""
    return not (path / MARKER).exists() and signs_of_a_marker_to_come(path, did_the_last_have_one) > 1


def why_not_tracked(path: Path) -> str | None:
    """Why the trainer's tracker file shows this step to be unfinished, or None."""
    if step := _TRACKED.fullmatch(path.name):
        with suppress(CheckpointError, ValueError):
            latest = int(read_text(path.parent / _TRACKER, CheckpointError))
            if latest < int(step[1]):
                return f"the trainer's {_TRACKER} still says {latest}"
    return None
