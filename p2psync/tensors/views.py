"""Seeing a torch tensor as a table entry and as bytes, and checking that it can travel or be written in place."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry, Table
from p2psync.errors import UsageError
from p2psync.tensors import overlap
from p2psync.tensors.partitioned import check_whole_model, check_whole_tensor
from p2psync.tensors.wrappers import state_of

_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # torch counts pairs along the last axis, safetensors single values
}
_TORCH_DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _TORCH_DTYPES.items()}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by width in bytes
WRAPPER_MARK = "__tensor_flatten__"  # the method of a tensor whose values are in other tensors

Model = torch.nn.Module | Mapping[str, torch.Tensor]


def named_tensors(model: object) -> Mapping[str, Any]:
    """Returns a Module's state dict without its wrappers' names, or a mapping as it is."""
    if isinstance(model, torch.nn.Module):
        check_whole_model(model)
        return state_of(model)
    if isinstance(model, Mapping):
        return model
    raise UsageError(f"expected a torch Module or a mapping of names to tensors, not {type(model).__name__}")


def entry_for(name: object, tensor: object) -> Entry:
    """Returns a tensor's table entry, or raises if it cannot travel."""
    if not isinstance(name, str):
        raise UsageError(f"tensor names must be strings, and {name!r} is not")
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    check_whole_tensor(name, tensor)
    if tensor.is_meta:
        raise UsageError(f"{name!r} is on the meta device, so it has no values")
    if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, WRAPPER_MARK):
        raise UsageError(f"{name!r} is sparse, nested, sharded or otherwise wrapped: pass plain tensors")
    if _bytes_reached(tensor) > tensor.untyped_storage().nbytes():
        raise UsageError(f"{name!r} has had its storage freed, as by offloading or FSDP: load or gather it first")
    code = _CODES.get(tensor.dtype)
    shape = tuple(tensor.shape)
    if code is None or (code == "F4" and not shape):
        raise UsageError(f"{name!r} has the dtype {tensor.dtype}, which safetensors cannot hold")
    return Entry(name, code, stored_shape(code, shape))


def code_of(dtype: torch.dtype) -> str:
    """Returns safetensors' name for a dtype that has one."""
    return _CODES[dtype]


def stored_shape(dtype: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Converts torch's shape to that of safetensors."""
    return (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape


def _bytes_reached(tensor: torch.Tensor) -> int:
    spanned = overlap.bytes_spanned(tensor)
    if not spanned:
        return 0
    return int(tensor.storage_offset()) * tensor.element_size() + spanned


def held(live: Mapping[str, Any]) -> dict[str, Any]:
    """Returns detached views of the tensors, which stay valid even if another thread moves or casts the model.

    It also keeps alive what a lazy mapping builds, or the next tensor could get the same address and pass for a tie.
    """
    detached = {}
    for name, value in live.items():
        check_whole_tensor(name, value)
        detached[name] = value.detach() if isinstance(value, torch.Tensor) else value
    return detached


def empty_for(entry: Entry) -> torch.Tensor:
    """Returns an uninitialised CPU tensor of the entry's dtype and shape."""
    if entry.dtype not in _TORCH_DTYPES:
        raise UsageError(f"{entry.name!r} has the dtype {entry.dtype}, which this torch does not have")
    shape = (*entry.shape[:-1], entry.shape[-1] // 2) if entry.dtype == "F4" else entry.shape
    return torch.empty(shape, dtype=_TORCH_DTYPES[entry.dtype], device="cpu")


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key for where a tensor's values lie, and how they are read."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors, as long as both are alive. Empty tensors are never tied."""
    return memory_of(tensor) if tensor.numel() else object()


def table_of(
    tensors: dict[str, Any], likely: Table | None = None, known: Mapping[str, tuple[Entry, Hashable]] | None = None
) -> Table:
    """Returns the tensors' table, with ties for those that share memory. It is `likely` itself if that is equal.

    `known` has the entry and the identity of those that are only a shard.
    """
    entries = []
    ties = {}
    first_names = dict[Hashable, str]()
    for name, tensor in tensors.items():
        if known and name in known:
            entry, identity = known[name]
        else:
            entry = entry_for(name, tensor)
            identity = identity_of(tensor)
        first = first_names.setdefault(identity, name)
        if first == name:
            entries.append(entry)
        else:
            ties[name] = first
    return Table.reusing(likely, entries, ties)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view as integers of the same width. A copy between float tensors may alter a NaN's payload."""
    return tensor.detach().view(INTEGERS[tensor.element_size()])


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds just its bytes, in order, where numpy can reach them."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> Array:
    """Returns the bytes as flat uint8 on the host: the tensor's own memory if it is plain, and otherwise a copy."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    if not is_plain(tensor):
        tensor = as_integers(tensor.resolve_conj().resolve_neg()).contiguous().cpu()
    return as_integers(tensor).numpy().reshape(-1).view(np.uint8)


def check_writable(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() and (tensor.is_conj() or tensor.is_neg() or overlap.overlaps_itself(tensor)):
        raise UsageError(
            f"{name!r} is an expanded or conjugate view, or its elements overlap in memory, so it cannot be written "
            "in place: give it memory of its own, with clone()"
        )


def check_disjoint(live: Mapping[str, torch.Tensor], names: Iterable[str]) -> None:
    """Raises if two of these overlap, since writing one would spoil the other. Name each tied tensor only once."""
    if pair := overlap.overlapping_pair({name: live[name] for name in names}):
        raise UsageError(
            f"{pair[0]!r} and {pair[1]!r} overlap in memory, so they cannot be written in place: "
            "give one of them memory of its own, with clone()"
        )


def mark_changed(*changed: torch.Tensor) -> None:
    """Tells autograd, and whatever caches by `_version`, of writes through numpy, which torch cannot see."""
    torch.autograd.graph.increment_version([tensor for tensor in changed if not tensor.is_inference()])
