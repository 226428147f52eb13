"""Checkpoints that nothing can compress, for measuring real nodes."""

import warnings
from pathlib import Path

import numpy as np

from p2psync.checkpoint.writer import writing_checkpoint
from p2psync.client.publisher import Publisher
from p2psync.codec.table import Entry, Table

DTYPE = "BF16"


def write_noise(path: Path, size: int, seed: int) -> Path:
    """Each seed gives other bits throughout, so a patch between two is as large as either."""
    table = Table([Entry("noise", DTYPE, (-(-size // 2),))], {})
    random = np.random.default_rng(seed)
    path.unlink(missing_ok=True)  # the last version's
    with writing_checkpoint(path, table) as sink:
        for index, segment in enumerate(table.segments):
            sink(index, np.frombuffer(random.bytes(segment.size), np.uint8))
    return path


def publish_noise(publisher: Publisher, checkpoint: Path) -> int:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # random bits hold NaNs
        return publisher.publish(checkpoint)
