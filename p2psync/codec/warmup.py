"""Compiles the kernels, or loads them from the cache, before they are needed."""

import io
from collections.abc import Iterable

import numpy as np

from p2psync.codec import dense, sparse
from p2psync.codec.batch_decoding import decode_batch
from p2psync.codec.batch_encoding import EncodeOptions, encode_batch
from p2psync.codec.bulk import write_rows
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import find_change
from p2psync.codec.checksum import checksum
from p2psync.codec.frame_index import index_frames
from p2psync.codec.frames import HEADER
from p2psync.codec.rows import address_of, at_addresses
from p2psync.codec.table import Entry, Table


def warm_up(dtypes: Iterable[str] = ("BF16", "U8")) -> None:
    """Runs the kernels for each dtype, since each lane width compiles apart. The default is bf16 and side files."""
    for dtype in dtypes:
        table = Table([Entry("", dtype, (1024,))])
        layout = table.segments[0].layout
        old = np.random.default_rng(0).integers(0, 256, table.size, np.uint8)
        new = old.copy()
        new[0] ^= 1
        rows = at_addresses(table.rows, np.array(address_of(old)))
        dense.decode(dense.encode(new, layout), table.size)
        checksum(new, 0)
        change = find_change(old, new, layout)
        change.applied_to(old)
        changes = ChangeBatch.of({0: change})
        (frame,) = encode_batch(np.arange(1), rows, changes.rows(), EncodeOptions()).frames
        decode_batch(frame, 0, index_frames(io.BytesIO(frame), len(frame), 1), rows)
        sparse.decode(old, frame[HEADER.size :], layout)
        write_rows(rows, [changes.rows()], threads=1, with_checksums=False)
