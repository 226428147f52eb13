"""Checkpoints that nothing can compress, written without torch."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DTYPE = "F16"  # as wide as bf16, which numpy lacks

_TENSORS = 4


def write_random_checkpoint(path: Path, size: int, seed: int) -> Path:
    """Each seed gives other bits throughout, so a patch between two is as large as either."""
    bits = np.random.default_rng(seed).integers(0, 1 << 16, size // 2, np.uint16)
    tensors = np.array_split(bits.view(np.float16), _TENSORS)
    save_file({f"layer{number}": tensor for number, tensor in enumerate(tensors)}, path)
    return path
