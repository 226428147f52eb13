"""The quantised versions that an engine would not hold as the trainer signed them."""

import math
import re

from p2psync.codec.table import Table
from p2psync.errors import EngineError

_JOINED_WEIGHT = re.compile(r"(^|\.)(q_proj|gate_proj|w1)\.weight$")


def check_fp8_scales(table: Table, engine_name: str) -> None:
    """Raises if layers that the engine joins have one scale each. It would quantise them again, to the largest."""
    for name, entry in table.tensors.items():
        if entry.dtype == "F8_E4M3" and _JOINED_WEIGHT.search(name):
            scale = table.tensor(f"{name}_scale")
            if scale is not None and math.prod(scale.shape) == 1 < entry.shape[0]:
                raise EngineError(
                    f"{engine_name} would quantise {name!r} again, since it has one scale for the whole tensor: "
                    "publish the unquantised model with quantize='fp8' or 'fp8-block'"
                )
