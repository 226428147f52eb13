"""Reading the live weights that `publish` is given as items to capture: renamed, cast and quantised on the way."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, repeat
from typing import Any

import numpy as np
import torch

from p2psync.checkpoint.tensor_names import ModuleRule, plain_names, without_markers
from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.rows import SEGMENT_OVERHEAD
from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import device, wrappers
from p2psync.tensors.capturing.device_baseline import BaselinePlace, DeviceBaseline
from p2psync.tensors.capturing.items import Batch, SharedMaxima
from p2psync.tensors.capturing.live_casts import LiveCasts
from p2psync.tensors.capturing.live_items import live_items
from p2psync.tensors.capturing.live_plan import LivePlan, ModelPairs
from p2psync.tensors.capturing.quantised_layers import jobs_among, quantised
from p2psync.tensors.described import DescribedTensors, Structure
from p2psync.tensors.huggingface import saved_names
from p2psync.tensors.huggingface.blueprint import blueprint_of, unadapted_name
from p2psync.tensors.quantising.quantiser import Quantiser
from p2psync.tensors.rearranging.name_map import NameMap
from p2psync.tensors.rearranging.storing import Named, Rearranger
from p2psync.tensors.sharding import dtensors, zero3

Steps = Iterator[Batch | SharedMaxima]

# These hold all their tensors at once, where a lazy mapping or a generator may build each when it is asked for.
_STORED_PAIRS: tuple[type[Iterable[Any]], ...] = (list, tuple, type({}.items()))

_SMALL_ON_HOST = SEGMENT_BYTES // 4  # in bytes; copying a larger tensor takes longer than a batch of its own


class LiveWeightsReader:
    """Turns a Module, a mapping or (name, tensor) pairs into batches of items. Each rank's `VersionBuilder` has one.

    It gives tensors their checkpoint's names, finds ties, and follows the version's plan. It owns the baseline of whole
    tensors on a device, and keeps what follows from names, shapes and dtypes for the next version. Where the tensors
    lie is read afresh each time.
    """

    def __init__(self, place: BaselinePlace, has_ranks: bool = False) -> None:
        self.has_ranks = has_ranks
        self._baseline = DeviceBaseline(place)
        self._quantiser = Quantiser()
        self._casts: LiveCasts | None = None  # of the last version whose tensors all existed at once

    def batches(
        self, weights: object, plan: LivePlan, is_baseline_current: bool, has_node: bool, threads: int
    ) -> Steps:
        """Yields one batch for the tensors that all exist at once, and many for those that are made one by one.

        `has_node` is False on a rank that sends its shards to another.
        """
        self._plan = plan._replace(model=None)  # which must not outlive this call
        self._has_node = has_node
        self._threads = threads
        self._buffers: set[str] = set()  # are not cast
        self._baseline.begin(is_baseline_current, threads)
        # Experts are quantised as linear layers, even if the model came from a checkpoint that has them joined.
        splits_experts = plan.quantisation is not None
        if isinstance(weights, torch.nn.Module):
            state = wrappers.state_of(weights)
            name_map = saved_names.names_for_model(plan.model, zero3.with_shapes(state), splits_experts)
            is_parameter = np.fromiter(map(isinstance, state.values(), repeat(torch.nn.Parameter)), np.bool_)
            self._note_buffers(compress(state, (~is_parameter).tolist()), name_map)
            state = zero3.with_shards(state, is_alone=not self.has_ranks)
            yield from self._all_at_once(list(state), list(state.values()), name_map)
        elif isinstance(weights, ModelPairs):
            name_map = saved_names.names_for_model(plan.model, None, splits_experts)
            self._note_buffers((unadapted_name(name) for name, _ in weights.model.named_buffers()), name_map)
            rearranger = Rearranger(name_map, is_transient=True)
            yield from self._one_by_one(rearranger.convert((without_markers(name), value) for name, value in weights))
            rearranger.check_complete()
        elif isinstance(weights, Mapping):
            names = plain_names(weights, ModuleRule.AT_START)
            if isinstance(weights.items(), _STORED_PAIRS):
                yield from self._mapping(names, list(weights.values()))
            else:
                yield from self._stream((name, weights[given]) for name, given in zip(names, weights, strict=True))
        elif isinstance(weights, _STORED_PAIRS):
            pairs = list(map(_as_pair, weights))
            names = plain_names((name for name, _ in pairs), ModuleRule.AT_START)
            yield from self._mapping(names, [tensor for _, tensor in pairs])
        elif isinstance(weights, Iterable):
            # Whether every name starts with "module." is known only when it is too late.
            yield from self._stream((without_markers(name), tensor) for name, tensor in map(_as_pair, weights))
        else:
            kind = type(weights).__name__
            raise UsageError(f"expected a Module, a mapping, (name, tensor) pairs or a path, not {kind}")
        self._baseline.end()

    def _note_buffers(self, names: Iterable[str], name_map: NameMap) -> None:
        self._buffers = {stored for name in names for stored in name_map.stored_names(name) or [name]}

    def _mapping(self, names: list[str], tensors: list[Any]) -> Steps:
        return self._all_at_once(names, tensors, saved_names.names_for_mapping(blueprint_of(self._plan.config), names))

    def _stream(self, pairs: Iterable[Named]) -> Steps:
        blueprint = blueprint_of(self._plan.config)
        if blueprint is None or blueprint.saved.is_identity:
            return self._one_by_one([pair] for pair in pairs)
        return self._one_by_one(saved_names.in_saved_form(blueprint, pairs))

    def _all_at_once(self, names: list[str], tensors: list[Any], name_map: NameMap) -> Steps:
        """Tensors that share memory become ties, so all must stay alive and unchanged meanwhile."""
        if name_map.is_identity and self._plan.quantisation is None:
            yield self._whole_version(names, tensors)
            return
        rearranger = Rearranger(name_map)
        pairs = list(chain.from_iterable(map(rearranger.views_of, names, tensors)))
        others, steps = self._quantising(pairs)
        yield self._whole_version([name for name, _ in others], [tensor for _, tensor in others])
        yield from steps
        yield from self._one_by_one([pair] for pair in rearranger.built())
        rearranger.check_complete()

    def _whole_version(self, names: list[str], tensors: list[Any]) -> Batch:
        plan = self._plan.cast
        is_spared = self._is_buffer(names)
        casts = self._casts
        live = _described(names, tensors, None if casts is None else casts.structure)
        if casts is None or not casts.holds_for(live.structure, plan, is_spared):
            casts = LiveCasts(live.structure, plan, is_spared)
            self._casts = casts
        elif plan is not None and casts.plan is not None:
            plan.take_doubts_from(casts.plan)
        return self._items(live, casts, tensors)

    def _one_by_one(self, groups: Iterable[list[Named]]) -> Steps:
        """Yields batches with no ties, since asking for the next group of tensors may free or refill the last.

        A group's large tensors are a batch of their own. Small ones are copied, so that many share one and its wait.
        """
        plan = self._plan.cast
        undecided = []
        gathered: list[Named] = []
        gathered_bytes = 0
        for group in groups:
            large = []
            for name, tensor in group:
                entry = dtensors.whole_entry(name, tensor)
                if plan is not None:
                    plan.notice([entry])
                if plan is not None and plan.is_undecided(entry):
                    undecided.append((name, _copy_of(name, tensor)))  # its layer's weights may come after it
                elif not _is_small(entry, tensor):
                    large.append((name, tensor))
                else:
                    if gathered and gathered_bytes + entry.size > _gathered_limit():
                        yield from self._some(gathered)
                        gathered = []
                        gathered_bytes = 0
                    gathered.append((name, _copy_of(name, tensor)))
                    gathered_bytes += entry.size + SEGMENT_OVERHEAD
            yield from self._some(large)
        yield from self._some(gathered + undecided)

    def _some(self, pairs: list[Named]) -> Steps:
        others, steps = self._quantising(pairs)
        if others:
            yield self._part(others, is_cast=True)
        yield from steps

    def _quantising(self, pairs: list[Named]) -> tuple[list[Named], Steps]:
        """Returns the tensors that are not quantised, and the steps that quantise the others."""
        if self._plan.quantisation is None:
            return pairs, iter(())
        jobs, others = jobs_among(pairs, self._plan.quantisation, self._plan.cast, self._buffers)
        steps = quantised(jobs, self._quantiser, self._threads)
        return others, (step if isinstance(step, SharedMaxima) else self._part(step, is_cast=False) for step in steps)

    def _part(self, pairs: list[Named], is_cast: bool) -> Batch:
        """Yields a batch with some of a version's tensors. Once it is used up it holds none of them."""
        names = [name for name, _ in pairs]
        tensors = [tensor for _, tensor in pairs]
        live = _described(names, tensors, None)
        casts = LiveCasts(live.structure, self._plan.cast if is_cast else None, self._is_buffer(names))
        yield from self._items(live, casts, tensors)

    def _is_buffer(self, names: list[str]) -> Array:
        if not self._buffers:
            return np.zeros(len(names), np.bool_)
        return np.fromiter(map(self._buffers.__contains__, names), np.bool_, len(names))

    def _items(self, live: DescribedTensors, casts: LiveCasts, given: list[Any]) -> Batch:
        names = live.structure.names
        shards = {}
        for number in dtensors.sharded_numbers(given):
            shard = dtensors.shard_of(names[number], given[number])
            shards[number] = shard.cast_to(casts.dtypes[number]) if casts.is_cast[number] else shard
        return live_items(live, casts, shards, self._baseline, self._has_node)


