"""The formats that weights can be published in, and the tensors in which each stores a linear layer."""

from typing import Literal, NamedTuple, get_args

from p2psync.codec.table import Entry
from p2psync.errors import UsageError
from p2psync.system.extras import require

QuantizeName = Literal["fp8", "fp8-block", "int4"]

FP8_BLOCK = 128  # rows and columns
INT4_GROUPS = 128, 64, 32  # the widest that divides the model's layers is used
INT4_PER_WORD = 8
INT4_OFFSET = 8  # is added to each value, so that it can be packed without a sign

UNQUANTISABLE_ADAPTER = "an adapter alone cannot be quantised: publish merged weights, or leave quantize out"


def check_quantize(name: object) -> None:
    """Raises unless this is None, or a format that can be published here."""
    if name is None:
        return
    if name not in get_args(QuantizeName):
        raise UsageError(f"quantize must be one of {', '.join(get_args(QuantizeName))}, not {name!r}")
    require("quantize", "transformers", *([] if name == "fp8-block" else ["compressed_tensors"]))


class QuantisedLayer(NamedTuple):
    """How one matrix is stored: as narrow values, and a scale for each block, which multiplies them."""

    name: str  # of its weight before it was quantised
    shape: tuple[int, int]
    block: tuple[int, int]  # the last ones along each axis may be partial
    values: Entry
    scales: Entry
    stated_shape: Entry | None = None  # packed values do not show their shape by themselves

    @property
    def is_packed(self) -> bool:
        return self.stated_shape is not None

    @property
    def entries(self) -> list[Entry]:
        return list(filter(None, [self.values, self.scales, self.stated_shape]))


def fp8_layer(name: str, shape: tuple[int, int], block: tuple[int, int], scales: str, dtype: str) -> QuantisedLayer:
    """`scales` is the suffix of their name, and `dtype` is theirs."""
    grid = Entry(name + scales, dtype, grid_of(shape, block))
    return QuantisedLayer(name, shape, block, Entry(name, "F8_E4M3", shape), grid)


def int4_layer(name: str, shape: tuple[int, int], group: int, dtype: str) -> QuantisedLayer:
    """`dtype` is that of the scales."""
    values = Entry(f"{name}_packed", "I32", (shape[0], shape[1] // INT4_PER_WORD))
    scales = Entry(f"{name}_scale", dtype, grid_of(shape, (1, group)))
    return QuantisedLayer(name, shape, (1, group), values, scales, Entry(f"{name}_shape", "I64", (2,)))


def layer_in(format_name: QuantizeName, weight: Entry, group: int) -> QuantisedLayer:
    """Returns how a weight, as it would otherwise travel, is published in a format. `group` is for int4."""
    rows, columns = weight.shape
    if format_name == "fp8":
        return fp8_layer(weight.name, (rows, columns), (1, columns), "_scale", "F32")
    if format_name == "fp8-block":
        return fp8_layer(weight.name, (rows, columns), (FP8_BLOCK, FP8_BLOCK), "_scale_inv", "F32")
    return int4_layer(weight.name, (rows, columns), group, "F32" if weight.dtype == "F64" else weight.dtype)


def grid_of(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])
