"""Whether the files that a node cannot do without fit `max_disk`, with room left to write the next snapshot."""

from dataclasses import dataclass

from p2psync.errors import NodeError, NoRoomError
from p2psync.protocol.records import NOTHING, Seal
from p2psync.store.home.quota import SMALL_FILE_BYTES

_PATCHES_AHEAD = 4  # that may arrive while a compaction runs


class DiskLimitError(NoRoomError):
    """`max_disk` is too small, whatever gives way."""


class CompactionNeededError(NodeError):
    """A patch must wait until a compaction, or the end of other patches in transit, has made room."""


@dataclass(frozen=True)
class Needs:
    model_bytes: int
    stored: int  # the snapshot, the patches after it, and the segments that are still to come

    def with_patches(self, size: int) -> int:
        return self.stored + size + _whole_copy(self.model_bytes) + SMALL_FILE_BYTES


def require_disk(limit: int | None, model_bytes: int) -> None:
    """Two snapshots, for a compaction, and some patches."""
    least = Needs(model_bytes, _whole_copy(model_bytes)).with_patches(model_bytes // 16)
    if limit is not None and limit < least:
        needs = f"weights of {_text(model_bytes)} need at least {_text(least)} of disk"
        raise DiskLimitError(_too_small(limit, needs, model_bytes))


def describe_refusal(limit: int, version: int, model_bytes: int) -> str:
    """With no size of the patch, which may not be known yet."""
    return _too_small(limit, f"the patch of version {version} needs more", model_bytes)


def headroom(log: tuple[Seal, ...], model_bytes: int) -> int:
    """To keep free for the next patches, judged by the last ones."""
    recent = [seal.patch_bytes for seal in log[-_PATCHES_AHEAD:] if seal.header.parent != NOTHING]
    largest = max(recent, default=0)
    return max(largest, min(_PATCHES_AHEAD * largest, model_bytes // 4))


def _whole_copy(model_bytes: int) -> int:
    """Of weights that do not compress, with their headers, hashes and tables."""
    return model_bytes + model_bytes // 64 + (64 << 10)


def _too_small(limit: int, needs: str, model_bytes: int) -> str:
    ample = Needs(model_bytes, _whole_copy(model_bytes)).with_patches(_whole_copy(model_bytes))
    advice = f"; {_text(ample)} leaves room for any patch" if ample > limit else ""
    return f"max_disk is {limit:,} bytes, but {needs}{advice}"


def _text(size: int) -> str:
    """Rounded up, so that it can be given as the limit."""
    unit, hundredth = ("GB", 10**7) if size >= 10**9 else ("MB", 10**4)
    return f"{-(-size // hundredth) / 100:.2f} {unit}"
