"""The arithmetic of `max_disk`: whether the files that a node needs fit, with space to write the next snapshot."""

from dataclasses import dataclass

from p2psync.errors import NodeError, NoRoomError
from p2psync.protocol.records import NOTHING, Seal
from p2psync.store.home.quota import SMALL_FILE_BYTES
from p2psync.store.retention import BytesOf

_PATCHES_AHEAD = 4  # that may arrive while a compaction runs


class DiskLimitError(NoRoomError):
    """`max_disk` is too small, whatever is evicted."""


class CompactionNeededError(NodeError):
    """A patch must wait until a compaction, or the end of other patches in transit, has freed space."""


@dataclass(frozen=True)
class DiskNeeds:
    """The files that a node cannot evict, in bytes."""

    model_bytes: int
    stored: int  # the snapshot, the patches after it, and the segments that are still to come

    def with_patches(self, size: int) -> int:
        """Return the least `max_disk` that also allows `size` bytes of new patches, and a compaction."""
        return self.stored + size + _whole_copy(self.model_bytes) + SMALL_FILE_BYTES


def least_disk(model_bytes: int) -> int:
    """Return the space for two snapshots, as during a compaction, and for some patches."""
    return DiskNeeds(model_bytes, _whole_copy(model_bytes)).with_patches(model_bytes // 16)


def require_disk(limit: int | None, model_bytes: int, mapped_bytes: int = 0) -> None:
    """Raise `DiskLimitError` unless the limit allows `least_disk`, beside a mapped file of the weights."""
    least = least_disk(model_bytes) + mapped_bytes
    if limit is not None and limit < least:
        needs = f"weights of {_text(model_bytes)} need at least {_text(least)} of disk"
        needs += ", with their mapped file" if mapped_bytes else ""
        raise DiskLimitError(_too_small(limit, needs, model_bytes, mapped_bytes))


def describe_refusal(limit: int, version: int, model_bytes: int, mapped_bytes: int) -> str:
    """Word the refusal of a patch. It gives no size for the patch, since that may not be known yet."""
    return _too_small(limit, f"the patch of version {version} needs more", model_bytes, mapped_bytes)


def bytes_for_next_patches(log: tuple[Seal, ...], model_bytes: int, bytes_of: BytesOf) -> int:
    """Estimate the space to keep free for the next patches, from the last ones."""
    recent = [bytes_of(seal) for seal in log[-_PATCHES_AHEAD:] if seal.header.parent != NOTHING]
    largest = max(recent, default=0)
    return max(largest, min(_PATCHES_AHEAD * largest, model_bytes // 4))


def _whole_copy(model_bytes: int) -> int:
    """Return the size of a snapshot of weights that do not compress, with its headers, hashes and table."""
    return model_bytes + model_bytes // 64 + (64 << 10)


def _too_small(limit: int, needs: str, model_bytes: int, mapped_bytes: int) -> str:
    ample = DiskNeeds(model_bytes, _whole_copy(model_bytes)).with_patches(_whole_copy(model_bytes)) + mapped_bytes
    advice = f"; {_text(ample)} leaves room for any patch" if ample > limit else ""
    return f"max_disk is {limit:,} bytes, but {needs}{advice}"


def _text(size: int) -> str:
    """Format a size, rounded up so that it can be given as the limit."""
    if size >= 10**9:
        unit = "GB"
        hundredth = 10**7
    else:
        unit = "MB"
        hundredth = 10**4
    return f"{-(-size // hundredth) / 100:.2f} {unit}"
