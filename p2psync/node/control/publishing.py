"""The requests by which a version is made: at a trainer's one node, at a signer, and at an owner."""

from typing import Any, cast

from p2psync.codec.table import Table
from p2psync.errors import NodeError, UsageError
from p2psync.ipc.requests import Announce, Borrow, Confirm, EncodingOrder, NeedRoom, SignerInfo, Submit
from p2psync.node.control.connection import ClientConnection
from p2psync.node.control.loans import loan_for
from p2psync.node.driver import Driver
from p2psync.node.storage.share_writer import ShareWriter
from p2psync.node.storage.spills import ReserveSpace
from p2psync.node.storage.threads import in_thread
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.store.memory.changeset import ChangeSet
from p2psync.system.files import RawFile
from p2psync.system.listening import dialable


class PublishRequests:
    """Holds the write lock for a client from before its capture until the commit, so that nothing commits in between.

    `ControlServer` owns it.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._executor = driver.executor
        self._store = driver.executor.store

    @property
    def version_writer(self) -> VersionWriter:
        if self._driver.version_writer is None:
            raise self._store.home.cannot_publish()
        return self._driver.version_writer

    @property
    def share_writer(self) -> ShareWriter:
        if self._driver.share_writer is None:
            raise UsageError(f"the node in {self._store.home} is not one of a trainer's owners: stop it")
        return self._driver.share_writer

    async def publish(self, client: ClientConnection, request: Borrow) -> None:
        """Lends the weights for the client to compare with, and publishes the changes that it then submits."""
        writer = self._driver.share_writer or self.version_writer
        if isinstance(writer, VersionWriter):
            await writer.wait_for_term()
        async with self._executor.write_lock:
            await client.reply(*await in_thread(lambda: loan_for(self._store, request)))
            async with writer.spills.reserving_space() as reserve_space:
                submitted, file = await _receive_changes(client, reserve_space)
                held = self._store.held
                is_unchanged = not submitted.table and not submitted.slots
                if request.purpose == "publish_if_changed" and held is not None and is_unchanged:
                    await client.reply(held.position)
                    return
                table = await self._table_of(submitted.table)
                changes = await in_thread(lambda: ChangeSet.decode(file, submitted.slots, len(table.segments)))
                if isinstance(writer, VersionWriter):
                    await writer.publish(table, changes, submitted.step, submitted.codec, client.reply)
                elif submitted.order is not None:
                    await writer.publish(table, changes, submitted.order, submitted.codec, client.reply)
                else:
                    raise self._store.home.cannot_publish()

    async def sign(self, client: ClientConnection) -> None:
        """Reserves a version for the first rank, and signs it once that has given every owner its changes."""
        writer = self.version_writer

        async def start_owners(order: EncodingOrder) -> None:
            await client.reply(order)
            try:
                await client.receive(Confirm)
            except EOFError:
                raise NodeError("a rank failed before every owner had its changes") from None
            await client.reply(None)

        await writer.wait_for_term()
        async with self._executor.write_lock:
            held = self._store.held
            await client.reply(b"" if held is None else held.raw)
            announced, _ = await client.receive(Announce)
            await writer.sign(await self._table_of(announced.table), announced.step, announced.owners, start_owners)

    async def signer_info(self, with_manifest: bool) -> SignerInfo:
        own_id = self._driver.swarm.peer_id
        addresses = [str(it._replace(peer=own_id)) for it in dialable(self._driver.resources.listening)]
        if with_manifest and (served := await in_thread(lambda: self._store.serve_manifest(origin=False))):
            return SignerInfo(addresses, served.seal, served.manifest)
        held = self._store.held
        return SignerInfo(addresses, b"" if held is None else held.raw, b"")

    async def _table_of(self, compressed: bytes) -> Table:
        version = self._store.current or self._store.tip
        if compressed or version is None:
            return await in_thread(lambda: Table.from_compressed(compressed))
        return version.weights.table


async def _receive_changes(client: ClientConnection, reserve_space: ReserveSpace) -> tuple[Submit, RawFile]:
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