def can_be_read_again(weights: object) -> bool:
    """Whether iterating over them once more gives the same tensors, at little cost."""
    if isinstance(weights, Mapping):
        return isinstance(weights.items(), _STORED_PAIRS)
    return isinstance(weights, (torch.nn.Module, *_STORED_PAIRS))


def _described(names: list[str], given: list[Any], earlier: Structure | None) -> DescribedTensors:
    """Describes what this rank holds of each tensor."""
    local = given.copy()
    for number in dtensors.sharded_numbers(given):
        local[number] = dtensors.local_of(given[number])
    return DescribedTensors(names, local, [earlier])


def _gathered_limit() -> int:
    """Returns the most bytes of small tensors in one batch. Their copies count as the device's scratch memory."""
    return device.SLAB_BYTES // 2


def _is_small(entry: Entry, tensor: Any) -> bool:
    # Ranks must agree on their batches, even if they hold a tensor in different places.
    may_have_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return entry.size <= (_gathered_limit() if may_have_ranks or device.is_on_device(tensor) else _SMALL_ON_HOST)


def _copy_of(name: str, tensor: Any) -> Any:
    with device.needing_memory("publish"):
        return dtensors.copy_of(name, tensor)


def _as_pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"expected (name, tensor) pairs, and got a {type(pair).__name__}")
    return pair[0], pair[1]
