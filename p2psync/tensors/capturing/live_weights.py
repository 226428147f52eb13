"""Reading the live weights that `publish` is given as items to capture, and casting them on the way."""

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
from p2psync.tensors.capturing.items import Batch, DeviceItems, HostItem, ShardItem, TieItem, item_of
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.huggingface.architecture import Architecture, architecture_of_model, is_pretrained_model
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.sharding import dtensors

# These hold all their tensors at once, where a lazy mapping or a generator may build each when it is asked for.
_STORED_PAIRS: tuple[type[Iterable[Any]], ...] = (list, tuple, type({}.items()))


def plan_for(weights: object, dtype: str, keep_dtype: Sequence[str], config: bytes | None) -> CastPlan:
    """Returns the plan for casting `weights` to `dtype`.

    Each live model of Transformers, also inside another Module, is asked about its own tensors. If there is none, the
    plan goes by `config`.
    """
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
    """Turns a Module, a mapping or (name, tensor) pairs into batches of items. Each rank makes one for each version.

    It gives tensors their plain names, finds ties, and applies the cast plan. A contiguous CPU tensor is not copied:
    its item reads the tensor's own memory, and casts a segment at a time.
    """

    def __init__(self, plan: CastPlan | None, baseline: DeviceBaseline, has_node: bool = True) -> None:
        """Without a plan, nothing is cast. `has_node` is False on a rank that sends its shards to another."""
        self._plan = plan
        self._baseline = baseline
        self._has_node = has_node

    def batches(self, weights: object, is_baseline_current: bool) -> Iterator[Batch]:
        """Yields one batch if all the tensors exist at once, and otherwise a batch for each."""
        self._baseline.begin(is_baseline_current)
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if isinstance(weights, torch.nn.Module):
            yield self._items(wrappers.state_of(weights).items(), spares_buffers=True)
        elif isinstance(pairs, _STORED_PAIRS):
            stored = list(map(_as_pair, pairs))
            names = plain_names((name for name, _ in stored), ModuleRule.AT_START)
            yield self._items(zip(names, (tensor for _, tensor in stored), strict=True))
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
        """Yields a batch for each tensor, with no ties, since asking for the next may free or refill the last."""
        undecided = []
        for name, tensor in pairs:
            entry, _ = _described(name, tensor)
            if self._plan is not None and self._plan.is_undecided(entry):
                undecided.append((name, tensor.detach().clone()))  # its layer's weights may come after it
            else:
                yield self._items([(name, tensor)])
        if undecided:
            yield self._items(undecided)

    def _items(self, pairs: Iterable[tuple[str, Any]], spares_buffers: bool = False) -> Batch:
        """Yields one batch. Tensors that share memory become ties, so all must stay alive and unchanged meanwhile."""
        described = [(tensor, *_described(name, tensor)) for name, tensor in pairs]
        if self._plan is not None:
            self._plan.notice(entry for _, entry, _ in described)
        seen: dict[Hashable, str] = {}
        on_device: list[tuple[Entry, torch.Tensor, torch.dtype]] = []
        for tensor, entry, shard in described:
            name = entry.name
            is_buffer = spares_buffers and not isinstance(tensor, torch.nn.Parameter)
            target = None if is_buffer else self._target_for(entry)
            memory = views.identity_of(tensor) if shard is None else shard.identity
            identity = memory, target  # names that are cast differently are no longer tied
            if identity in seen:
                yield TieItem(name, seen[identity])
                continue
            seen[identity] = name
            if shard is not None and not (shard.region.is_whole and self._has_node):
                local, entry, region = shard if target is None else dtensors.shard_of(name, tensor, target)
                yield ShardItem(entry, region, partial(_on_host, name, local, target))
                continue
            whole = tensor if shard is None else shard.local
            if device.is_on_device(whole):
                on_device.append((views.entry_for(name, whole, target), whole, target or whole.dtype))
            else:
                yield _on_host(name, whole, target)
        if on_device:
            entries = [entry for entry, _, _ in on_device]
            tensors = [tensor for _, tensor, _ in on_device]
            dtypes = [dtype for _, _, dtype in on_device]
            yield DeviceItems(entries, partial(self._baseline.compare, entries, tensors, dtypes))

    def _target_for(self, entry: Entry) -> torch.dtype | None:
        """Returns the dtype to cast a tensor to, or None if it travels as it is."""
        if self._plan is None:
            return None
        dtype = self._plan.dtype_for(entry)
        return None if dtype == entry.dtype else TORCH_FLOATS[dtype]


def _described(name: str, tensor: Any) -> tuple[Entry, dtensors.LocalShard | None]:
    """Returns the whole tensor's entry, and this rank's shard if it is a DTensor."""
    if not dtensors.is_dtensor(tensor):
        return views.entry_for(name, tensor), None
    shard = dtensors.shard_of(name, tensor)
    return shard.entry, shard


def _on_host(name: str, tensor: torch.Tensor, target: torch.dtype | None) -> HostItem:
    if target is not None:
        return _cast(name, tensor, target)
    return item_of(views.entry_for(name, tensor), views.bytes_of(tensor))


def _cast(name: str, tensor: torch.Tensor, target: torch.dtype) -> HostItem:
    """Returns an item that reads the tensor in `target`. One that is not plain is cast at once, and copied."""
    entry = views.entry_for(name, tensor, target)
    tensor = tensor.detach()
    if not views.is_plain(tensor):
        return item_of(entry, views.bytes_of(tensor.to(target)))
    flat = tensor.as_strided((tensor.numel(),), (1,))
    width = BITS[entry.dtype] // 8
    has_kernel = (flat.dtype, entry.dtype) == (torch.float32, "BF16")
    fp32_bytes = views.bytes_of(flat) if has_kernel else None

    def read(start: int, size: int) -> Array:
        # A segment at a time: the cast values are compared while they are still in the cache.
        if fp32_bytes is not None:
            rounded = round_to_bf16(fp32_bytes[2 * start : 2 * (start + size)])
            if rounded is not None:
                return rounded
        return flat[start // width : (start + size) // width].to(target).view(torch.uint8).numpy()

    return HostItem(entry, read, is_transient=True)


def _as_pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"expected (name, tensor) pairs, and got a {type(pair).__name__}")
    return pair[0], pair[1]
