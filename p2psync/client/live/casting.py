"""Live tensors as pieces to capture, cast on the way if the user asked for that."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from p2psync.client.distributed import dtensors
from p2psync.client.distributed.shards import Batch, ShardPiece
from p2psync.client.live import device, tensors, wrappers
from p2psync.client.live.capture import AnyPiece, DevicePiece, Piece, Tie, file_pieces, piece_of
from p2psync.codec.dtypes import BITS, CASTABLE, Array, as_bytes, float_dtype
from p2psync.codec.rounding import round_to_bf16
from p2psync.codec.table import Entry
from p2psync.errors import UsageError

_CASTABLE: dict[str, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in CASTABLE.items()}
_STORED_PAIRS: tuple[type[Iterable[Any]], ...] = (list, tuple, type({}.items()))


def target_dtype(dtype: str | torch.dtype) -> torch.dtype:
    return _CASTABLE[float_dtype(dtype)]


class Caster:
    def __init__(
        self,
        dtype: str | torch.dtype | None,
        keep_dtype: Sequence[str],
        baseline: device.Baseline,
        has_node: bool = True,
    ) -> None:
        self._baseline, self._has_node = baseline, has_node
        self._target = None if dtype is None else target_dtype(dtype)
        self._kept = keep_dtype

    def batches(self, weights: object, is_baseline_current: bool) -> Iterator[Batch]:
        self._baseline.begin(is_baseline_current)
        if isinstance(weights, torch.nn.Module):
            yield self._pieces(wrappers.state_of(weights).items(), only_parameters=True)
        elif isinstance(pairs := weights.items() if isinstance(weights, Mapping) else weights, _STORED_PAIRS):
            stored = list(map(_as_pair, pairs))
            names = wrappers.plain_names(name for name, _ in stored)
            yield self._pieces(zip(names, (tensor for _, tensor in stored), strict=True))
        # A generator or a lazy mapping may free or refill a tensor when it is asked for the next,
        # so nothing is read ahead or taken for a tie.
        elif isinstance(weights, Mapping):
            for name, given in zip(wrappers.plain_names(weights), weights, strict=True):
                yield self._pieces([(name, weights[given])])
        elif isinstance(weights, Iterable):
            # Whether every name starts with "module." is known only when it is too late.
            for name, tensor in map(_as_pair, weights):
                yield self._pieces([(wrappers.without_markers(name), tensor)])
        else:
            kind = type(weights).__name__
            raise UsageError(f"expected a Module, a mapping, (name, tensor) pairs or a path, not {kind}")
        self._baseline.end()

    def _pieces(self, pairs: Iterable[tuple[str, Any]], only_parameters: bool = False) -> Batch:
        """Tensors that share memory become ties, so the caller must keep them all alive and unchanged meanwhile."""
        seen: dict[Hashable, str] = {}
        for name, tensor in pairs:
            shard = dtensors.shard_of(name, tensor) if dtensors.is_dtensor(tensor) else None
            entry = tensors.entry_for(name, tensor) if shard is None else shard.entry
            is_cast = self._applies_to(entry) and (isinstance(tensor, torch.nn.Parameter) or not only_parameters)
            identity = tensors.identity_of(tensor) if shard is None else shard.identity, is_cast
            if identity in seen:
                yield Tie(name, seen[identity])
                continue
            seen[identity] = name
            if shard is None:
                yield self._piece(entry, tensor, is_cast)
            elif shard.region.is_whole and self._has_node:
                yield self._piece(entry, shard.local, is_cast)
            else:
                local, entry, region = dtensors.shard_of(name, tensor, self._target) if is_cast else shard
                yield ShardPiece(entry, region, partial(self._on_host, name, local, is_cast))

    def _piece(self, entry: Entry, tensor: torch.Tensor, is_cast: bool) -> AnyPiece:
        if not device.is_on_device(tensor):
            return self._cast_tensor(entry.name, tensor) if is_cast else piece_of(entry, tensors.bytes_of(tensor))
        dtype = self._target if is_cast and self._target else tensor.dtype
        entry = tensors.entry_for(entry.name, tensor, dtype)
        return DevicePiece(entry, partial(self._baseline.compare, entry, tensor, dtype))

    def _on_host(self, name: str, tensor: torch.Tensor, is_cast: bool) -> Piece:
        if is_cast:
            return self._cast_tensor(name, tensor)
        return piece_of(tensors.entry_for(name, tensor), tensors.bytes_of(tensor))

    def recast(self, piece: Piece | Tie) -> Piece | Tie:
        """For a piece of a checkpoint, which is read a segment at a time."""
        if isinstance(piece, Tie):
            return piece
        if piece.entry.is_file:
            return self._recast_config(piece) if piece.entry.name == "config.json" else piece
        if not self._applies_to(piece.entry):
            return piece
        tensor = tensors.empty_for(piece.entry)
        piece.read_into(tensors.bytes_of(tensor))
        return self._cast_tensor(piece.entry.name, tensor)

    def _applies_to(self, entry: Entry) -> bool:
        is_other_float = self._target is not None and _CASTABLE.get(entry.dtype, self._target) != self._target
        return is_other_float and not any(fnmatchcase(entry.name, pattern) for pattern in self._kept)

    def _cast_tensor(self, name: str, tensor: torch.Tensor) -> Piece:
        entry, tensor = tensors.entry_for(name, tensor, self._target), tensor.detach()
        if not tensors.is_plain(tensor):
            return piece_of(entry, tensors.bytes_of(tensor.to(self._target)))
        flat, width = tensor.as_strided((tensor.numel(),), (1,)), BITS[entry.dtype] // 8

        masters = tensors.bytes_of(flat) if (flat.dtype, entry.dtype) == (torch.float32, "BF16") else None

        def read(start: int, size: int) -> Array:
            # A segment at a time: the cast values are compared while they are still in the cache.
            if masters is not None and (rounded := round_to_bf16(masters[2 * start : 2 * (start + size)])) is not None:
                return rounded
            return flat[start // width : (start + size) // width].to(self._target).view(torch.uint8).numpy()

        return Piece(entry, read, is_transient=True)

    def _recast_config(self, piece: Piece) -> Piece:
        """Loaders take the dtype from the config, and would cast the weights straight back."""
        content = as_bytes(bytearray(piece.entry.size))
        piece.read_into(content)
        try:
            config = json.loads(content.tobytes())
            stated = [key for key in ("dtype", "torch_dtype") if key in config]
        except (ValueError, TypeError):
            return piece
        name = str(self._target).removeprefix("torch.")
        if self._target is None or all(config[key] == name for key in stated):
            return piece
        text = json.dumps(config | dict.fromkeys(stated, name), indent=2)
        return next(file_pieces({"config.json": f"{text}\n".encode()}))


def _as_pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"expected (name, tensor) pairs, and got a {type(pair).__name__}")
    return pair[0], pair[1]
