"""Reading what neighbours ask for out of the store."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar, assert_never

import trio

from p2psync.node.net.fault_injection import FaultInjector
from p2psync.protocol.messages import Chunk, Message, Refusal, in_messages, is_table
from p2psync.store.carried import CarriedPieces
from p2psync.store.pins import Pins
from p2psync.store.store import Store
from p2psync.swarm.actions import Carry, Forward, ServeManifest, ServeParts, ServePiece, Upload
from p2psync.swarm.events import Carried

T = TypeVar("T")

_EXPIRY_CHECK_SECONDS = 10.0


class UploadAnswer(NamedTuple):
    """The messages that answer one request."""

    messages: list[Message]
    piece_bytes: int = 0  # of a chunk or segment that counts as sent, even if a fault has dropped it


class Uploads:
    """Turns the swarm's upload actions into messages, by reading chunks, segments and manifests from the store.

    It owns the pins for slow peers, and a limit on the threads that read. The swarm decides what is sent, and when.
    `read_chunk` takes an attempt and an index, and returns None for a chunk that the node cannot give.
    """

    def __init__(
        self,
        store: Store,
        read_chunk: Callable[[bytes, int], Awaitable[bytes | None]],
        root_key: bytes,
        faults: FaultInjector,
    ) -> None:
        self._read_chunk = read_chunk
        self._store = store
        self._pins = Pins(store, root_key)
        self._carried = CarriedPieces(store)
        self._faults = faults
        self._threads = trio.CapacityLimiter(store.threads)

    async def expire_pins(self) -> None:
        while True:
            await trio.sleep(_EXPIRY_CHECK_SECONDS)
            await trio.to_thread.run_sync(self._pins.expire, trio.current_time())
            await trio.to_thread.run_sync(self._carried.expire)

    async def carry(self, order: Carry, report: Callable[[Carried], None]) -> None:
        piece = order.piece
        outcome = await self._in_thread(lambda: self._carried.add(piece, order.part))
        report(Carried(order.peer, piece.key, piece.index, outcome))

    async def serve(self, request: Upload) -> UploadAnswer:
        now = trio.current_time()
        match request:
            case ServePiece(_, key, index) if (piece := self._carried.find(key, index)) is not None:
                size = len(piece.data if isinstance(piece, Chunk) else piece.payload)
                return UploadAnswer(self._faults.pass_through(piece), size)
            case ServePiece(peer, table, index) if is_table(table):
                segment = await self._in_thread(lambda: self._pins.serve_segment(peer, table, index, now))
                return UploadAnswer(self._faults.pass_through(segment), len(segment.payload))
            case ServePiece(_, attempt, index):
                data = await self._read_chunk(attempt, index)
                if data is None:
                    return UploadAnswer([Refusal(attempt, index)])
                return UploadAnswer(self._faults.pass_through(Chunk(attempt, index, data)), len(data))
            case ServeParts(_, attempt, first):
                return UploadAnswer(await self._in_thread(lambda: self._read_parts(attempt, first)))
            case ServeManifest(peer, origin, pin_after):
                manifest = await self._in_thread(lambda: self._pins.serve_manifest(peer, origin, pin_after, now))
                return UploadAnswer([] if manifest is None else [manifest])
            case Forward(_, message):
                return UploadAnswer([message])
            case _:
                assert_never(request)

    def _read_parts(self, attempt: bytes, first: int) -> list[Message]:
        patch = self._store.log.find(attempt)
        return [] if patch is None else [*in_messages(patch.parts[first:])]

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(work, limiter=self._threads)
