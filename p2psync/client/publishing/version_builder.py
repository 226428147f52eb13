"""Turning a live model, a checkpoint or a kept version into the items of the next version, in the form asked for."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from p2psync.client.published_checkpoint import open_as_published
from p2psync.client.publishing.submit_changes import ChangeSubmitter
from p2psync.client.publishing.version_warnings import VersionWarnings
from p2psync.codec.choice import CodecSetting
from p2psync.codec.dtypes import float_dtype
from p2psync.codec.table import Source, Table
from p2psync.errors import UsageError
from p2psync.ipc.lease import Lease
from p2psync.protocol.records import Position
from p2psync.store.disk.kept_versions import KeptVersion
from p2psync.tensors.capturing.items import (
    Batch,
    Batches,
    CaptureItem,
    HostItem,
    ShardItem,
    SharedMaxima,
    file_items,
    source_items,
)
from p2psync.tensors.capturing.version_checks import checked_batches
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, config_of
from p2psync.tensors.quantising.formats import UNQUANTISABLE_ADAPTER, QuantizeName, check_quantize

if TYPE_CHECKING:
    import torch

    from p2psync.tensors.capturing.live_weights import LiveWeightsReader
    from p2psync.tensors.quantising.plan import QuantisationPlan


ItemBatches = Iterator[Iterable[CaptureItem]]  # each batch must be captured whole before the next is asked for
# Makes a live model's items whole. It is given this process's own batches, the version's config, the lease, and
# whether private copies of the weights hold the lease's version.
GatherItems = Callable[[Batches, bytes | None, Lease, bool], ItemBatches]


class Submitted(NamedTuple):
    """A version that the node has accepted, and what the caller is to be warned of."""

    position: Position
    warnings: list[Warning]


class VersionBuilder:
    """Reads each version's weights in their published form, has `ChangeSubmitter` submit them, and collects warnings.

    It owns that form's settings and plans, and the reader with any copy of the weights. Each `Publisher` has one.
    `LocalPublisher` submits with it, and a rank without the node only takes `own_batches` from it.
    """

    def __init__(
        self, scratch: Path, codec: CodecSetting, baseline: Literal["host", "device"], has_ranks: bool
    ) -> None:
        self.codec = codec
        self._has_ranks = has_ranks
        self._submitter = ChangeSubmitter(scratch, codec)
        self.baseline_place = baseline
        self.threads = 1
        self.keep_dtype: list[str] = []
        self._dtype: str | torch.dtype | None = None
        self._baseline_at: Position | None = None  # the version that private copies hold, on a device or of shards
        self._target: str | None = None  # `dtype`, as safetensors names it
        self._plan: CastPlan | None = None  # of the latest version, if that was cast
        self._quantize: QuantizeName | None = None
        self.quantisation: QuantisationPlan | None = None  # of the latest version, if that was quantised
        self._config: bytes | None = None  # of the latest version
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

    @property
    def quantize(self) -> QuantizeName | None:
        return self._quantize

    @quantize.setter
    def quantize(self, name: QuantizeName | None) -> None:
        check_quantize(name)
        self._quantize = name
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
        return Submitted(position, self.warnings_for(position, capture.table, capture.nonfinite, fp32_share_changed))

    def warnings_for(
        self, position: Position, table: Table, nonfinite: list[str], fp32_share_changed: float
    ) -> list[Warning]:
        """Return what the caller is to be told of the version that was just read."""
        warnings = self._warnings.of_nonfinite(position.version, nonfinite)
        if self._dtype is None:
            warnings += self._warnings.of_uncast_fp32(fp32_share_changed)
        warnings += self._warnings.of_cast(self._plan, bool(self.keep_dtype))
        warnings += self._warnings.of_quantising(self.quantisation)
        self.quantisation = None  # it may hold the user's model
        if self._dtype is not None or self._quantize is not None:
            warnings += self._warnings.of_unused_globs(self.keep_dtype, table, self._config)
        return warnings

    def submit_kept(self, lease: Lease, kept: KeptVersion) -> Submitted:
        """Submit a kept version as it was signed, with no cast and no added file. Private copies become stale."""
        position, capture, _ = self._submitter.submit(lease, [source_items(kept)], kept.seal.step, self.threads)
        return Submitted(position, self._warnings.of_nonfinite(position.version, capture.nonfinite))

    def own_batches(self, weights: Any, is_baseline_current: bool, has_node: bool) -> Batches:
        """Return a function that, given the version's config, yields this process's items of the live weights."""

        def batches(config: bytes | None) -> Iterator[Batch | SharedMaxima]:
            from p2psync.tensors.capturing.live_plan import plan_for
            from p2psync.tensors.capturing.model_checks import check_publishable

            check_publishable(weights)
            plan = plan_for(weights, self._target, self._quantize, self.keep_dtype, config)
            self._plan = plan.cast
            self.quantisation = plan.quantisation
            yield from self._reader.batches(weights, plan, is_baseline_current, has_node, self.threads)

        return batches

    def drop_baseline(self) -> None:
        """Free any copy of the weights on a device."""
        vars(self).pop("_reader", None)

    def open_checkpoint(self, path: Any, files: Mapping[str, bytes]) -> Source:
        """Return a checkpoint in its published form."""
        source, self._plan, quantised = open_as_published(
            path, self._target, self._quantize, self.keep_dtype, files.get(CONFIG)
        )
        self.quantisation = None if quantised is None else quantised.plan
        self._config = config_of(source) or files.get(CONFIG)
        return source

    def added_files(self, files: Mapping[str, bytes], own: Container[str]) -> Iterator[HostItem]:
        """Return those of the side files that a checkpoint does not have itself."""
        return self._file_items({name: content for name, content in files.items() if name not in own})

    def check_live_files(self, files: Mapping[str, bytes]) -> None:
        if self._quantize is not None and ADAPTER_CONFIG in files:
            raise UsageError(UNQUANTISABLE_ADAPTER)

    def live_files(self, weights: Any, files: Mapping[str, bytes]) -> Iterator[HostItem]:
        """Return the side files of a live model's version. Call it after its last batch."""
        from p2psync.tensors.huggingface.config_files import config_files

        files = {**config_files(weights), **files}
        self._config = files.get(CONFIG)
        if self.quantisation is not None:
            files[CONFIG] = self.quantisation.stated_in(files[CONFIG])
        return self._file_items(files)

    def _checkpoint_batches(self, path: Any, files: Mapping[str, bytes]) -> ItemBatches:
        """Yield a single list, whose entries tell the version's size before any item is read."""
        source = self.open_checkpoint(path, files)
        yield [*source_items(source), *self.added_files(files, source.table.files)]

    def _live_batches(
        self, weights: Any, files: Mapping[str, bytes], gather: GatherItems, lease: Lease, is_baseline_current: bool
    ) -> ItemBatches:
        self.check_live_files(files)
        own = self.own_batches(weights, is_baseline_current, has_node=True)
        yield from gather(own, files.get(CONFIG), lease, is_baseline_current)
        yield self.live_files(weights, files)

    def _file_items(self, files: dict[str, bytes]) -> Iterator[HostItem]:
        if self._target is not None and CONFIG in files:
            files = files | {CONFIG: stating_dtype(files[CONFIG], self._target)}
        return file_items(files)

    @cached_property
    def _reader(self) -> "LiveWeightsReader":
        from p2psync.tensors.capturing.live_weights import LiveWeightsReader

        return LiveWeightsReader(self.baseline_place, self._has_ranks)


def whole_items(own: Batches, config: bytes | None, lease: Lease, is_baseline_current: bool) -> ItemBatches:
    """The `GatherItems` of a process that publishes alone, and so must have every tensor whole."""
    return (map(_unsharded, batch) for batch in own(config) if not isinstance(batch, SharedMaxima))


def _unsharded(item: CaptureItem | ShardItem) -> CaptureItem:
    if isinstance(item, ShardItem):
        advice = "make the Publisher on every rank, without distributed=False, or pass whole tensors"
        raise UsageError(f"{item.entry.name!r} is sharded over other ranks: {advice}")
    return item
