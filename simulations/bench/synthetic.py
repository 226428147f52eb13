"""Synthetic steps with the statistics of real ones.

Masters are normal with a spread of 0.2, as SmolLM2's are, and lie anywhere in their cells. A step adds normal noise
of one size to all, as Adam does, and the weights are the masters cast to the dtype.
"""

import math
from functools import cached_property

import torch

from simulations.bench.steps import State, Step

SPREAD = 0.2
USUAL_SHARE = 0.012


def noise_for(share: float) -> float:
    """The noise that changes this share of bf16 weights, by bisection on a sample."""
    generator = torch.Generator().manual_seed(0)
    masters, drift = (torch.randn(1 << 22, generator=generator) for _ in range(2))
    masters *= SPREAD
    before = masters.bfloat16()
    low = -12.0
    high = 1.0
    for _ in range(20):
        middle = (low + high) / 2
        found = ((masters + 10**middle * drift).bfloat16() != before).float().mean()
        low, high = (middle, high) if found < share else (low, middle)
    return float(10**high)


def master_pair(shape: tuple[int, ...], noise: float, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    masters = SPREAD * torch.randn(shape, generator=generator)
    return masters, masters + noise * torch.randn(shape, generator=generator)


def float_step(label: str, shapes: list[tuple[int, ...]], noise: float, dtype: torch.dtype, every: int = 1) -> Step:
    """Only every so many tensors are trained."""
    old = {}
    new = {}
    for number, shape in enumerate(shapes):
        name = f"model.layers.{number // 500}.experts.{number % 500}.weight"
        before, after = master_pair(shape, noise if number % every == 0 else 0.0, number)
        old[name] = before.to(dtype)
        new[name] = after.to(dtype)
    return Step(label, old, new)


def fp8_step(label: str, shapes: list[tuple[int, ...]], noise: float) -> Step:
    """With an fp32 scale for each block of 128 by 128, worked out again at each step."""
    states: list[State] = [{}, {}]
    for number, (rows, columns) in enumerate(shapes):
        for state, masters in zip(states, master_pair((rows, columns), noise, number), strict=True):
            blocks = masters.view(rows // 128, 128, columns // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            state[f"{number}.weight"] = (blocks / scales).view(rows, columns).to(torch.float8_e4m3fn)
            state[f"{number}.weight_scale_inv"] = scales.squeeze()
    return Step(label, *states)


def packed_step(label: str, shapes: list[tuple[int, ...]], noise: float) -> Step:
    """4-bit integers on a fixed grid, eight to an int32."""
    states: list[State] = [{}, {}]
    for number, shape in enumerate(shapes):
        for state, masters in zip(states, master_pair((math.prod(shape) // 2, 2), noise, number), strict=True):
            nibbles = (masters / (0.4 * SPREAD) + 8).clamp(0, 15).to(torch.uint8)
            state[f"{number}.qweight"] = (nibbles[:, 0] | nibbles[:, 1] << 4).view(torch.int32)
    return Step(label, *states)


class LargeModel:
    """Any size, without holding it or drawing it all: its tensors are rotations of one step on 64 MB of weights."""

    def __init__(self, size: float, share: float = USUAL_SHARE) -> None:
        pair = master_pair((1 << 25,), noise_for(share), 0)
        self._pair = [masters.bfloat16() for masters in pair]
        self.shape = self._pair[0].shape
        self.names = [f"layer.{number:04}" for number in range(max(round(size / self._pair[0].nbytes), 1))]
        self.size = len(self.names) * self._pair[0].nbytes

    def tensor(self, name: str, version: int) -> torch.Tensor:
        return self._pair[version % 2].roll(1001 * self.names.index(name))

    def state(self, version: int) -> State:
        return {name: self.tensor(name, version) for name in self.names}

    def overlapping_state(self, version: int) -> State:
        """Like `state`, as views of one buffer, so that a model of any size takes 128 MB for each version."""
        doubled = self._doubled[version % 2]
        return {name: doubled[1000 * number :][: self.shape[0]] for number, name in enumerate(self.names)}

    @cached_property
    def _doubled(self) -> list[torch.Tensor]:
        return [weights.repeat(2) for weights in self._pair]
