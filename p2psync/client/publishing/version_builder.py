"""Turning a live model, a checkpoint or a kept version into the items of the next version, cast as asked."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from p2psync.client.cast_checkpoint import CastCheckpoint
from p2psync.client.checkpoints import open_checkpoint
from p2psync.client.publishing.submit_changes import ChangeSubmitter
from p2psync.client.publishing.version_warnings import VersionWarnings
from p2psync.codec.choice import CodecSetting
from p2psync.codec.dtypes import float_dtype
from p2psync.errors import UsageError
from p2psync.ipc.lease import Lease
from p2psync.protocol.records import Position
from p2psync.store.disk.kept_versions import KeptVersion
from p2psync.tensors.capturing.items import Batch, Batches, CaptureItem, HostItem, ShardItem, file_items, source_items
from p2psync.tensors.capturing.version_checks import checked_batches
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import CONFIG

if TYPE_CHECKING:
    import torch

    from p2psync.tensors.capturing.live_weights import LiveWeightsReader


ItemBatches = Iterator[Iterable[CaptureItem]]  # each batch must be captured whole before the next is asked for
# Makes a live model's items whole. It is given this process's own batches, the version's config, the lease, and
# whether private copies of the weights hold the lease's version.
GatherItems = Callable[[Batches, bytes | None, Lease, bool], ItemBatches]


class Submitted(NamedTuple):
    """A version that the node has accepted, and what the caller is to be warned of."""

    position: Position
    warnings: list[Warning]


class VersionBuilder:
    """Reads and casts the weights of each version, has `ChangeSubmitter` submit them, and collects the warnings.

    It owns the cast's settings and plan, and the reader with any copy of the weights. Each `Publisher` has one.
    `LocalPublisher` submits with it, and a rank without the node only takes `own_batches` from it.
    """

    def __init__(self, scratch: Path, codec: CodecSetting, baseline: Literal["host", "device"]) -> None:
        self._submitter = ChangeSubmitter(scratch, codec)
        self.baseline_place = baseline
        self.threads = 1
        self.keep_dtype: list[str] = []
        self._dtype: str | torch.dtype | None = None
        self._baseline_at: Position | None = None  # the version that private copies hold, on a device or of shards
        self._target: str | None = None  # `dtype`, as safetensors names it
        self._plan: CastPlan | None = None  # of the latest version, if that was cast
        self._warnings = VersionWarnings()

    @property
    def dtype(self) -> "str | torch.dtype | None":
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: "str | torch.dtype | None") -> None:
        self._target = None if dtype is None else float_dtype(dtype)  # a wrong one is refused before anything changes
        self._dtype = dtype
        self._plan = None
        self._baseline_at = None

    def submit(
        self, lease: Lease, weights: Any, files: Mapping[str, bytes], step: int | None, gather: GatherItems
    ) -> Submitted:
        """Submit a live model or the checkpoint at a path, with the side files."""
        is_baseline_current = self._baseline_at == lease.position
        self._baseline_at = None
        is_checkpoint = isinstance(weights, str | os.PathLike)
        if is_checkpoint:
            batches = self._checkpoint_batches(weights, files)
        else:
            batches = self._live_batches(weights, files, gather, lease, is_baseline_current)
        batches = checked_batches(batches)
        position, capture, fp32_share_changed = self._submitter.submit(lease, batches, step, self.threads)
        self._baseline_at = None if is_checkpoint else position
        warnings = self._warnings.of_nonfinite(position.version, capture.nonfinite)
        if self._dtype is None:
            warnings += self._warnings.of_uncast_fp32(fp32_share_changed)
        warnings += self._warnings.of_cast(self._plan, bool(self.keep_dtype))
        return Submitted(position, warnings)

    def submit_kept(self, lease: Lease, kept: KeptVersion) -> Submitted:
        """Submit a kept version as it was signed, with no cast and no added file. Private copies become stale."""
        position, capture, _ = self._submitter.submit(lease, [source_items(kept)], kept.seal.step, self.threads)
        return Submitted(position, self._warnings.of_nonfinite(position.version, capture.nonfinite))

    def own_batches(self, weights: Any, is_baseline_current: bool, has_node: bool) -> Batches:
        """Return a function that, given the version's config, yields this process's items of the live weights."""

        def batches(config: bytes | None) -> Iterator[Batch]:
            from p2psync.tensors.capturing.live_weights import plan_for
            from p2psync.tensors.capturing.model_checks import check_publishable

            check_publishable(weights)
            if self._target is not None:
                self._plan = plan_for(weights, self._target, self.keep_dtype, config)
            yield from self._reader.batches(weights, self._plan, is_baseline_current, has_node, self.threads)

        return batches

    def drop_baseline(self) -> None:
        """Free any copy of the weights on a device."""
        vars(self).pop("_reader", None)

    def _checkpoint_batches(self, path: Any, files: Mapping[str, bytes]) -> ItemBatches:
        """Yield a single list, whose entries tell the version's size before any item is read."""
        source = open_checkpoint(path)
        if self._target is not None:
            source = CastCheckpoint(source, self._target, self.keep_dtype, files.get(CONFIG))
            self._plan = source.plan
        added = {name: content for name, content in files.items() if name not in source.table.files}
        yield [*source_items(source), *self._file_items(added)]

    def _live_batches(
        self, weights: Any, files: Mapping[str, bytes], gather: GatherItems, lease: Lease, is_baseline_current: bool
    ) -> ItemBatches:
        from p2psync.tensors.huggingface.config_files import config_files

        own = self.own_batches(weights, is_baseline_current, has_node=True)
        yield from gather(own, files.get(CONFIG), lease, is_baseline_current)
        yield self._file_items({**config_files(weights), **files})

    def _file_items(self, files: dict[str, bytes]) -> Iterator[HostItem]:
        if self._target is not None and CONFIG in files:
            files = files | {CONFIG: stating_dtype(files[CONFIG], self._target)}
        return file_items(files)

    @cached_property
    def _reader(self) -> "LiveWeightsReader":
        from p2psync.tensors.capturing.live_weights import LiveWeightsReader

        return LiveWeightsReader(self.baseline_place)


def whole_items(own: Batches, config: bytes | None, lease: Lease, is_baseline_current: bool) -> ItemBatches:
    """The `GatherItems` of a process that publishes alone, and so must have every tensor whole."""
    return (map(_unsharded, batch) for batch in own(config))


def _unsharded(item: CaptureItem | ShardItem) -> CaptureItem:
    if isinstance(item, ShardItem):
        advice = "make the Publisher on every rank, without distributed=False, or pass whole tensors"
        raise UsageError(f"{item.entry.name!r} is sharded over other ranks: {advice}")
    return item
