"""Opens the store, starts the node's tasks on the network loop, and stops them at a signal."""

import logging
import resource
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
from p2psync.codec.warmup import warm_up
from p2psync.errors import HomeError
from p2psync.ipc.logs import event
from p2psync.node.control_server import ControlServer
from p2psync.node.driver import Driver
from p2psync.node.identity import IdentityKeeper, first_serial
from p2psync.node.monitoring.node_monitor import NodeMonitor
from p2psync.node.monitoring.status_builder import next_status, status_of
from p2psync.node.net.host import MAX_CONNECTIONS
from p2psync.node.resources import NodeResources
from p2psync.node.storage.threads import in_thread
from p2psync.options.node_settings import Settings
from p2psync.store.retention import Limits
from p2psync.store.store import SegmentSet, Store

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
    _allow_more_files()
    base = None if settings.base is None else Checkpoint(Path(settings.base))
    limits = Limits(settings.options.keep_versions, settings.options.max_disk)
    resident = SegmentSet.NONE if settings.is_relay else SegmentSet.ALL
    store = Store(resources.home, resources.invite.root_key, available_threads(), resident, base, limits)
    if settings.holds_weights:
        threading.Thread(target=warm_up, daemon=True).start()
    elif store.state().tip is not None:
        raise HomeError(f"{resources.home} holds weights, so a relay with --no-weights needs another --home")
    trio.run(_serve, settings, resources, store, metrics_server, on_ready, on_stop)


def _allow_more_files() -> None:
    """Raise the soft limit on open files. The usual one, 1024 on Linux and 256 on macOS, is too low for a relay."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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
        control = ControlServer(driver, settings, partial(next_status, driver, monitor, url))
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with driver.host.running():
                nursery.start_soon(driver.run, monitor)
                nursery.start_soon(monitor.run)
                nursery.start_soon(control.run, resources.control)
                nursery.start_soon(identity_keeper.run)
                nursery.start_soon(_remember_peers, driver)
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
