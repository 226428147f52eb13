"""Runs the swarm's core with real time, sockets and disks."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Protocol, assert_never

import trio
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.packing import pack
from p2psync.ipc.logs import event as log_event
from p2psync.node.mirror.encrypted_bucket import EncryptedBucket
from p2psync.node.mirror.manager import MirrorManager
from p2psync.node.net.connection_manager import ConnectionManager
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.gossip import Gossip
from p2psync.node.net.host import Host
from p2psync.node.net.uploads import Uploads
from p2psync.node.resources import NodeResources
from p2psync.node.rpc_router import RpcRouter
from p2psync.node.storage.executor import StoreExecutor
from p2psync.node.storage.home_writer import HomeWriter
from p2psync.node.storage.share_writer import ShareWriter
from p2psync.node.storage.version_writer import VersionWriter
from p2psync.options.node_settings import Settings
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.messages import OWNER, SIGNER, Ping, Pong
from p2psync.protocol.records import Report, Seal, public_key_of
from p2psync.store.home.evidence import load_evidence
from p2psync.store.owner_store import OwnerStore
from p2psync.store.store import Store
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig, TermConfig
from p2psync.swarm.status import describe_fork
from p2psync.swarm.swarm import Swarm
from p2psync.system.listening import dialable

logger = logging.getLogger(__name__)

_CHANGE_WAIT_SECONDS = 0.1


class DriverObserver(Protocol):
    """What the driver needs of the node's monitoring, which itself reads the driver."""

    def note(self, event: events.Event) -> None:
        """Hears of each event, after the swarm has handled it."""

    def vitals(self) -> Vitals:
        """Answers `MeasureVitals`."""


