"""Live tensors as pieces to capture, cast on the way if the user asked for that."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from p2psync.checkpoint.tensor_names import ModuleRule, plain_names, without_markers
from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.rounding import round_to_bf16
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import device, views, wrappers
from p2psync.tensors.capturing.device_baseline import DeviceBaseline
from p2psync.tensors.capturing.items import Batch, CaptureItem, DeviceItem, HostItem, ShardItem, TieItem, item_of
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.huggingface.architecture import Architecture, architecture_of_model, is_pretrained_model
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.sharding import dtensors

_STORED_PAIRS: tuple[type[Iterable[Any]], ...] = (list, tuple, type({}.items()))


def plan_for(weights: object, dtype: str, keep_dtype: Sequence[str], config: bytes | None) -> CastPlan:
    """A live model of Transformers answers for itself, also inside another Module. `config` answers for the rest."""
    models: dict[str, Architecture] = {}

    def search(module: Any, prefix: str) -> None:
        module = wrappers.unwrapped(module)
        if is_pretrained_model(module):
            models[prefix] = architecture_of_model(module, dtype)
        else:
            for name, child in module.named_children():
                search(child, f"{prefix}{name}.")

    if isinstance(weights, torch.nn.Module):
        search(weights, "")
        if not models and config is None:
            config = config_files(weights).get(CONFIG)
    return CastPlan(dtype, keep_dtype, config, models)


class LiveWeightsReader:
    """Turns what `publish` was given into batches of pieces, once. Each rank's `Submitter` makes one for a version."""

    def __init__(self, plan: CastPlan | None, baseline: DeviceBaseline, has_node: bool = True) -> None:
        """Without a plan, nothing is cast."""
        self._plan = plan
        self._baseline = baseline
        self._has_node = has_node

    def batches(self, weights: object, is_baseline_current: bool) -> Iterator[Batch]:
        self._baseline.begin(is_baseline_current)
        if isinstance(weights, torch.nn.Module):
            yield self._pieces(wrappers.state_of(weights).items(), only_parameters=True)
        elif isinstance(pairs := weights.items() if isinstance(weights, Mapping) else weights, _STORED_PAIRS):
            stored = list(map(_as_pair, pairs))
            names = plain_names((name for name, _ in stored), ModuleRule.AT_START)
            yield self._pieces(zip(names, (tensor for _, tensor in stored), strict=True))
        elif isinstance(weights, Mapping):
            named = zip(plain_names(weights, ModuleRule.AT_START), weights, strict=True)
            yield from self._one_by_one((name, weights[given]) for name, given in named)
        elif isinstance(weights, Iterable):
            # Whether every name starts with "module." is known only when it is too late.
            given_pairs = map(_as_pair, weights)
            yield from self._one_by_one((without_markers(name), tensor) for name, tensor in given_pairs)
        else:
            kind = type(weights).__name__
            raise UsageError(f"expected a Module, a mapping, (name, tensor) pairs or a path, not {kind}")
        self._baseline.end()

    def _one_by_one(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[Batch]:
        """Asking for the next tensor may free or refill the last, so nothing is read ahead or taken for a tie."""
        undecided = []
        for name, tensor in pairs:
            entry, _ = _described(name, tensor)
            if self._plan is not None and self._plan.is_undecided(entry):
                undecided.append((name, tensor.detach().clone()))  # its layer's weights may come after it
            else:
                yield self._pieces([(name, tensor)])
        if undecided:
            yield self._pieces(undecided)

    def _pieces(self, pairs: Iterable[tuple[str, Any]], only_parameters: bool = False) -> Batch:
        """Tensors that share memory become ties, so the caller must keep them all alive and unchanged meanwhile."""
        described = [(tensor, *_described(name, tensor)) for name, tensor in pairs]
        if self._plan is not None:
            self._plan.notice(entry for _, entry, _ in described)
        seen: dict[Hashable, str] = {}
        for tensor, entry, shard in described:
            name = entry.name
            is_buffer = only_parameters and not isinstance(tensor, torch.nn.Parameter)
            target = None if is_buffer else self._target_for(entry)
            identity = views.identity_of(tensor) if shard is None else shard.identity, target
            if identity in seen:
                yield TieItem(name, seen[identity])
                continue
            seen[identity] = name
            if shard is None:
                yield self._piece(entry, tensor, target)
            elif shard.region.is_whole and self._has_node:
                yield self._piece(entry, shard.local, target)
            else:
                local, entry, region = shard if target is None else dtensors.shard_of(name, tensor, target)
                yield ShardItem(entry, region, partial(_on_host, name, local, target))

    def _target_for(self, entry: Entry) -> torch.dtype | None:
        """None if it travels as it is."""
        dtype = entry.dtype if self._plan is None else self._plan.dtype_for(entry)
        return None if dtype == entry.dtype else TORCH_FLOATS[dtype]

    def _piece(self, entry: Entry, tensor: torch.Tensor, target: torch.dtype | None) -> CaptureItem:
        if not device.is_on_device(tensor):
            return item_of(entry, views.bytes_of(tensor)) if target is None else _cast(entry.name, tensor, target)
        dtype = target or tensor.dtype
        entry = views.entry_for(entry.name, tensor, dtype)
        return DeviceItem(entry, partial(self._baseline.compare, entry, tensor, dtype))


def _described(name: str, tensor: Any) -> tuple[Entry, dtensors.LocalShard | None]:
    if not dtensors.is_dtensor(tensor):
        return views.entry_for(name, tensor), None
    shard = dtensors.shard_of(name, tensor)
    return shard.entry, shard


def _on_host(name: str, tensor: torch.Tensor, target: torch.dtype | None) -> HostItem:
    if target is not None:
        return _cast(name, tensor, target)
    return item_of(views.entry_for(name, tensor), views.bytes_of(tensor))


def _cast(name: str, tensor: torch.Tensor, target: torch.dtype) -> HostItem:
    entry = views.entry_for(name, tensor, target)
    tensor = tensor.detach()
    if not views.is_plain(tensor):
        return item_of(entry, views.bytes_of(tensor.to(target)))
    flat = tensor.as_strided((tensor.numel(),), (1,))
    width = BITS[entry.dtype] // 8
    masters = views.bytes_of(flat) if (flat.dtype, entry.dtype) == (torch.float32, "BF16") else None

    def read(start: int, size: int) -> Array:
        # A segment at a time: the cast values are compared while they are still in the cache.
        if masters is not None and (rounded := round_to_bf16(masters[2 * start : 2 * (start + size)])) is not None:
            return rounded
        return flat[start // width : (start + size) // width].to(target).view(torch.uint8).numpy()

    return HostItem(entry, read, is_transient=True)


def _as_pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"expected (name, tensor) pairs, and got a {type(pair).__name__}")
    return pair[0], pair[1]
