"""Answers the requests of this host's clients, on the Unix socket in the node's home."""

import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, assert_never, cast

import trio

from p2psync.codec.packing import pack
from p2psync.codec.table import read_side_files
from p2psync.errors import Error, NotReadyError
from p2psync.ipc.requests import (
    Align,
    Attend,
    Borrow,
    CallResult,
    Casting,
    Flush,
    GetCasting,
    GetOptions,
    GetSideFiles,
    GetSignerInfo,
    GetSigningKey,
    GetStatus,
    NodeRequest,
    Own,
    Schedule,
    Serves,
    SetCasting,
    SideFiles,
    Sign,
    Suspect,
    TakeCall,
)
from p2psync.ipc.status import Failure, NodeStatus
from p2psync.node.control.connection import ClientConnection
from p2psync.node.control.loans import loan_for, require_weights
from p2psync.node.control.publishing import PublishRequests
from p2psync.node.driver import Driver
from p2psync.node.scheduling.service import SchedulerService
from p2psync.node.starter import is_starter_gone
from p2psync.node.storage.threads import in_thread
from p2psync.options.node_settings import Settings
from p2psync.store.disk.contents import Contents
from p2psync.store.retention import KeepVersions
from p2psync.store.store import Store


class ControlServer:
    """Serves each connection to the home's socket as one of the requests in `ipc.requests`.

    A client holds a lease, the write lock or a call only while its connection is open, so a client that dies holds
    nothing. The service makes and runs it. `status` returns the node's status, and takes a `GetStatus`'s serial.
    """

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        status: Callable[[int], Awaitable[NodeStatus]],
        scheduler: SchedulerService | None,
    ) -> None:
        self._trainers_scheduler = scheduler
        self._executor = driver.executor
        self._publishing = PublishRequests(driver)
        self._is_signer = settings.trainer.has_owners
        self._rpc_router = driver.rpc_router
        self._home_writer = driver.home_writer
        self._swarm = driver.swarm
        self._options = settings.options
        self._signing_key = driver.signing_key
        self._casting = Casting(settings.trainer.dtype, settings.trainer.keep_dtype, settings.trainer.quantize)
        self._status = status

    @property
    def _store(self) -> Store:
        """The store, for a request that needs weights in memory."""
        require_weights(self._executor.store, self._is_signer)
        return self._executor.store

    @property
    def _scheduler(self) -> SchedulerService:
        if self._trainers_scheduler is None:
            raise self._executor.store.home.cannot_publish()
        return self._trainers_scheduler

    async def run(self, listener: socket.socket) -> None:
        await trio.serve_listeners(self._serve, [trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))])

    async def _serve(self, stream: trio.SocketStream) -> None:
        client = ClientConnection(stream)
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

    async def _answer(self, client: ClientConnection, request: NodeRequest) -> None:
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
            case Schedule():
                await self._scheduler.serve(client.stream)
            case GetSideFiles(known_files):
                await client.reply(await self._side_files(known_files))
            case TakeCall():
                await self._pass_on_a_call(client)
            case Borrow() if request.purpose in ("publish", "publish_if_changed"):
                require_weights(self._executor.store, self._is_signer)
                await self._publishing.publish(client, request)
            case Sign():
                await self._publishing.sign(client)
            case GetSignerInfo(with_manifest):
                await client.reply(await self._publishing.signer_info(with_manifest))
            case Align(seal, manifest):
                await client.reply(await self._publishing.share_writer.align(seal, manifest))
            case Own(share):
                await self._publishing.share_writer.own(share)
                await client.reply(None)
            case Borrow():
                await self._lend(client, request)
            case _:
                assert_never(request)

    async def _follow_serving_client(self, client: ClientConnection, request: Attend) -> None:
        """Passes on which version the client serves, until it closes the connection."""
        with self._rpc_router.serving_client(request.is_engine, request.slots) as serves:
            while True:
                await client.reply(None)
                told, _ = await client.receive(Serves)
                serves(told.position, told.failure, told.offer)

    async def _side_files(self, known: bytes) -> SideFiles:
        """Waits for a version that is being published only if the files must be read."""
        if self._trainers_scheduler is None:
            raise self._executor.store.home.cannot_publish()
        if (current := self._executor.store.current) is not None and _digest_of_files(current.weights) == known:
            return SideFiles(current.seal.position.version, known, None)
        async with self._executor.write_lock:
            if (held := self._executor.store.current) is None:
                return SideFiles(0, b"", {})
            files = await in_thread(lambda: read_side_files(held.weights))
        return SideFiles(held.seal.position.version, _digest_of_files(held.weights), files)

    async def _pass_on_a_call(self, client: ClientConnection) -> None:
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

    async def _lend(self, client: ClientConnection, request: Borrow) -> None:
        """Holds a lease for the client, until it closes the connection."""
        async with self._executor.leases.shared():
            if request.purpose != "compare":
                self._require_version()
            if request.purpose == "apply":
                self._store.has_readers = True
            await client.reply(*await in_thread(lambda: loan_for(self._store, request)))
            await client.wait_closed()

    def _require_version(self) -> None:
        seal = self._store.held
        if seal is None:
            raise NotReadyError("the node holds no version yet: wait() for one first")
        if self._swarm.is_revoked(seal):
            raise NotReadyError(
                f"version {seal.position.version} came from a key that has been replaced, and the new trainer "
                "does not build on it: wait() for the new trainer's weights"
            )


def _digest_of_files(weights: Contents) -> bytes:
    table = weights.table
    return pack(
        [[name, [weights.hashes[index] for index in table.spans[entry]]] for name, entry in table.files.items()]
    )
