"""A checkpoint as it is published: under a checkpoint's names, then cast, and then quantised."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from p2psync.checkpoint.trainer_layouts import is_dcp, model_folder
from p2psync.client.cast_checkpoint import CastCheckpoint
from p2psync.client.checkpoints import PathLike, locate, open_checkpoint
from p2psync.codec.table import Source
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.quantising.formats import QuantizeName

if TYPE_CHECKING:
    from p2psync.client.quantised_checkpoint import QuantisedCheckpoint


class PublishedForm(NamedTuple):
    """A checkpoint in the form that workers get, with the steps that lead there, if there are any."""

    source: Source
    cast: CastPlan | None
    quantised: "QuantisedCheckpoint | None"


def open_as_published(
    checkpoint: PathLike,
    dtype: str | None,
    quantize: QuantizeName | None,
    keep_dtype: Sequence[str],
    config: bytes | None,
) -> PublishedForm:
    """`dtype` is a name of safetensors. `config` stands in if the checkpoint has none of its own."""
    path = locate(checkpoint)
    source = open_checkpoint(path)
    # Each of these imports torch and Transformers, which takes seconds. An ordinary checkpoint needs neither.
    if quantize is not None or is_dcp(model_folder(path)):
        from p2psync.client.saved_checkpoint import as_saved

        source = as_saved(source, config)
    cast = None if dtype is None else CastCheckpoint(source, dtype, keep_dtype, config)
    plan = None if cast is None else cast.plan
    if quantize is None:
        return PublishedForm(cast or source, plan, None)
    from p2psync.client.quantised_checkpoint import QuantisedCheckpoint

    if dtype is not None and config is not None:
        config = stating_dtype(config, dtype)
    quantised = QuantisedCheckpoint(cast or source, quantize, keep_dtype, config)
    return PublishedForm(quantised, plan, quantised)
