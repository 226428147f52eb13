"""Saying once that a model holds some tensors less precisely than the version has them, or dequantised."""

import logging
from weakref import WeakSet

import torch

from p2psync.tensors.casting.roundable import describe_rounding
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.writing.fitting import Fit, Holding

logger = logging.getLogger("p2psync")

# By storage, since a model keeps its memory when the table changes and it gets a new `ModelWriter`.
_warned_of: WeakSet[torch.UntypedStorage] = WeakSet()


def warn_once(fit: Fit, live: DescribedTensors) -> None:
    """Logs how the model differs from the version, unless that has been done for these tensors."""
    if _is_news(fit.rounded, live):
        names = {holding.name for holding in fit.rounded}
        logger.warning("%s", describe_rounding("the model", names, fit.rounded[0].dtype))
    if _is_news([holding for holding in fit.holdings if holding.layer is not None], live):
        logger.warning("the version is quantised, and the model holds its layers dequantised, as plain floats")


def _is_news(holdings: list[Holding], live: DescribedTensors) -> bool:
    storages = [live.tensors[number].untyped_storage() for number in {holding.number for holding in holdings}]
    is_news = any(storage not in _warned_of for storage in storages)
    _warned_of.update(storages)
    return is_news
