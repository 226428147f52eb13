"""Reading the live weights that `publish` is given as items to capture, and casting them on the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from p2psync.checkpoint.tensor_names import ModuleRule, plain_names, without_markers
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rows import SEGMENT_OVERHEAD
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import device, views, wrappers
from p2psync.tensors.capturing.device_baseline import BaselinePlace, DeviceBaseline
from p2psync.tensors.capturing.items import Batch
from p2psync.tensors.capturing.live_casts import LiveCasts
from p2psync.tensors.capturing.live_items import live_items
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.described import DescribedTensors, Structure
from p2psync.tensors.huggingface.architecture import Architecture, architecture_of_model, is_pretrained_model
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.sharding import dtensors

# These hold all their tensors at once, where a lazy mapping or a generator may build each when it is asked for.
_STORED_PAIRS: tuple[type[Iterable[Any]], ...] = (list, tuple, type({}.items()))

_SMALL_ON_HOST = SEGMENT_BYTES // 4  # in bytes; copying a larger tensor takes longer than a batch of its own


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
    """Turns a Module, a mapping or (name, tensor) pairs into batches of items. Each rank's `VersionBuilder` has one.

    It gives tensors their plain names, finds ties, and applies the cast plan. It owns the baseline of whole tensors on
    a device, and keeps what follows from names, shapes and dtypes for the next version. Where the tensors lie is read
    afresh each time.
    """

    def __init__(self, place: BaselinePlace) -> None:
        self._baseline = DeviceBaseline(place)
        self._casts: LiveCasts | None = None  # of the last version whose tensors all existed at once
        self._plan: CastPlan | None = None  # this and the next are the current version's
        self._has_node = True

    def batches(
        self, weights: object, plan: CastPlan | None, is_baseline_current: bool, has_node: bool, threads: int
    ) -> Iterator[Batch]:
        """Yields one batch if all the tensors exist at once, and otherwise many.

        Without a plan, nothing is cast. `has_node` is False on a rank that sends its shards to another.
        """
        self._plan = plan
        self._has_node = has_node
        self._baseline.begin(is_baseline_current, threads)
        if isinstance(weights, torch.nn.Module):
            state = wrappers.state_of(weights)
            is_buffer = ~np.fromiter(map(isinstance, state.values(), repeat(torch.nn.Parameter)), np.bool_)
            yield self._whole_version(list(state), list(state.values()), is_buffer)
        elif isinstance(weights, Mapping):
            names = plain_names(weights, ModuleRule.AT_START)
            if isinstance(weights.items(), _STORED_PAIRS):
                yield self._whole_version(names, list(weights.values()))
            else:
                yield from self._one_by_one((name, weights[given]) for name, given in zip(names, weights, strict=True))
        elif isinstance(weights, _STORED_PAIRS):
            pairs = list(map(_as_pair, weights))
            names = plain_names((name for name, _ in pairs), ModuleRule.AT_START)
            yield self._whole_version(names, [tensor for _, tensor in pairs])
        elif isinstance(weights, Iterable):
            # Whether every name starts with "module." is known only when it is too late.
            yield from self._one_by_one((without_markers(name), tensor) for name, tensor in map(_as_pair, weights))
        else:
            kind = type(weights).__name__
            raise UsageError(f"expected a Module, a mapping, (name, tensor) pairs or a path, not {kind}")
        self._baseline.end()

    def _whole_version(self, names: list[str], tensors: list[Any], is_spared: Array | None = None) -> Batch:
        """Returns one batch. Tensors that share memory become ties, so all must stay alive and unchanged meanwhile."""
        if is_spared is None:
            is_spared = np.zeros(len(names), np.bool_)
        casts = self._casts
        live = _described(names, tensors, None if casts is None else casts.structure)
        if casts is None or not casts.holds_for(live.structure, self._plan, is_spared):
            casts = LiveCasts(live.structure, self._plan, is_spared)
            self._casts = casts
        elif self._plan is not None and casts.plan is not None:
            self._plan.take_doubts_from(casts.plan)
        return self._items(live, casts, tensors)

    def _one_by_one(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[Batch]:
        """Yields batches with no ties, since asking for the next tensor may free or refill the last.

        A large tensor is a batch of its own. Small ones are copied, so that many share a batch and its wait.
        """
        undecided = []
        gathered: list[tuple[str, Any]] = []
        gathered_bytes = 0
        for name, tensor in pairs:
            entry = _whole_entry(name, tensor)
            if self._plan is not None:
                self._plan.notice([entry])
            if self._plan is not None and self._plan.is_undecided(entry):
                undecided.append((name, _copy_of(tensor)))  # its layer's weights may come after it
            elif not _is_small(entry, tensor):
                yield self._part([(name, tensor)])
            else:
                if gathered and gathered_bytes + entry.size > _gathered_limit():
                    yield self._part(gathered)
                    gathered = []
                    gathered_bytes = 0
                gathered.append((name, _copy_of(tensor)))
                gathered_bytes += entry.size + SEGMENT_OVERHEAD
        if gathered or undecided:
            yield self._part(gathered + undecided)

    def _part(self, pairs: list[tuple[str, Any]]) -> Batch:
        """Yields a batch with some of a version's tensors. Once it is used up it holds none of them."""
        tensors = [tensor for _, tensor in pairs]
        live = _described([name for name, _ in pairs], tensors, None)
        yield from self._items(live, LiveCasts(live.structure, self._plan, np.zeros(len(pairs), np.bool_)), tensors)

    def _items(self, live: DescribedTensors, casts: LiveCasts, given: list[Any]) -> Batch:
        names = live.structure.names
        shards = {}
        for number in dtensors.dtensor_numbers(given):
            shards[number] = dtensors.shard_of(names[number], given[number], casts.target_of(number))
        return live_items(live, casts, shards, self._baseline, self._has_node)


def _described(names: list[str], given: list[Any], earlier: Structure | None) -> DescribedTensors:
    """Describes what this rank holds of each tensor."""
    local = given.copy()
    for number in dtensors.dtensor_numbers(given):
        local[number] = given[number]._local_tensor.detach()
    return DescribedTensors(names, local, [earlier])


def _gathered_limit() -> int:
    """Returns the most bytes of small tensors in one batch. Their copies count as the device's scratch memory."""
    return device.SLAB_BYTES // 2


def _whole_entry(name: str, tensor: Any) -> Entry:
    return dtensors.shard_of(name, tensor).entry if dtensors.is_dtensor(tensor) else views.entry_for(name, tensor)


def _is_small(entry: Entry, tensor: torch.Tensor) -> bool:
    # Ranks must agree on their batches, even if they hold a tensor in different places.
    may_have_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return entry.size <= (_gathered_limit() if may_have_ranks or device.is_on_device(tensor) else _SMALL_ON_HOST)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    with device.needing_memory("publish"):
        return tensor.detach().clone()


def _as_pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"expected (name, tensor) pairs, and got a {type(pair).__name__}")
    return pair[0], pair[1]
