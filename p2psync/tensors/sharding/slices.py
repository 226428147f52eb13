"""`Slice`, by which a rank says where a plain tensor lies in the whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Slice:
    """One rank's part of a tensor, to publish in the tensor's place.

    Args:
        tensor: The part. It has as many axes as the whole.
        shape: Of the whole tensor.
        offset: For each axis, the index in the whole of the part's first element.
    """

    tensor: "torch.Tensor"
    shape: Sequence[int]
    offset: Sequence[int]
