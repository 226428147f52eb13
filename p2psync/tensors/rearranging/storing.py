"""Live tensors as the stored ones. Most are views, and the few that are joined or turned are built one at a time."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.tensors import views
from p2psync.tensors.rearranging.cutting import as_slice, view_for
from p2psync.tensors.rearranging.name_map import BoxPair, NameMap, Shape
from p2psync.tensors.sharding import dtensors
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.sharding.regions import Region, ranges_of, whole_region

Named = tuple[str, Any]  # the value is a tensor, a DTensor or a `LocalShard`


class _HeldPiece(NamedTuple):
    """What this rank has of one piece of a stored tensor that must be built."""

    content: torch.Tensor
    region: Region
    parts: int | None  # as in `LocalShard`, or None if the live tensor is not sharded


class Rearranger:
    """Turns one version's live tensors into stored ones. Give it each tensor, and call `built` whenever it suits.

    A stored tensor is a view if it is one run of a live tensor. Ranks agree on that, since it goes by shapes alone.
    """

    def __init__(self, names: NameMap, is_transient: bool = False) -> None:
        """With `is_transient`, a live tensor may be gone by the time that the next is given."""
        self._names = names
        self._is_transient = is_transient
        self._waiting: dict[str, list[_HeldPiece]] = {}

    def views_of(self, name: str, value: Any) -> list[Named]:
        """Returns the stored tensors that are views of this one, and keeps its pieces of any others for `built`."""
        pieces = self._names.pieces.get(name)
        if pieces is None:
            return [(self._names.renames.get(name, name), value)]
        entry = dtensors.whole_entry(name, value)
        if entry.shape != self._names.live_shapes[name]:  # it is not the tensor that the map is for
            return [(name, value)]
        shard = dtensors.shard_of(name, value) if dtensors.is_sharded(value) else None
        local = dtensors.local_of(value)
        held = whole_region(entry.shape, local.itemsize) if shard is None else shard.region
        strides = local.stride()
        found: list[Named] = []
        for _, stored, boxes in pieces:
            shape = self._names.stored_shapes[stored]
            place = view_for(boxes, shape, held, strides)
            view = place.of(local)
            if not _is_one_run(boxes, entry.shape, shape):
                piece = _HeldPiece(view.clone() if self._is_transient else view, place.region, shard and shard.parts)
                self._waiting.setdefault(stored, []).append(piece)
            elif shard is None:
                found.append((stored, view))
            else:
                own = Entry(stored, entry.dtype, shape)
                found.append((stored, LocalShard(view, own, place.region, (shard.identity, boxes), shard.parts)))
        return found

    def built(self) -> Iterator[Named]:
        """Yields each stored tensor whose pieces have all been given, in memory of its own."""
        for name in [name for name, held in self._waiting.items() if len(held) == len(self._names.live_names[name])]:
            yield name, _joined(name, self._waiting.pop(name))

    def convert(self, pairs: Iterable[Named]) -> Iterator[list[Named]]:
        """Yields the stored tensors that each of these gives or completes."""
        for pair in pairs:
            yield [*self.views_of(*pair), *self.built()]

    def check_complete(self) -> None:
        """Raises if a stored tensor still lacks pieces."""
        for name in self._waiting:
            parts = ", ".join(map(repr, dict.fromkeys(self._names.live_names[name])))
            raise UsageError(f"{name!r} of this model's checkpoints is made of {parts}, and some of those are missing")


def stored_tensors(names: NameMap, live: dict[str, Any]) -> dict[str, Any]:
    """Returns all the stored tensors at once."""
    rearranger = Rearranger(names)
    stored = {name: view for pair in live.items() for name, view in rearranger.views_of(*pair)}
    stored.update(rearranger.built())
    rearranger.check_complete()
    return stored


@lru_cache(4096)
def _is_one_run(boxes: BoxPair, live_shape: Shape, stored_shape: Shape) -> bool:
    if boxes.shape != stored_shape:
        return False
    whole = torch.empty(live_shape, device="meta")
    return view_for(boxes, stored_shape, whole_region(live_shape, 1), whole.stride()).of(whole).is_contiguous()


def _joined(name: str, pieces: list[_HeldPiece]) -> torch.Tensor | LocalShard:
    shape = pieces[0].region.shape
    dtype = reduce(torch.promote_types, [piece.content.dtype for piece in pieces])
    parts = {piece.parts for piece in pieces}
    axes = range(len(shape))
    indices = [np.unique(np.concatenate([piece.region.indices(axis) for piece in pieces])) for axis in axes]
    region = Region(shape, dtype.itemsize, tuple(map(ranges_of, indices)))
    joined = torch.empty(region.local_shape, dtype=dtype, device=pieces[0].content.device)
    if joined.numel() != sum(piece.content.numel() for piece in pieces) or (None in parts and len(parts) > 1):
        raise UsageError(f"this model's checkpoints join tensors into {name!r}, so they must all be sharded alike")
    for content, own, _ in pieces:
        if content.numel():
            target = joined[tuple(as_slice(np.searchsorted(indices[axis], own.indices(axis))) for axis in axes)]
            views.as_integers(target).copy_(views.as_integers(content.to(dtype)))
    if None in parts:
        return joined
    return LocalShard(joined, Entry(name, views.code_of(dtype), shape), region, object(), min(filter(None, parts)))
