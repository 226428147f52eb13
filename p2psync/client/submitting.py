"""Making one version: capturing weights against the node's, and handing over the changes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from p2psync.client.checkpoints import open_checkpoint
from p2psync.client.delivery import Delivery
from p2psync.client.distributed.merging import Merger
from p2psync.client.distributed.ranks import Ranks
from p2psync.client.distributed.shards import Batch, ShardPiece, Shards
from p2psync.client.live.capture import AnyPiece, Capture, Piece, Tie, file_pieces, source_pieces
from p2psync.client.local.session import Lease
from p2psync.codec.choice import CodecSetting
from p2psync.errors import UsageError
from p2psync.protocol.records import Position
from p2psync.store.kept import KeptVersion

if TYPE_CHECKING:
    import torch

    from p2psync.client.live.casting import Caster


class Submitted(NamedTuple):
    position: Position
    findings: list[Warning]


class Submitter:
    """Each rank has one. Only that of the rank with the node submits."""

    def __init__(
        self, scratch: Path, ranks: Ranks | None, codec: CodecSetting, baseline: Literal["host", "device"]
    ) -> None:
        self._delivery = Delivery(scratch, codec)
        self._ranks = ranks
        self._baseline = baseline
        self.threads = 1
        self.keep_dtype: list[str] = []  # the caster reads this very list
        self._dtype: str | torch.dtype | None = None
        self._baseline_at: Position | None = None  # the version that private copies hold, on a device or of shards
        self._has_warned = False

    @property
    def dtype(self) -> "str | torch.dtype | None":
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: "str | torch.dtype | None") -> None:
        if dtype is not None:
            from p2psync.client.live.casting import target_dtype

            target_dtype(dtype)  # a wrong one is refused before anything changes
        self._dtype, self._baseline_at = dtype, None
        vars(self).pop("_caster", None)

    def submit(
        self, lease: Lease, weights: Any, files: Mapping[str, bytes], step: int | None, shards: Shards
    ) -> Submitted:
        is_baseline_current, self._baseline_at = self._baseline_at == lease.position, None
        if is_checkpoint := isinstance(weights, str | os.PathLike):
            batches = self._checkpoint_batches(weights, files)
        else:
            batches = self._live_batches(weights, files, shards, lease, is_baseline_current)
        position, capture, fp32_share_changed = self._delivery.deliver(lease, batches, step, self.threads)
        self._baseline_at = None if is_checkpoint else position
        return Submitted(position, [*_nonfinite_findings(position, capture), *self._fp32_findings(fp32_share_changed)])

    def submit_again(self, lease: Lease, kept: KeptVersion) -> Submitted:
        """As it was signed: nothing is cast, and no file is added. Private copies then hold another version."""
        position, capture, _ = self._delivery.deliver(lease, [source_pieces(kept)], kept.seal.step, self.threads)
        return Submitted(position, _nonfinite_findings(position, capture))

    def own_batches(self, weights: Any, is_baseline_current: bool) -> Iterator[Batch]:
        from p2psync.client.live.refusals import check_publishable

        check_publishable(weights)
        yield from self._caster.batches(weights, is_baseline_current)

    def _checkpoint_batches(self, path: Any, files: Mapping[str, bytes]) -> Iterator[Iterable[AnyPiece]]:
        source = open_checkpoint(path)
        yield self._recast(source_pieces(source))
        yield self._recast(file_pieces({name: it for name, it in files.items() if name not in source.table.files}))

    def _live_batches(
        self, weights: Any, files: Mapping[str, bytes], shards: Shards, lease: Lease, is_baseline_current: bool
    ) -> Iterator[Iterable[AnyPiece]]:
        from p2psync.client.live.configs import config_files

        shards.batches = self.own_batches(weights, is_baseline_current)
        if self._ranks is None:
            yield from (map(_unsharded, batch) for batch in shards.batches)
        else:
            yield from Merger(self._ranks, shards, lease).batches(is_baseline_current)
        yield self._recast(file_pieces({**config_files(weights), **files}))

    def _recast(self, pieces: Iterable[Piece | Tie]) -> Iterable[Piece | Tie]:
        return pieces if self._dtype is None else map(self._caster.recast, pieces)

    def _fp32_findings(self, share_changed: float) -> list[Warning]:
        if self._dtype is not None or share_changed <= 0.5 or self._has_warned:
            return []
        self._has_warned = True
        advice = "If the workers run in bf16, pass dtype='bfloat16': patches then shrink about a hundredfold."
        return [UserWarning(f"Most fp32 weights changed, so this patch is nearly as large as the model. {advice}")]

    @cached_property
    def _caster(self) -> "Caster":
        from p2psync.client.live.casting import Caster
        from p2psync.client.live.device import Baseline

        has_node = self._ranks is None or self._ranks.is_first
        return Caster(self._dtype, self.keep_dtype, Baseline(self._baseline), has_node)


def _nonfinite_findings(position: Position, capture: Capture) -> list[Warning]:
    if not capture.nonfinite:
        return []
    first, *others = capture.nonfinite
    where = f"{first!r} and {len(others)} more" if others else repr(first)
    finding = f"Version {position.version} has new NaN or infinite values in tensor {where}."
    return [RuntimeWarning(f"{finding} They are sent as they are.")]


def _unsharded(piece: AnyPiece | ShardPiece) -> AnyPiece:
    if isinstance(piece, ShardPiece):
        advice = "make the Publisher on every rank, without distributed=False, or pass whole tensors"
        raise UsageError(f"{piece.entry.name!r} is sharded over other ranks: {advice}")
    return piece
