"""SGLang's custom weight loader, which runs in each of its workers."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from p2psync.client.live.tensors import entry_for
from p2psync.codec.table import Table
from p2psync.errors import EngineError, Error
from p2psync.integrations.copies import checked_copies
from p2psync.integrations.sglang.handover import FOLDER_VARIABLE, Offer, leave_receipt, read_offer
from p2psync.store.files import RawFile
from p2psync.store.weights import MappedWeights

logger = logging.getLogger("p2psync")

_FLOATS = {"BF16", "F16", "F32"}
_UNWRITTEN = -47_104.0  # exact in each of those, and far from any trained weight


def load(model: Any, named_tensors: object) -> None:
    """Loads what `p2psync serve` has on offer. `named_tensors` comes from the request, and is never read."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or (offer := read_offer(Path(folder))) is None:
        logger.warning("p2psync's loader was called while it had no version on offer, and has changed nothing")
        return
    fault = None
    try:
        _load(model, offer)
    except Exception as error:  # a model's own `load_weights` may raise anything
        fault = str(error) if isinstance(error, Error) else repr(error)
        logger.error("p2psync could not load the weights: %s", fault, exc_info=not isinstance(error, Error))
    leave_receipt(Path(folder), fault)


def _load(model: Any, offer: Offer) -> None:
    table = Table.from_compressed(offer.table)
    weights = MappedWeights(table, RawFile.open(Path(offer.memory)), writable=False)
    parameters = {name: value.data for name, value in model.named_parameters()}
    _check_dtypes(table, parameters)
    # SGLang's models skip the names that they do not know, so a mark in each matrix shows whether it was written.
    corners = {
        name: value[(0,) * value.dim()]
        for name, value in parameters.items()
        if value.dim() > 1 and value.numel() and entry_for(name, value).dtype in _FLOATS
    }
    with torch.inference_mode():
        for corner in corners.values():
            corner.fill_(_UNWRITTEN)
    with torch.no_grad():
        model.load_weights(checked_copies(weights, dict(zip(table.entries, offer.checksums, strict=True))))
    for name, value in model.named_parameters():
        if name in corners and value[(0,) * value.dim()] == _UNWRITTEN:
            raise EngineError(f"the version has no tensor for the model's {name!r}: is it of another architecture?")


def _check_dtypes(table: Table, parameters: dict[str, torch.Tensor]) -> None:
    """A tensor that is fused into another has no parameter of its name, so it need only suit one of the matrices."""
    dtypes = {name: entry_for(name, value).dtype for name, value in parameters.items()}
    of_matrices = {dtype for name, dtype in dtypes.items() if parameters[name].dim() > 1}
    for name, entry in table.tensors.items():
        held = {dtypes[name]} if name in dtypes else of_matrices if len(entry.shape) > 1 else {entry.dtype}
        if entry.dtype in _FLOATS and not held & {entry.dtype, "F32"}:
            raise EngineError(
                f"{name!r} is {entry.dtype}, which SGLang would round to {' or '.join(sorted(held))}: "
                "publish in the dtype that it serves"
            )
