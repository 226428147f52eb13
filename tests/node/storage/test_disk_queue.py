"""The disk queue, and the chunks and the evidence that go through it."""

import errno
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from p2psync.node.storage import disk_queue
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.home_writer import HomeWriter
from p2psync.protocol.invite import Invite
from p2psync.protocol.parts import PartCutter
from p2psync.protocol.records import MIN_CHUNK_BYTES, NOTHING, Header, Position, swarm_id
from p2psync.store.home.home import Home
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.swarm.actions import KeepChunk
from p2psync.swarm.events import Lost
from tests.support.lab import ROOT, ROOTS

pytestmark = pytest.mark.usefixtures("no_fsync")


def chunks_of(version):
    header = Header(swarm_id(ROOT), bytes([version]) * 16, Position(0, 0, version), NOTHING, b"", 1000, b"")
    body = b"".join(bytes([number]) * MIN_CHUNK_BYTES for number in range(16))
    part, _ = PartCutter(header, ROOTS.key, MIN_CHUNK_BYTES).add(body)
    return [KeepChunk(part, index, bytes([index]) * MIN_CHUNK_BYTES) for index in part.chunks]


@asynccontextmanager
async def running(folder, events):
    home = Home(folder)
    home.create()
    executor = StoreExecutor(Store(home, ROOT, 1, Residence.NOWHERE), events.append)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(executor.disk_queue.run)
        yield executor
        nursery.cancel_scope.cancel()


def test_chunks_are_served_while_unwritten_written_in_one_batch_and_on_disk_for_a_job(tmp_path, monkeypatch):
    batches = []
    write_all = disk_queue._write_all
    may_write = threading.Event()

    def slowly(batch):
        may_write.wait()
        batches.append(len(batch.writes))
        return write_all(batch)

    monkeypatch.setattr(disk_queue, "_write_all", slowly)

    async def main():
        async with running(tmp_path, []) as executor:
            chunks = chunks_of(1)
            attempt = chunks[0].part.attempt
            expected = [chunk.data for chunk in chunks]
            for chunk in chunks:
                executor.chunks.keep(chunk, None)
            assert [await executor.chunks.read(attempt, index) for index in range(16)] == expected
            assert executor.store.log.find(attempt) is None
            may_write.set()
            async with executor.write_lock:
                assert list(map(executor.store.log.find(attempt).read_chunk, range(16))) == expected
            assert batches == [16]

    trio.run(main)


def test_a_failed_write_loses_its_patch_and_later_ones_before_any_job_sees_them(tmp_path, monkeypatch):
    events = []

    async def main():
        async with running(tmp_path, events) as executor:
            store = executor.store
            write = store.quota.write
            full = iter([False, False, True])

            def write_or_fail(*arguments):
                if next(full, False):
                    raise OSError(errno.ENOSPC, "No space left on device")
                write(*arguments)

            monkeypatch.setattr(store.quota, "write", write_or_fail)
            first = chunks_of(1)
            later = chunks_of(2)
            attempts = [first[0].part.attempt, later[0].part.attempt]
            for chunk in first + later:
                executor.chunks.keep(chunk, None)
            async with executor.write_lock:
                assert events == list(map(Lost, attempts))
                assert executor.jobs.last_error.errno == errno.ENOSPC
                assert not list(store.home.scratch.iterdir())

            for attempt in attempts:
                executor.chunks.discard(attempt)
            for chunk in first:
                executor.chunks.keep(chunk, None)
            async with executor.write_lock:
                assert all(map(store.log.find(attempts[0]).read_chunk, range(16)))

    trio.run(main)


def test_nothing_is_sent_between_learning_evidence_and_saving_it(tmp_path):
    sent = []

    def send(name):
        return lambda: sent.append((name, (tmp_path / "evidence").exists()))

    async def main():
        async with running(tmp_path, []) as executor:
            writer = HomeWriter(executor.store.home, Invite(ROOT, bytes(32)), executor.disk_queue, executor.jobs.note)
            writer.after_evidence(send("before"))
            writer.save_evidence(())
            writer.after_evidence(send("first"))
            writer.after_evidence(send("second"))
            await executor.disk_queue.flush()

    trio.run(main)
    assert sent == [("before", False), ("first", True), ("second", True)]