class Driver:
    """Gives events to the swarm's core, and passes each of its actions to the part of the node that carries it out.

    It owns the core and those parts: the network, the store's executor, the RPC router, a trainer's version writer and
    the mirror. They all answer through `report`. The service makes and runs it, and the control server and the
    monitoring read it. Only the network loop may call it, so no action touches the disk here: writes are queued.
    """

    _observer: DriverObserver  # from `run` on

    def __init__(
        self, settings: Settings, resources: NodeResources, store: Store, first_serial: int, nursery: trio.Nursery
    ) -> None:
        self.resources = resources
        self._nursery = nursery
        invite = resources.invite
        identity = resources.home.identity()
        self.swarm = Swarm(
            _swarm_config(settings, resources, identity, first_serial, store.share is not None),
            Random(),
            trio.current_time(),
        )
        self.executor = StoreExecutor(store, self.report)
        self._chunks = self.executor.chunks
        self.home_writer = HomeWriter(resources.home, invite, self.executor.disk_queue, self.executor.jobs.note)
        self.addresses = resources.announced or dialable(resources.listening)
        self.faults = FaultInjector(settings.options.faults, Random())
        self.host = Host(identity, self.addresses)
        self._uploads = Uploads(store, self._chunks.read, invite.root_key, self.faults)
        self.network = ConnectionManager(
            self.host,
            invite,
            self.report,
            self._uploads.serve,
            self.faults,
            self._chunks.wait_for_space,
            lambda: self.swarm.needs_format_2,
        )
        self.gossip = Gossip(self.host, invite, self.swarm.is_neighbour)
        self.rpc_router = RpcRouter(self.report)
        credentials = resources.credentials
        self.signing_key = b"" if credentials is None else public_key_of(credentials.key)  # the public half
        self.version_writer = None
        if credentials is not None:
            self.version_writer = VersionWriter(self.executor, store, self.swarm, self.report)
        self.share_writer = ShareWriter(self.executor, store, self.report) if isinstance(store, OwnerStore) else None
        self.mirror = None
        if resources.mirror is not None:
            bucket = EncryptedBucket(resources.mirror, invite)
            self.mirror = MirrorManager(
                bucket, self.swarm, self.executor, self.version_writer, self.report, self._wait_for_change, nursery
            )
        self.report_listeners: list[Callable[[Report], None]] = []  # which hear of each `ReportReceived`
        self.serial = 0  # counts the changes of the status
        self.changed = trio.Event()  # set at the next change, and then replaced
        self._events: deque[events.Event] = deque()  # the first is being handled
        self._ungreeted: set[str] = set()  # new neighbours, whose first messages wait for the evidence to be saved
        self._alarm = trio.CancelScope()  # ends the wait for the core's next deadline
        self._fault: Exception | None = None  # raised while an event was handled; it ends the node

    async def run(self, observer: DriverObserver) -> None:
        """Starts the node's parts, and then gives the swarm a `Tick` at each of its deadlines."""
        self._observer = observer
        self.report(self.executor.store.state())
        self._nursery.start_soon(self.executor.run)
        self._nursery.start_soon(self._uploads.expire_pins)
        self._nursery.start_soon(self.gossip.run, lambda seal: self.report(events.Heard(seal)))
        if self.mirror is not None:
            self.mirror.start()
        for listener in self.resources.listeners:
            self._nursery.start_soon(self.network.listen, listener)
        while self._fault is None:
            self.report(events.Tick())
            with trio.CancelScope(deadline=self.swarm.deadline) as self._alarm:
                await trio.sleep_forever()
        raise self._fault

    def report(self, event: events.Event) -> None:
        """Gives the swarm an event, and carries out its actions before it returns.

        An event that one of those actions causes waits until the actions before it are done.
        """
        self._events.append(event)
        if len(self._events) > 1:
            return
        try:
            while self._events:
                self._handle(self._events[0])
                self._events.popleft()
            deadline = self.swarm.deadline
            if deadline < self._alarm.deadline:
                self._alarm.deadline = deadline
        except Exception as fault:
            # The caller may be a connection, which would swallow it. A node with a broken state must end instead.
            self._fault = fault
            self._alarm.cancel()

    async def _wait_for_change(self) -> None:
        """Returns when the status changes, or after a moment."""
        with trio.move_on_after(_CHANGE_WAIT_SECONDS):
            await self.changed.wait()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.Connected | events.Mirrored):
            self.home_writer.save_invite()  # only now, so that a wrong invite leaves the home free for the right one
        for action in self.swarm.handle(event, trio.current_time()):
            self._carry_out(action)
        if isinstance(event, events.Connected):
            self._ungreeted.add(event.peer)
            self.home_writer.after_evidence(partial(self._ungreeted.discard, event.peer))
        self._observer.note(event)

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Send(peer, Pong() as message) if peer in self._ungreeted:
                # A trainer that starts takes the first pong to mean that it has heard this node's head and status.
                self.home_writer.after_evidence(partial(self.network.send, peer, message))
            case actions.Send(peer, Ping() | Pong() as message):
                self.network.send(peer, message)
            case actions.Send(peer, message):
                self.home_writer.after_evidence(partial(self.network.send, peer, message))
            case actions.ServePiece() | actions.ServeParts() | actions.ServeManifest() | actions.Forward():
                self.network.upload(action)
            case actions.KeepChunk(part):
                self._chunks.keep(action, self.swarm.seal_at(part.position))
            case (
                actions.Decode()
                | actions.Select()
                | actions.Commit()
                | actions.EstimateFetch()
                | actions.Assemble()
                | actions.CheckSegment()
            ):
                self.executor.submit(action)
            case actions.StatusChanged():
                self.changed.set()
                self.serial += 1
                self.changed = trio.Event()
            case actions.ReportReceived(report):
                for listener in self.report_listeners:
                    listener(report)
            case actions.Carry():
                self._nursery.start_soon(self._uploads.carry, action, self.report)
            case actions.Discard(attempt):
                self._chunks.discard(attempt)
            case actions.Dial(address):
                self._nursery.start_soon(self.network.dial, address)
            case actions.Punch():
                self._nursery.start_soon(self.network.punch, action)
            case actions.Disconnect(peer, reason, is_routine):
                level = logging.DEBUG if is_routine else logging.WARNING
                logger.log(level, "dropped %s: %s", peer, reason, extra=log_event("dropped", peer=peer))
                self.network.disconnect(peer)
            case actions.Perform() | actions.Abandon() | actions.Return():
                self.rpc_router.carry_out(action)
            case actions.Remember(seals):
                self._remember(seals)
            case actions.GossipSeal(seal):
                self.home_writer.after_evidence(partial(self.gossip.announce, seal))
            case actions.MeasureVitals():
                self.report(events.VitalsMeasured(self._observer.vitals()))
            case actions.BeginTerm():
                assert self.version_writer is not None
                self._nursery.start_soon(self.version_writer.begin_term)
            case (
                actions.Refuse()
                | actions.Reserve()
                | actions.Encode()
                | actions.ComputeRoot()
                | actions.RecordSeal()
                | actions.WritePart()
                | actions.Prepare()
                | actions.CommitDraft()
            ):
                writer = self.version_writer or self.share_writer
                assert writer is not None
                writer.steps.add(action)
            case actions.FetchFromMirror(verdict):
                assert self.mirror is not None
                self.mirror.note_verdict(verdict)
            case _:
                assert_never(action)

    def _remember(self, seals: tuple[Seal, ...]) -> None:
        status = self.swarm.status()
        if status.fork is not None:
            logger.error("%s", describe_fork(status.fork), extra=log_event("fork"))
        else:
            logger.info("the swarm's trainer is now that of key generation %d and epoch %d", *status.head.term)
        self.home_writer.save_evidence(seals)


def _swarm_config(
    settings: Settings, resources: NodeResources, identity: Ed25519PrivateKey, first_serial: int, is_partial: bool
) -> SwarmConfig:
    home = resources.home
    root_key = resources.invite.root_key
    return SwarmConfig(
        root_key,
        identity,
        first_serial=first_serial,
        role=resources.role,
        holds_weights=settings.holds_weights,
        has_base=settings.base is not None,
        is_partial=is_partial,
        share_name=_share_name(settings),
        signer=None if settings.owner is None else settings.owner.signer,
        listening=resources.announced or resources.listening,
        local=[] if resources.announced else dialable(resources.listening),
        given_peers=resources.peers,
        known_peers=home.peers(),
        max_upload=settings.options.max_upload,
        max_download=settings.options.max_download,
        evidence=load_evidence(home, root_key),
        term=_term_config(settings, resources),
    )


def _share_name(settings: Settings) -> str:
    if settings.owner is not None:
        return OWNER
    if settings.trainer.has_owners:
        return SIGNER
    return "" if settings.only is None else blake3(pack(settings.only)).hexdigest(4)


def _term_config(settings: Settings, resources: NodeResources) -> TermConfig | None:
    """Returns None unless the node is a trainer."""
    if resources.credentials is None:
        return None
    home = resources.home
    is_guest = settings.trainer.invite is not None or not home.made_its_swarm()
    return TermConfig(
        resources.credentials, home.position("reserved"), settings.trainer.takeover, is_guest, bool(home.owner_homes())
    )
