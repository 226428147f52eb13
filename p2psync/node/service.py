"""Opens the store, starts the node's tasks on the network loop, and stops them at a signal."""

import logging
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from p2psync.checkpoint.reader import Checkpoint
from p2psync.codec.pool import available_threads
from p2psync.codec.shares import Share
from p2psync.codec.warmup import warm_up
from p2psync.errors import HomeError
from p2psync.ipc.logs import event
from p2psync.node.control.server import ControlServer
from p2psync.node.driver import Driver
from p2psync.node.identity import IdentityKeeper, first_serial
from p2psync.node.monitoring.node_monitor import NodeMonitor
from p2psync.node.monitoring.status_builder import next_status, status_of
from p2psync.node.net.host import MAX_CONNECTIONS
from p2psync.node.resources import NodeResources
from p2psync.node.scheduling.service import SchedulerService
from p2psync.node.storage.threads import in_thread
from p2psync.options.node_settings import Settings
from p2psync.store.memory.residence import Residence
from p2psync.store.owner_store import OwnerStore
from p2psync.store.retention import Limits
from p2psync.store.store import Store
from p2psync.system.files import allow_open_files

if TYPE_CHECKING:
    from p2psync.node.monitoring.metrics_server import MetricsServer

logger = logging.getLogger(__name__)

_GOODBYE_SECONDS = 0.1  # for the last report to leave
_DRAIN_SECONDS = 3.0  # for the disk queue; the starter kills a node after 5 s
_REMEMBER_SECONDS = 2.0


def run_node(
    settings: Settings,
    resources: NodeResources,
    metrics_server: "MetricsServer | None",
    on_ready: Callable[[], None],
    on_stop: Callable[[], None],
) -> None:
    """Open the store and run the node until it gets a signal to stop. `on_stop` must end the process."""
    # A thread that compiles kernels holds the GIL, and each socket call would wait the default 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    allow_open_files(2 * MAX_CONNECTIONS)
    store = _open_store(settings, resources)
    if settings.holds_weights and not (settings.trainer.has_owners and store.share):
        threading.Thread(target=warm_up, daemon=True).start()
    elif not settings.holds_weights and store.state().tip is not None:
        raise HomeError(f"{resources.home} holds weights, so a relay with --no-weights needs another --home")
    trio.run(_serve, settings, resources, store, metrics_server, on_ready, on_stop)


def _open_store(settings: Settings, resources: NodeResources) -> Store:
    options = settings.options
    root_key = resources.invite.root_key
    limits = Limits(options.keep_versions, options.max_disk)
    residence = Residence.MAPPED_FILE if options.weights_on_disk else Residence.MEMORY
    if settings.owner is not None:
        return OwnerStore(resources.home, root_key, available_threads(), residence, settings.owner.owners, limits)
    share = None if settings.only is None else Share(settings.only)
    if settings.trainer.has_owners and options.mirror is None:  # one that writes a mirror needs all, on disk
        share = Share(globs=())
    if settings.is_relay or settings.trainer.has_owners:
        residence = Residence.NOWHERE
    base = None if settings.base is None else Checkpoint(Path(settings.base))
    return Store(resources.home, root_key, available_threads(), residence, base, limits, share)


async def _serve(
    settings: Settings,
    resources: NodeResources,
    store: Store,
    metrics_server: "MetricsServer | None",
    on_ready: Callable[[], None],
    on_stop: Callable[[], None],
) -> None:
    async with trio.open_nursery() as nursery:
        driver = Driver(settings, resources, store, first_serial(resources.home.serial()), nursery)
        monitor = NodeMonitor(driver, settings)
        url = None if metrics_server is None else metrics_server.url
        identity_keeper = IdentityKeeper(driver)
        driver.report_listeners.append(monitor.note_report)
        scheduler = None
        if driver.version_writer is not None:
            status = partial(status_of, driver, monitor, url)
            scheduler = SchedulerService(driver, driver.version_writer, status, nursery)
            driver.report_listeners.append(scheduler.note_report)
        control = ControlServer(driver, settings, partial(next_status, driver, monitor, url), scheduler)
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with driver.host.running():
                nursery.start_soon(driver.run, monitor)
                nursery.start_soon(monitor.run)
                nursery.start_soon(control.run, resources.control)
                nursery.start_soon(identity_keeper.run)
                nursery.start_soon(_remember_peers, driver)
                if scheduler is not None:
                    nursery.start_soon(scheduler.run)
                if metrics_server is not None:
                    metrics_server.attach(partial(status_of, driver, monitor, url))
                ports = ", ".join(map(str, driver.addresses)) or "no port"
                logger.info("started as %s, on %s", driver.swarm.peer_id, ports, extra=event("started"))
                on_ready()
                await anext(signals)
                await trio.sleep(_GOODBYE_SECONDS)
                with trio.move_on_after(_DRAIN_SECONDS):
                    await driver.executor.disk_queue.flush()
                logger.info("stopped", extra=event("stopped"))
                on_stop()


async def _remember_peers(driver: Driver) -> None:
    """Save the neighbours' addresses, so that a restart finds the swarm even if those in the invite are gone."""
    saved: set[object] = set()
    while True:
        await trio.sleep(_REMEMBER_SECONDS)
        addresses = [it.address for it in driver.swarm.status().neighbours if it.address is not None]
        if not saved.issuperset(addresses):
            saved = set(addresses)
            try:
                await in_thread(partial(driver.resources.home.save_addresses, "peers", addresses))
            except OSError as error:
                logger.warning("the list of peers cannot be saved: %s", error.strerror)
