"""A few seconds of seeded mutation of the fuzz targets' seeds, without atheris. Prints the package that it ran."""

from pathlib import Path
from random import Random

import numpy as np
import pytest

import p2psync
from p2psync.codec import sparse
from p2psync.codec.changes import find_change
from p2psync.codec.jit import kernel
from p2psync.codec.simd import load_word
from tests.fuzz.targets import SEGMENTS, TARGETS, changed, old_segment

with pytest.raises(IndexError):  # or the checks are not on, and the rest would show little
    kernel(lambda data: load_word(data, 1))(np.zeros(8, np.uint8))

for number in range(len(SEGMENTS)):
    old, layout = old_segment(number)
    new = changed(old, 0.05)
    assert np.array_equal(
        sparse.decode(old, sparse.encode(old, *find_change(old, new, layout), layout), layout)[1], new
    )

random = Random(0)
for target, seeds in TARGETS.values():
    for seed in seeds():
        for _ in range(100):
            data = bytearray(seed[: random.choice([len(seed), len(seed), random.randrange(len(seed))]) + 1])
            data[random.randrange(len(data))] ^= 1 << random.randrange(8)
            target(bytes(data))
print(Path(p2psync.__file__).parent)
