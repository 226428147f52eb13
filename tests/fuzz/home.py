"""The fuzzer's way into a home: a whole one, with one file replaced. Only small text files may give an error."""

import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec import dense
from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change
from p2psync.codec.table import Entry, Table
from p2psync.errors import Error
from p2psync.protocol.addresses import address_at
from p2psync.protocol.records import NOTHING, Header, Position, public_key_of, swarm_id
from p2psync.store import retention
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeWriter
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from tests.support.disk import quick_folder

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))  # fixed, so that a saved input means the same in every run
ROOT = public_key_of(KEY)
TABLE = Table([Entry("v", "U8", (64,)), Entry("w", "BF16", (10, 20))], None)
LAST = 4


def content_of(version, index):
    content = np.random.default_rng(index).integers(0, 256, TABLE.segments[index].size, np.uint8)
    content[: 2 * version : 2] ^= 1
    return content


def publish(replica, version):
    parent, base = replica.current or (None, None)
    writer = ChangeWriter(replica.home.scratch, 1 << 20)
    contents = {index: Change(None, content_of(version, index)) for index in range(len(TABLE.segments))}
    writer.add(ChangeBatch.of(contents))
    changes = writer.changes()
    ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
    header = Header(swarm_id(ROOT), bytes([version]) * 16, Position(0, 0, version), *ancestry, TABLE.size)
    draft = Draft(base, TABLE, replica.home.scratch, changes)
    patch = replica.log.arriving(header.attempt)
    sealed = PatchEncoder(draft, changes, patch, 1).encode(header, parent, None, KEY, lambda part: None)
    replica.record(sealed, patch)
    replica.commit(draft, sealed)


@cache
def whole_home():
    """A folder to work in, and the files of a home with a snapshot of version 2 and patches on either side of it."""
    folder = quick_folder()
    (made := Home(folder.name)).create()
    replica = Store(made, ROOT, 1, Residence.MEMORY)
    for version in range(1, LAST + 1):
        publish(replica, version)
        with mock.patch.object(retention, "REPLAY_LIMIT", 2 if version == 2 else 99):
            replica.maintain()
    made.own_swarm()
    made.identity()
    made.save_port(4001)
    for name in ("addresses", "peers"):
        made.save_addresses(name, [address_at("127.0.0.1", 4001), address_at("::1", 4002)])
    for name in ("reserved", "floor"):
        made.save_position(name, Position(0, 0, LAST))
    return folder, {path: path.read_bytes() for path in sorted(made.path.rglob("*")) if path.is_file()}


def home(data):
    """A byte that picks the file, and its content."""
    if not data:
        return
    with mock.patch.object(os, "fsync"), mock.patch.object(logging.Logger, "handle"):
        folder, files = whole_home()
        path = list(files)[data[0] % len(files)]
        place = Home(folder.name)
        for residence in Residence:
            for each, content in (files | {path: data[1:]}).items():
                Path(each).write_bytes(content)
            if path.parent == place.path and not path.name.startswith("floor"):
                read_small_files(place)
                return
            check(Store(place, ROOT, 1, residence))


def read_small_files(place):
    assert place.position("reserved").version == LAST
    place.peers(), place.port()
    for read in (place.exists, place.identity, place.root_key, place.invite, place.addresses):
        with suppress(Error):
            read()


def check(store):
    assert store.floor.version == LAST
    assert store.held is None or store.held.position.version == LAST
    for index, segment in enumerate(TABLE.segments):
        if version := (served := store.serve_segment(TABLE.digest, index)).position.version:
            assert np.array_equal(dense.decode(served.payload, segment.size), content_of(version, index))
    for seal in store.log.seals:
        if patch := store.log.find(seal.attempt):
            patch.read_chunk(0)
    store.serve_manifest(origin=True)
    store.find_damage()


def home_seeds():
    for number, content in enumerate(whole_home()[1].values()):
        yield bytes([number]) + content


TARGETS = {"home": (home, home_seeds)}
