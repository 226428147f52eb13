"""Reading what neighbours ask for out of the store."""

from typing import NamedTuple, assert_never

import trio

from p2psync.node.faults import Faults
from p2psync.protocol.actions import ServeManifest, ServeParts, ServePiece, Upload
from p2psync.protocol.chunks import in_messages
from p2psync.protocol.messages import Chunk, Message, Refusal, is_table
from p2psync.store.store import Store


class Answer(NamedTuple):
    messages: list[Message]
    piece_bytes: int = 0  # of a chunk or segment that counts as sent, even if a fault has dropped it


class Uploads:
    def __init__(self, store: Store, faults: Faults) -> None:
        self._store, self._faults = store, faults
        self._threads = trio.CapacityLimiter(store.threads)

    async def serve(self, request: Upload) -> Answer:
        match request:
            case ServePiece(_, table, index) if is_table(table):
                segment = await trio.to_thread.run_sync(self._store.serve_segment, table, index, limiter=self._threads)
                return Answer(self._faults.pass_through(segment), len(segment.payload))
            case ServePiece(_, attempt, index):
                patch = self._store.log.find(attempt)
                data = None if patch is None else patch.read_chunk(index)
                if data is None:
                    return Answer([Refusal(attempt, index)])
                return Answer(self._faults.pass_through(Chunk(attempt, index, data)), len(data))
            case ServeParts(_, attempt, first):
                patch = self._store.log.find(attempt)
                return Answer([] if patch is None else [*in_messages(patch.parts[first:])])
            case ServeManifest(_, origin):
                manifest = await trio.to_thread.run_sync(self._store.serve_manifest, origin, limiter=self._threads)
                return Answer([] if manifest is None else [manifest])
            case _:
                assert_never(request)
