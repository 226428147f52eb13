"""SGLang's custom weight loader, which runs in each of its workers."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from p2psync.codec.table import Entry, Table
from p2psync.errors import EngineError
from p2psync.integrations.serving.shared_lease import LentVersion, NoOfferError, run_offered_task
from p2psync.integrations.tensor_stream import checked_copies
from p2psync.tensors.casting import scales
from p2psync.tensors.views import entry_for

logger = logging.getLogger("p2psync")

MEDIA_MODULE = "sglang.srt.managers.mm_schedule"

_FLOATS = {"BF16", "F16", "F32"}
_MARKED = _FLOATS | {"F8_E4M3"}
_UNWRITTEN = -47_104.0  # exact in each of the floats, and far from any trained weight


def load(model: Any, named_tensors: object) -> None:
    """Loads the version that `p2psync serve` has on offer.

    `named_tensors` comes from the request, and is never read: whoever has SGLang's admin key can have this called.
    """
    try:
        run_offered_task(partial(_load, model), dict[str, str], logger)
    except NoOfferError:
        logger.warning("p2psync's loader was called while it had no version on offer, and has changed nothing")


def _load(model: Any, version: LentVersion, roundable: Mapping[str, str]) -> list[str]:
    """Writes all weights, and returns the names of those that the model holds rounded.

    `roundable` gives the tensors that may be held in a narrower dtype, each with that dtype.
    """
    _check_fp8_is_as_loaded(model)
    parameters = {name: value.data for name, value in model.named_parameters()}
    entries = [entry_for(name, value) for name, value in parameters.items()]
    rounded = _check_dtypes(version.weights.table, entries, roundable)
    # SGLang's models skip the names that they do not know, so a mark in each matrix shows whether it was written.
    marked = _matrices_to_mark(entries)
    with torch.inference_mode():
        for name in marked:
            _first_element(parameters[name]).copy_(_mark_for(parameters[name]))
    with torch.no_grad():
        model.load_weights(checked_copies(version.weights, version.checksums))
    for name, value in model.named_parameters():
        if name in marked and _is_marked(value.data):
            raise EngineError(f"the version has no tensor for the model's {name!r}: is it of another architecture?")
    _clear_media_cache()
    return rounded


def _check_fp8_is_as_loaded(model: Any) -> None:
    """Raises if SGLang has quantised block fp8 again and packed its scales, as it does for DeepGEMM on Blackwell."""
    for name, value in model.named_parameters():
        if name.endswith("weight_scale_inv") and (getattr(value, "format_ue8m0", False) or value.dtype == torch.int32):
            raise EngineError(
                f"it has repacked {name!r} for this GPU, and cannot reload that: "
                "set SGLANG_ENABLE_JIT_DEEPGEMM=0, publish unquantised weights, or use vLLM"
            )


def _first_element(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(0,) * tensor.dim()]


def _mark_for(tensor: torch.Tensor) -> torch.Tensor:
    """Every number in fp8 is a likely weight, so its mark is a NaN, which no quantised weight is."""
    return torch.tensor(math.nan if tensor.dtype == torch.float8_e4m3fn else _UNWRITTEN).to(tensor.dtype)


def _is_marked(tensor: torch.Tensor) -> bool:
    first = _first_element(tensor).float().item()
    return math.isnan(first) if tensor.dtype == torch.float8_e4m3fn else first == _UNWRITTEN


def _matrices_to_mark(entries: list[Entry]) -> set[str]:
    """Returns the float matrices, but for quantisation scales.

    SGLang makes some scales by itself, and a mark left in one would multiply the weights.
    """
    quantised = {scales.layer_of(entry.name) for entry in entries if scales.is_quantised(entry)}

    def is_scale(name: str) -> bool:
        return scales.is_scale(name) or (scales.may_be_scale(name) and scales.layer_of(name) in quantised)

    matrices = (entry for entry in entries if len(entry.shape) > 1 and entry.size and entry.dtype in _MARKED)
    return {entry.name for entry in matrices if not is_scale(entry.name)}


def _clear_media_cache() -> None:
    """Clears the worker's embeddings of images and sounds, which old weights made and which a flush leaves."""
    cache = getattr(sys.modules.get(MEDIA_MODULE), "embedding_cache", None)
    if cache is not None:
        cache.clear()


def _check_dtypes(table: Table, parameters: list[Entry], roundable: Mapping[str, str]) -> list[str]:
    """Returns the names of the tensors that will be rounded, and raises if one of them must not be."""
    by_name = {parameter.name: {parameter.dtype} for parameter in parameters}
    by_module = defaultdict[str, set[str]](set)  # the dtypes of the matrices in it, at any depth
    for parameter in parameters:
        if len(parameter.shape) > 1:
            for module in _modules_around(parameter.name):
                by_module[module].add(parameter.dtype)
    rounded = []
    for name, entry in table.tensors.items():
        held = by_name.get(name)
        if held is None and len(entry.shape) > 1:  # it is fused into another, so it must suit a matrix nearby
            held = next(filter(None, map(by_module.get, _modules_around(name))), None)
        if held is None or entry.dtype not in _FLOATS or held & {entry.dtype, "F32"}:
            continue
        if roundable.get(name) not in held:
            raise EngineError(
                f"{name!r} is {entry.dtype}, which SGLang would round to {' or '.join(sorted(held))}: "
                "publish in the dtype that it serves"
            )
        rounded.append(name)
    return rounded


def _modules_around(name: str) -> list[str]:
    """Returns the names of the modules that hold a tensor, from the innermost to the model, whose name is empty."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]
