"""A signer's work on its store: the root of a version that its owners have encoded, and a handover."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.frames import encode_table
from p2psync.codec.manifest import Manifest
from p2psync.codec.table import NO_SEGMENT, Table
from p2psync.errors import MismatchError
from p2psync.protocol.parts import PartCutter
from p2psync.protocol.records import MIN_CHUNK_BYTES, Header, Part, Seal
from p2psync.store.disk.contents import Contents
from p2psync.store.indexed_parts import read_hashes
from p2psync.store.store import Store, VerifiedPatch


def root_after(base: Contents | None, table: Table, hash_list: bytes) -> bytes:
    """Return the root of the version that has these new hashes, and otherwise those of the base."""
    in_base = np.full(len(table.segments), NO_SEGMENT) if base is None else table.indices_in(base.table)
    old = [*([] if base is None else base.hashes), b""]  # the last is for `NO_SEGMENT`
    hashes = list(map(old.__getitem__, in_base.tolist()))
    listed = read_hashes(hash_list, len(hashes))
    for index, digest in zip(listed.segments.tolist(), listed.digests, strict=True):
        hashes[index] = digest
    if not all(hashes):
        raise MismatchError(f"no owner has encoded {table.segments[hashes.index(b'')].entry.name!r}")
    return Manifest(table, hashes).root


def record_signed(store: Store, seal: Seal, parts: list[Part]) -> VerifiedPatch:
    """Verify and log a patch that this node has signed, and whose chunks it has written. Its commit must follow."""
    patch = store.log.find(seal.attempt)
    if patch is None:
        raise MismatchError("its patch could not be written")
    patch.parts = parts
    verified = store.verify(seal, patch)
    store.record(verified.sealed, patch)
    return verified


def write_handover(store: Store, header: Header, parent: Seal, key: Ed25519PrivateKey) -> tuple[Part, Seal]:
    """Write and sign a patch that changes nothing."""
    cutter = PartCutter(header, key, MIN_CHUNK_BYTES)
    cutter.add(encode_table(None))
    cut = cutter.flush()
    assert cut is not None
    part, data = cut
    store.log.arriving(header.attempt).write(part, 0, data)
    return part, cutter.seal(parent.root, parent, 0, parent.step)
