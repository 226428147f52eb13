"""Answering the clients of this node's home."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar, cast

import trio

from p2psync.codec.packing import unpack
from p2psync.codec.table import Table
from p2psync.errors import Error, HomeError, NodeError, NotReadyError
from p2psync.ipc.framing import MessageReader, attachment, framed
from p2psync.ipc.requests import (
    Attend,
    Borrow,
    CallResult,
    Casting,
    Flush,
    GetCasting,
    GetOptions,
    GetSigningKey,
    GetStatus,
    Loan,
    MakeCall,
    NeedRoom,
    NodeReply,
    NodeRequest,
    Serves,
    SetCasting,
    Submit,
    Suspect,
    TakeCall,
)
from p2psync.ipc.status import Failure, NodeStatus
from p2psync.node.driver import Driver
from p2psync.node.starter import is_starter_gone
from p2psync.node.storage.executor import in_thread
from p2psync.options.node_settings import Settings
from p2psync.protocol.records import NOTHING, public_key_in
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.retention import KeepVersions
from p2psync.store.store import Store
from p2psync.system.files import RawFile

T = TypeVar("T")


class _Client:
    def __init__(self, connection: trio.socket.SocketType) -> None:
        self._connection = connection

    async def receive(self, schema: type[T]) -> tuple[T, list[RawFile]]:
        inbox = MessageReader()
        try:
            while inbox.needs:
                inbox.add(*(await self._connection.recvmsg(inbox.needs, MessageReader.ANCILLARY_BYTES))[:2])
        except ConnectionError:
            raise EOFError from None
        return unpack(inbox.body, schema, "a client's request"), inbox.files

    async def reply(self, value: object, files: Sequence[RawFile] = (), failure: Failure | None = None) -> None:
        """A client that has gone needs no answer."""
        data = memoryview(framed(NodeReply(failure, value)))
        with suppress(ConnectionError):
            data = data[await self._connection.sendmsg([data], attachment(files)) :]
            while data:
                data = data[await self._connection.send(data) :]

    async def unless_closed(self, work: Callable[[], Awaitable[T]]) -> T:
        results: list[T] = []

        async def run() -> None:
            results.append(await work())
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await self.wait_closed()
            nursery.cancel_scope.cancel()
        if not results:
            raise EOFError
        return results[0]

    async def wait_closed(self) -> None:
        with suppress(ConnectionError):
            await self._connection.recv(1)


class ControlServer:
    """Serves each connection to the home's socket as one request. The service runs it."""

    def __init__(self, driver: Driver, settings: Settings, status: Callable[[int], Awaitable[NodeStatus]]) -> None:
        self._worker = driver.worker
        self._author = driver.author
        self._switchboard = driver.switchboard
        self._swarm = driver.swarm
        self._options = settings.options
        self._signing_key = driver.signing_key
        self._casting = Casting(settings.trainer.dtype, settings.trainer.keep_dtype)
        self._status = status

    @property
    def _replica(self) -> Store:
        store = self._worker.store
        if not store.is_in_memory:
            raise HomeError(f"a relay runs in {store.home}, and holds no weights to read: use another home")
        return store

    async def run(self, listener: socket.socket) -> None:
        await trio.serve_listeners(self._serve, [trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))])

    async def _serve(self, stream: trio.SocketStream) -> None:
        client = _Client(stream.socket)
        try:
            request, _ = await client.receive(cast(Any, NodeRequest))
            if is_starter_gone():
                return  # or a client that has restarted would attach to a node that is about to end
            if isinstance(request, GetStatus):
                await client.reply(await self._status(request.unless_serial))
            elif isinstance(request, GetOptions):
                kept: KeepVersions = self._worker.store.retention.number or "default"  # which may be the home's own
                await client.reply(replace(self._options, keep_versions=kept))
            elif isinstance(request, GetSigningKey):
                await client.reply(self._signing_key)
            elif isinstance(request, GetCasting):
                await client.reply(self._casting)
            elif isinstance(request, SetCasting):
                self._casting = request.casting
                await client.reply(None)
            elif isinstance(request, Suspect):
                self._worker.store.is_suspect = True
                await client.reply(None)
            elif isinstance(request, Flush):
                async with self._worker.write_lock:
                    await client.reply(None)
            elif isinstance(request, Attend):
                await self._attend(client, request)
            elif isinstance(request, MakeCall):
                await self._make_call(client, request)
            elif isinstance(request, TakeCall):
                await self._hand_over_a_call(client)
            elif request.purpose in ("publish", "publish_if_changed"):
                await self._publish(client, request)
            else:
                await self._lend(client, request)
        except EOFError:
            pass  # the client changed its mind, or died
        except (Error, OSError) as error:
            await client.reply(None, failure=Failure.of(error))

    async def _attend(self, client: _Client, request: Attend) -> None:
        with self._switchboard.attended(request.is_engine, request.slots) as serves:
            while True:
                await client.reply(None)
                told, _ = await client.receive(Serves)
                serves(told.position, told.failure)

    async def _make_call(self, client: _Client, request: MakeCall) -> None:
        if self._author is None:
            raise self._worker.store.home.cannot_publish()
        await self._author.wait_for_term()
        node = public_key_in(request.node)
        await client.reply(await client.unless_closed(lambda: self._switchboard.call(node, request.payload)) or b"")

    async def _hand_over_a_call(self, client: _Client) -> None:
        (id_, payload), result = await client.unless_closed(self._switchboard.next_call), b""
        try:
            with self._switchboard.unless_abandoned(id_):  # the connection then closes, which tells the engine
                await client.reply(payload)
                result = (await client.receive(CallResult))[0].payload
                await client.reply(None)
        finally:
            self._switchboard.answer(id_, result)

    async def _lend(self, client: _Client, request: Borrow) -> None:
        async with self._worker.leases.shared():
            if self._replica.current is None:
                raise NotReadyError("the node holds no version yet: wait() for one first")
            if self._swarm.is_revoked(seal := self._replica.current.seal):
                raise NotReadyError(
                    f"version {seal.position.version} came from a key that has been replaced, and the new trainer "
                    "does not build on it: wait() for the new trainer's weights"
                )
            self._replica.has_readers |= request.purpose == "apply"
            await client.reply(*self._loan(request))
            await client.wait_closed()

    async def _publish(self, client: _Client, request: Borrow) -> None:
        author = self._author
        if author is None:
            raise self._replica.home.cannot_publish()
        await author.wait_for_term()
        async with self._worker.write_lock:  # so nothing commits between the capture and its own commit
            await client.reply(*self._loan(request))
            with author.room_for_a_version() as make_room:
                while True:
                    message, files = await client.receive(cast(Any, Submit | NeedRoom))
                    if not files and (isinstance(message, Submit) or message.spill_bytes):
                        raise NodeError("the node could not take the changes: it has too many open files")
                    if isinstance(message, Submit):
                        break
                    await make_room(message.model_bytes, message.spill_bytes, files[0] if files else None)
                    await client.reply(None)
                held = self._replica.held
                if request.purpose == "publish_if_changed" and held and not (message.table or message.slots):
                    await client.reply(held.position)
                    return
                changes = ChangeSet(files[0], dict(message.slots))
                await author.publish(await self._table_of(message), changes, message.step, message.codec, client.reply)

    async def _table_of(self, submitted: Submit) -> Table:
        current = self._replica.current_in_memory
        if submitted.table or current is None:
            return await in_thread(lambda: Table.from_compressed(submitted.table))
        return current.weights.table

    def _loan(self, request: Borrow) -> tuple[Loan, list[RawFile]]:
        current, changes = self._replica.current_and_changes_since(request.root)
        if current is None:
            return Loan(NOTHING, b"", b"", b"", [], None), []
        seal, weights = current
        is_mapped = request.memory == weights.name
        table = b"" if is_mapped else weights.table.compressed
        slots = None if changes is None else [list(changeset.slots.items()) for changeset in changes]
        files = ([] if is_mapped else [weights.file]) + [changeset.file for changeset in changes or []]
        return Loan(seal.position, seal.root, weights.name, table, weights.entry_checksums(), slots), files
