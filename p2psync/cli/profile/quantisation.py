"""What quantising does to a run: to its patches, and to the weights themselves."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from p2psync.cli.profile.measure import Tally
from p2psync.cli.ui.output import size
from p2psync.codec.table import read_range
from p2psync.tensors.quantising.dequantising import dequantised

if TYPE_CHECKING:
    from p2psync.client.quantised_checkpoint import QuantisedCheckpoint


@dataclass(frozen=True)
class WeightError:
    """The norm of the difference that quantising makes, as a share of the weights' own norm."""

    overall: float
    worst: float
    worst_layer: str


def measure_error(checkpoint: "QuantisedCheckpoint") -> WeightError:
    """Measures the quantised layers, without any weights that are not finite."""
    import torch

    squares = {}  # by layer: the sums of squares of the differences, and of the weights
    for layer in checkpoint.layers:
        weights = checkpoint.weights_of(layer).float()
        content = dequantised(layer, lambda entry: read_range(checkpoint, entry), "F32")
        difference = torch.from_numpy(content).view(torch.float32).view(layer.shape).sub_(weights)
        squares[layer.name] = [float(each.nan_to_num(0, 0, 0).norm()) ** 2 for each in (difference, weights)]
    errors = {name: _share(*sums) for name, sums in squares.items()}
    worst = max(errors, key=errors.__getitem__)
    return WeightError(_share(*map(sum, zip(*squares.values(), strict=True))), errors[worst], worst)


def _share(squared_error: float, squared_weights: float) -> float:
    return math.sqrt(squared_error / squared_weights) if squared_weights else 0.0


@dataclass(frozen=True)
class QuantisationReport:
    """A run's patches with and without quantising, summed over its steps, and the error in its last checkpoint."""

    format: str
    steps: int
    whole: Tally
    plain_whole: Tally
    layers: Tally  # of those that are quantised, with their scales
    plain_layers: Tally
    error: WeightError

    def lines(self) -> list[str]:
        error = self.error
        return [
            f"In {self.format}, the model has {size(self.whole.dense_bytes / self.steps)} in place of "
            f"{size(self.plain_whole.dense_bytes / self.steps)}.",
            f"A patch of the quantised layers and their scales has {self._compared(self.layers, self.plain_layers)}.",
            f"A patch of the whole model has {self._compared(self.whole, self.plain_whole)}.",
            f"The quantised weights are off by {error.overall:.2%} of their norm, "
            f"and by at most {error.worst:.2%}, in {error.worst_layer}.",
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "patch_bytes": self.whole.patch_bytes,
            "plain_patch_bytes": self.plain_whole.patch_bytes,
            "layer_patch_bytes": self.layers.patch_bytes,
            "plain_layer_patch_bytes": self.plain_layers.patch_bytes,
            "error": self.error.overall,
            "worst_error": self.error.worst,
            "worst_layer": self.error.worst_layer,
        }

    def _compared(self, quantised: Tally, plain: Tally) -> str:
        sizes = f"{size(quantised.patch_bytes / self.steps)} in place of {size(plain.patch_bytes / self.steps)}"
        return f"{sizes} ({plain.patch_bytes / max(quantised.patch_bytes, 1):.1f}x smaller)"
