"""Reading what neighbours ask for out of the store."""

from typing import assert_never

import trio

from p2psync.node.faults import Faults
from p2psync.protocol.actions import ServeChunk, ServeManifest, ServeParts, ServeSegment, Upload
from p2psync.protocol.chunks import PARTS_PER_MESSAGE
from p2psync.protocol.messages import Chunk, Message, NoChunk, Records
from p2psync.store.replica import Replica


class Uploads:
    def __init__(self, replica: Replica, faults: Faults) -> None:
        self._replica, self._faults = replica, faults
        self._threads = trio.CapacityLimiter(replica.threads)

    async def serve(self, request: Upload) -> list[Message]:
        match request:
            case ServeChunk(_, attempt, index):
                patch = self._replica.log.find(attempt)
                data = None if patch is None else patch.read_chunk(index)
                return (
                    [NoChunk(attempt, index)]
                    if data is None
                    else self._faults.pass_through(Chunk(attempt, index, data))
                )
            case ServeParts(_, attempt, first):
                patch = self._replica.log.find(attempt)
                parts = [] if patch is None else [part.raw for part in patch.parts[first:]]
                return [Records(parts[at : at + PARTS_PER_MESSAGE]) for at in range(0, len(parts), PARTS_PER_MESSAGE)]
            case ServeManifest(_, origin):
                manifest = await trio.to_thread.run_sync(self._replica.serve_manifest, origin, limiter=self._threads)
                return [] if manifest is None else [manifest]
            case ServeSegment(_, table, index):
                segment = await trio.to_thread.run_sync(
                    self._replica.serve_segment, table, index, limiter=self._threads
                )
                return self._faults.pass_through(segment)
            case _:
                assert_never(request)
