"""Uploading a patch from a real store to a folder, with no node."""

import math
import threading
import weakref
from types import SimpleNamespace

import trio

from p2psync.node.mirror.async_bucket import AsyncBucket
from p2psync.node.mirror.encrypted_bucket import EncryptedBucket
from p2psync.node.mirror.uploading import upload_patch
from p2psync.options.mirror_location import Location
from p2psync.protocol.invite import Invite
from tests.support.lab import ROOT, author, open_replica
from tests.support.processes import eventually
from tests.support.weights import Run


def test_a_patch_that_leaves_the_log_during_its_upload_is_closed_off_the_loop(tmp_path):
    """The last close of a removed file frees its blocks, and so waits for the disk."""
    store = open_replica(tmp_path / "home")
    seal = author(store, Run(shapes={"w": (200, 100)}).state(), bytes(16))
    store.log.discard(seal.attempt)  # so that only the log has it
    closed_in = []
    weakref.finalize(store.log.find(seal.attempt).file, lambda: closed_in.append(threading.current_thread()))
    encrypted = EncryptedBucket(Location.parse(tmp_path / "mirror"), Invite(ROOT, bytes(32), 1))
    unlimited = SimpleNamespace(mirror_quota=lambda direction, now: math.inf)

    def empty_the_log(event):
        store.log.keep_only(())

    async def upload():
        bucket = AsyncBucket(encrypted, unlimited, report=empty_the_log)
        return await upload_patch(bucket, store, seal)

    uploaded = trio.run(upload)
    assert store.log.seals == ()
    assert len(encrypted.list_sizes()) == uploaded.blocks + 1
    eventually(lambda: closed_in)
    assert closed_in != [threading.current_thread()]
