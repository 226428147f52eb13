"""Answers the requests of this host's clients, on the Unix socket in the node's home."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar, assert_never, cast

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
from p2psync.node.storage.threads import in_thread
from p2psync.node.storage.version_writer import ReserveSpace
from p2psync.options.node_settings import Settings
from p2psync.protocol.records import NOTHING, public_key_in
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.retention import KeepVersions
from p2psync.store.store import Store
from p2psync.system.files import RawFile

T = TypeVar("T")


class _ClientConnection:
    """The node's end of one client's connection. A client that has gone shows as `EOFError`."""

    def __init__(self, connection: trio.socket.SocketType) -> None:
        self._connection = connection

    async def receive(self, schema: type[T]) -> tuple[T, list[RawFile]]:
        """Returns the client's next message, and the files that came with it."""
        inbox = MessageReader()
        try:
            while inbox.needs:
                data, ancillary, _, _ = await self._connection.recvmsg(inbox.needs, MessageReader.ANCILLARY_BYTES)
                inbox.add(data, ancillary)
        except ConnectionError:
            raise EOFError from None
        return unpack(inbox.body, schema, "a client's request"), inbox.files

    async def reply(self, value: object, files: Sequence[RawFile] = (), failure: Failure | None = None) -> None:
        """Sends a reply, unless the client has gone."""
        data = memoryview(framed(NodeReply(failure, value)))
        with suppress(ConnectionError):
            sent = await self._connection.sendmsg([data], attachment(files))
            while sent < len(data):
                sent += await self._connection.send(data[sent:])

    async def unless_closed(self, work: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of `work`, or cancels it and raises `EOFError` if the client closes first."""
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
    """Serves each connection to the home's socket as one of the requests in `ipc.requests`.

    A client holds a lease, the write lock or a call only while its connection is open, so a client that dies holds
    nothing. The service makes and runs it. `status` returns the node's status, and takes a `GetStatus`'s serial.
    """

    def __init__(self, driver: Driver, settings: Settings, status: Callable[[int], Awaitable[NodeStatus]]) -> None:
        self._executor = driver.executor
        self._version_writer = driver.version_writer
        self._rpc_router = driver.rpc_router
        self._home_writer = driver.home_writer
        self._swarm = driver.swarm
        self._options = settings.options
        self._signing_key = driver.signing_key
        self._casting = Casting(settings.trainer.dtype, settings.trainer.keep_dtype)
        self._status = status

    @property
    def _store(self) -> Store:
        """The store, for a request that needs weights in memory."""
        store = self._executor.store
        if not store.is_in_memory:
            raise HomeError(f"a relay runs in {store.home}, and holds no weights to read: use another home")
        return store

    async def run(self, listener: socket.socket) -> None:
        await trio.serve_listeners(self._serve, [trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))])

    async def _serve(self, stream: trio.SocketStream) -> None:
        client = _ClientConnection(stream.socket)
        try:
            request, _ = await client.receive(cast(Any, NodeRequest))
            if is_starter_gone():
                return  # or a client that has restarted would attach to a node that is about to end
            await self._answer(client, request)
        except EOFError:
            pass  # the client changed its mind, or died
        except (Error, OSError) as error:
            await self._home_writer.wait_until_saved()
            await client.reply(None, failure=Failure.of(error))

    async def _answer(self, client: _ClientConnection, request: NodeRequest) -> None:
        match request:
            case GetStatus(unless_serial):
                status = await self._status(unless_serial)
                await self._home_writer.wait_until_saved()
                await client.reply(status)
            case GetOptions():
                kept: KeepVersions = self._executor.store.retention.number or "default"  # which may be the home's own
                await client.reply(replace(self._options, keep_versions=kept))
            case GetSigningKey():
                await client.reply(self._signing_key)
            case GetCasting():
                await client.reply(self._casting)
            case SetCasting(casting):
                self._casting = casting
                await client.reply(None)
            case Suspect():
                self._executor.store.is_suspect = True
                await client.reply(None)
            case Flush():
                async with self._executor.write_lock:
                    await client.reply(None)
            case Attend():
                await self._follow_serving_client(client, request)
            case MakeCall():
                await self._make_call(client, request)
            case TakeCall():
                await self._pass_on_a_call(client)
            case Borrow() if request.purpose in ("publish", "publish_if_changed"):
                await self._publish(client, request)
            case Borrow():
                await self._lend(client, request)
            case _:
                assert_never(request)

    async def _follow_serving_client(self, client: _ClientConnection, request: Attend) -> None:
        """Passes on which version the client serves, until it closes the connection."""
        with self._rpc_router.serving_client(request.is_engine, request.slots) as serves:
            while True:
                await client.reply(None)
                told, _ = await client.receive(Serves)
                serves(told.position, told.failure)

    async def _make_call(self, client: _ClientConnection, request: MakeCall) -> None:
        if self._version_writer is None:
            raise self._executor.store.home.cannot_publish()
        await self._version_writer.wait_for_term()
        node = public_key_in(request.node)
        answer = await client.unless_closed(lambda: self._rpc_router.call(node, request.payload))
        await client.reply(answer or b"")

    async def _pass_on_a_call(self, client: _ClientConnection) -> None:
        """Gives the trainer's next call to an engine, and its result to the swarm. If the engine goes, it is lost."""
        call_id, payload = await client.unless_closed(self._rpc_router.next_call)
        answer = b""
        try:
            with self._rpc_router.unless_abandoned(call_id):  # the connection then closes, which tells the engine
                await client.reply(payload)
                result, _ = await client.receive(CallResult)
                answer = result.payload
                await client.reply(None)
        finally:
            self._rpc_router.answer(call_id, answer)

    async def _lend(self, client: _ClientConnection, request: Borrow) -> None:
        """Holds a lease for the client, until it closes the connection."""
        async with self._executor.leases.shared():
            seal = self._store.held
            if seal is None:
                raise NotReadyError("the node holds no version yet: wait() for one first")
            if self._swarm.is_revoked(seal):
                raise NotReadyError(
                    f"version {seal.position.version} came from a key that has been replaced, and the new trainer "
                    "does not build on it: wait() for the new trainer's weights"
                )
            if request.purpose == "apply":
                self._store.has_readers = True
            await client.reply(*await in_thread(lambda: self._loan(request)))
            await client.wait_closed()

    async def _publish(self, client: _ClientConnection, request: Borrow) -> None:
        """Lends the weights for the client to compare with, and publishes the changes that it then submits."""
        writer = self._version_writer
        if writer is None:
            raise self._store.home.cannot_publish()
        await writer.wait_for_term()
        async with self._executor.write_lock:  # so nothing commits between the capture and its own commit
            await client.reply(*await in_thread(lambda: self._loan(request)))
            async with writer.reserving_space() as reserve_space:
                submitted, file = await _receive_changes(client, reserve_space)
                held = self._store.held
                is_unchanged = not submitted.table and not submitted.slots
                if request.purpose == "publish_if_changed" and held is not None and is_unchanged:
                    await client.reply(held.position)
                    return
                table = await self._table_of(submitted)
                changes = await in_thread(lambda: ChangeSet.decode(file, submitted.slots, len(table.segments)))
                await writer.publish(table, changes, submitted.step, submitted.codec, client.reply)

    async def _table_of(self, submitted: Submit) -> Table:
        current = self._store.current_in_memory
        if submitted.table or current is None:
            return await in_thread(lambda: Table.from_compressed(submitted.table))
        return current.weights.table

    def _loan(self, request: Borrow) -> tuple[Loan, list[RawFile]]:
        """Returns the reply to a `Borrow` and its files, without the memory and its table if the client has those.

        It takes the store's lock, so call it in a thread.
        """
        current, changes = self._store.current_and_changes_since(request.root)
        if current is None:
            return Loan(NOTHING, b"", b"", b"", b"", None), []
        seal, weights = current
        table = b""
        files = []
        if request.memory != weights.name:
            table = weights.table.compressed
            files.append(weights.file)
        slots = None
        if changes is not None:
            slots = [changeset.encode_slots() for changeset in changes]
            files.extend(changeset.file for changeset in changes)
        return Loan(seal.position, seal.root, weights.name, table, weights.entry_checksums().tobytes(), slots), files


async def _receive_changes(client: _ClientConnection, reserve_space: ReserveSpace) -> tuple[Submit, RawFile]:
    """Answers each `NeedRoom` until the `Submit` comes, and returns that with the file of its changes."""
    while True:
        message, files = await client.receive(cast(Any, Submit | NeedRoom))
        needs_file = isinstance(message, Submit) or message.spill_bytes
        if needs_file and not files:
            raise NodeError("the node could not take the changes: it has too many open files")
        if isinstance(message, Submit):
            return message, files[0]
        await reserve_space(message.model_bytes, message.spill_bytes, files[0] if files else None)
        await client.reply(None)
