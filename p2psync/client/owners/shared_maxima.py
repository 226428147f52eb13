"""Agreeing on the maxima of quantised blocks that several ranks hold a part of, when ranks hold different layers."""

import math
from collections import defaultdict

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.packing import Packed
from p2psync.tensors.capturing.items import BLOCK_KEY_BITS, joined_maxima
from p2psync.tensors.sharding.regions import Region


class MaximaStop(Packed, frozen=True):
    """A rank has measured some sharded layers, and waits. The fields are those of `SharedMaxima`, as bytes."""

    layers: list[tuple[str, Region]]
    blocks: bytes
    maxima: bytes

    def by_layer(self) -> list[tuple[str, Array, Array]]:
        """Returns each layer that it shares blocks of, with their numbers and its maxima of them, in order."""
        keys = np.frombuffer(self.blocks, np.int64)
        places = keys >> BLOCK_KEY_BITS
        maxima = np.frombuffer(self.maxima, np.int32)
        blocks = keys & (1 << BLOCK_KEY_BITS) - 1
        return [(self.layers[at][0], blocks[places == at], maxima[places == at]) for at in np.unique(places).tolist()]


class MaximaBoard:
    """Collects the ranks' maxima of one version, and answers a rank once all parts of its layers have come."""

    def __init__(self) -> None:
        self._regions: dict[str, set[Region]] = defaultdict(set)
        self._told: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
        self._joined: dict[str, tuple[Array, Array]] = {}

    def add(self, stop: MaximaStop) -> None:
        for name, region in stop.layers:
            self._regions[name].add(region)
        for name, blocks, maxima in stop.by_layer():
            self._told[name].append((blocks, maxima))
            self._joined.pop(name, None)

    def awaited(self, stop: MaximaStop) -> str | None:
        """Returns a layer of this rank's of which some part has not come yet."""
        return next((name for name, _, _ in stop.by_layer() if not self._is_complete(name)), None)

    def answer(self, stop: MaximaStop) -> bytes:
        """Returns the maxima of its blocks over all ranks."""
        answers = []
        for name, own, _ in stop.by_layer():
            blocks, maxima = self._maxima_of(name)
            answers.append(maxima[blocks.searchsorted(own)].tobytes())
        return b"".join(answers)

    def _is_complete(self, name: str) -> bool:
        regions = self._regions[name]
        return sum(math.prod(it.local_shape) for it in regions) >= math.prod(next(iter(regions)).shape)

    def _maxima_of(self, name: str) -> tuple[Array, Array]:
        if name not in self._joined:
            keys, values = map(np.concatenate, zip(*self._told[name], strict=True))
            self._joined[name] = joined_maxima(keys, values)
        return self._joined[name]
