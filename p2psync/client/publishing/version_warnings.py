"""What `publish` warns of: new NaNs and infinities, fp32 weights that make large patches, and doubts about a form."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from p2psync.codec.table import Table
from p2psync.tensors.casting.cast_plan import CastPlan, describe_doubt, describe_unused_globs

if TYPE_CHECKING:
    from p2psync.tensors.quantising.plan import QuantisationPlan

logger = logging.getLogger("p2psync.cast")  # its own, since the command line mutes the client's other warnings

_NO_CONFIG = "these weights have no config to ask Transformers about"
_FP32 = "Most fp32 weights changed, so this patch is nearly as large as the model."


class VersionWarnings:
    """Makes the warnings for each version, and remembers those that are given only once. `VersionBuilder` owns it."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def of_nonfinite(self, version: int, tensors: list[str]) -> list[Warning]:
        if not tensors:
            return []
        first, *others = tensors
        where = f"{first!r} and {len(others)} more" if others else repr(first)
        message = f"Version {version} has new NaN or infinite values in tensor {where}."
        return [RuntimeWarning(f"{message} They are sent as they are.")]

    def of_uncast_fp32(self, share_changed: float) -> list[Warning]:
        if share_changed <= 0.5 or not self._is_new(_FP32):
            return []
        advice = "If the workers run in bf16, pass dtype='bfloat16': patches then shrink about a hundredfold."
        return [UserWarning(f"{_FP32} {advice}")]

    def of_cast(self, plan: CastPlan | None, has_keep_dtype: bool) -> list[Warning]:
        """Say once that tensors were rounded without Transformers' word for it."""
        if plan is None:
            return []
        # Weights with no config may well be no model of Transformers, so that is only logged.
        if plan.is_blind and not has_keep_dtype and self._is_new(_NO_CONFIG):
            logger.warning("%s, or send the model's config.json, in its folder or in files", describe_doubt(_NO_CONFIG))
        if plan.doubt is not None and self._is_new(plan.doubt):
            return [UserWarning(describe_doubt(plan.doubt))]
        return []

    def of_quantising(self, plan: "QuantisationPlan | None") -> list[Warning]:
        return [] if plan is None else [UserWarning(line) for line in plan.warnings() if self._is_new(line)]

    def of_unused_globs(self, globs: Sequence[str], table: Table, config: bytes | None) -> list[Warning]:
        """Say once of each glob in `keep_dtype` that it names no tensor, as after a slip of the pen."""
        unchecked = [glob for glob in globs if self._is_new(f"keep_dtype {glob}")]
        return [UserWarning(line) for line in describe_unused_globs(unchecked, table, config)]

    def _is_new(self, subject: str) -> bool:
        is_new = subject not in self._told
        self._told.add(subject)
        return is_new
