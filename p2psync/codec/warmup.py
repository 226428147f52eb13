"""Compiles the kernels, or loads them from the cache, before they are needed."""

from collections.abc import Iterable

import numpy as np

from p2psync.codec import dense, sparse
from p2psync.codec.bulk import write_changes
from p2psync.codec.changes import Change, find_change
from p2psync.codec.checksum import checksum
from p2psync.codec.frames import make_frame, open_frame
from p2psync.codec.table import Entry, Table


def warm_up(dtypes: Iterable[str] = ("BF16", "U8")) -> None:
    """Runs the kernels for each dtype, since each lane width compiles apart. The default is bf16 and side files."""
    for dtype in dtypes:
        (segment,) = Table([Entry("", dtype, (1024,))]).segments
        old = np.random.default_rng(0).integers(0, 256, segment.size, np.uint8)
        new = old.copy()
        new[0] ^= 1
        dense.decode(dense.encode(new, segment.layout), segment.size)
        checksum(new, 0)
        write_changes([(new.copy(), Change(None, old))], threads=1)
        find_change(old, new, segment.layout).applied_to(old)
        payload, _ = sparse.encode_difference(old, new, segment.layout)
        open_frame(make_frame(0, segment, new, payload), segment, old)
