"""Recognising the scales of quantised weights. Rounding one would alter every weight that it multiplies."""

import re

from p2psync.codec.table import Entry

# What fp8, NVFP4, MXFP4, compressed-tensors, GPTQ, AWQ, ModelOpt, torchao and bitsandbytes call them, and nothing else.
_CERTAIN = re.compile(
    r"(\w*_)?(weight|input|output|activation|act|quant|proj|[qkv]|kv|prob)_(global_)?scales?(_\w+)?"
    r"|\w*(scale_inv|zero_points?)|scales|qzeros|qbiases|weight_offset|_?amax"
    r"|(nested_)?(absmax|quant_map)|SCB"
)
# These are also the names of ordinary parameters, such as a norm's `scale`.
_POSSIBLE = re.compile(r"\w*(scale|zero|offset|codebook)\w*|biases|tables2?")
_PACKED_DTYPES = ("F4", "F6_", "F8_", "I8", "U8", "I16", "U16", "I32", "U32")


def is_scale(name: str) -> bool:
    """Whether the name alone shows it to be a scale."""
    return _CERTAIN.fullmatch(name.rpartition(".")[2]) is not None


def may_be_scale(name: str) -> bool:
    """Whether it is a scale if its layer is quantised."""
    return _POSSIBLE.fullmatch(name.rpartition(".")[2]) is not None


def is_quantised(entry: Entry) -> bool:
    """Whether it could be the weights of a quantised layer."""
    return entry.dtype.startswith(_PACKED_DTYPES) and len(entry.shape) > 1


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]
