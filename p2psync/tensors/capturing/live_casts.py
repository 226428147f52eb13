"""The dtype in which each of a batch of live tensors travels, which is worked out once and reused."""

import numpy as np
import torch
from msgspec.structs import replace

from p2psync.codec.dtypes import Array
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.casting.conversion import TORCH_FLOATS
from p2psync.tensors.described import Structure


class LiveCasts:
    """A cast plan's answers for the tensors of one `Structure`. Each list and array has an element for each tensor.

    Asking the plan takes several microseconds for each name, so `LiveWeightsReader` keeps this from one version to the
    next. It holds no tensor.
    """

    def __init__(self, structure: Structure, plan: CastPlan | None, is_spared: Array) -> None:
        """Without a plan nothing is cast, nor is a tensor for which the bool `is_spared` is set."""
        self.structure = structure
        self.plan = plan
        self._is_spared = is_spared
        self.entries = structure.entries.copy()  # as they travel
        self.dtypes = structure.dtypes.copy()
        self.is_cast = np.zeros(len(self.entries), np.bool_)
        self.needs_rounding = np.zeros(len(self.entries), np.bool_)  # from fp32 to bf16, for which there is a kernel
        if plan is None:
            return
        plan.notice(structure.entries)
        for number in np.flatnonzero(~is_spared).tolist():
            entry = structure.entries[number]
            dtype = plan.dtype_for(entry)
            if dtype != entry.dtype:
                self.entries[number] = replace(entry, dtype=dtype)
                self.dtypes[number] = TORCH_FLOATS[dtype]
                self.is_cast[number] = True
                self.needs_rounding[number] = (entry.dtype, dtype) == ("F32", "BF16")

    def holds_for(self, structure: Structure, plan: CastPlan | None, is_spared: Array) -> bool:
        """Whether a new one with these arguments would be the same. Neither plan may have seen other tensors."""
        if structure is not self.structure or not np.array_equal(is_spared, self._is_spared):
            return False
        if plan is None or self.plan is None:
            return plan is self.plan
        return plan.decides_as(self.plan)

    def target_of(self, number: int) -> torch.dtype | None:
        """Returns the dtype to cast a tensor to, or None if it travels as it is."""
        return self.dtypes[number] if self.is_cast[number] else None
