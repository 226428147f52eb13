"""The measured steps of a run, and what follows from them."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from p2psync.cli.profile.measure import StepSizes, Tally, total_of
from p2psync.cli.profile.quantisation import QuantisationReport
from p2psync.cli.ui.ordering import natural_order
from p2psync.cli.ui.output import size


@dataclass(frozen=True)
class ProfileReport:
    """The sizes of each step of a run, with their totals. The tables, the JSON and the plot are made from it."""

    names: list[str]  # one more than the steps
    steps: list[StepSizes]
    step_seconds: float
    quantisation: QuantisationReport | None = None

    @cached_property
    def total(self) -> Tally:
        return total_of(step.whole for step in self.steps)

    @cached_property
    def layers(self) -> dict[str, Tally]:
        """Each layer's tally, summed over the steps."""
        layers: dict[str, Tally] = {}
        for step in self.steps:
            for name, tally in step.layers.items():
                layers.setdefault(name, Tally()).add(tally)
        return {name: layers[name] for name in sorted(layers, key=natural_order)}

    def bits_per_second(self, count: float) -> float:
        """The rate at which that many bytes arrive within one step."""
        return 8 * count / self.step_seconds

    def as_json(self) -> dict[str, Any]:
        steps = [
            {"old": old, "new": new}
            | asdict(step.whole)
            | {
                "patch_bits_per_s": self.bits_per_second(step.whole.patch_bytes),
                "dense_bits_per_s": self.bits_per_second(step.whole.dense_bytes),
                "layers": {name: asdict(step.layers[name]) for name in self.layers if name in step.layers},
            }
            for old, new, step in zip(self.names, self.names[1:], self.steps, strict=False)
        ]
        quantisation = {} if self.quantisation is None else {"quantize": self.quantisation.as_json()}
        return {"step_s": self.step_seconds, "steps": steps} | quantisation


def rate(bits_per_second: float) -> str:
    return size(bits_per_second).replace("B", "bit/s")
