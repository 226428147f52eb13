"""How long real nodes take to spread a patch over shaped links. Needs root."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from p2psync import Publisher, Subscriber
from p2psync.client.local.start_worker import join
from p2psync.codec.pool import available_threads
from p2psync.codec.warmup import warm_up
from p2psync.options.node_settings import NodeOptions
from p2psync.simulator.random_weights import DTYPE, publish_noise, write_noise
from simulations.bench.testbed import (
    Delivery,
    Testbed,
    Traffic,
    delivery_of,
    run_from_command_line,
    wait_for,
)
from simulations.netlab.host import Host
from simulations.netlab.modem import bytes_from_outside

_PORT = 4001
_EVERYWHERE = f"0.0.0.0:{_PORT}"
_SETTLED_SECONDS = 6.0  # longer than nodes take to tell each other of their neighbours
_STRAGGLER_SECONDS = 1.0  # for duplicates that are still on their way, so that they count against the right version


def spread(testbed: Testbed, patch_bytes: int, versions: int = 3) -> list[Delivery]:
    """Versions of random dense tensors, through a settled mesh that has carried one of that size before."""
    warm_up([DTYPE, "U8"])  # compiled once here, so that the nodes find the kernels cached
    with TemporaryDirectory() as name, ExitStack() as clients:
        folder = Path(name)
        peers = [] if testbed.relay is None else [testbed.relay.endpoint(_PORT)]
        with testbed.source.entered():
            publisher = clients.enter_context(Publisher(folder / "source", _EVERYWHERE, peers=peers, linger=0))
        if testbed.relay is not None:
            holds_weights = testbed.network.relay == "with weights"
            with testbed.relay.entered():
                options = NodeOptions([_EVERYWHERE])
                relay = join(publisher.invite, folder / "relay", options, is_relay=True, holds_weights=holds_weights)
                clients.enter_context(closing(relay))

        def subscribe(host: Host) -> Subscriber:
            with host.entered():
                subscriber = Subscriber(publisher.invite, folder / host.dns_name, _EVERYWHERE, peers=peers)
                return clients.enter_context(subscriber)

        with ThreadPoolExecutor(available_threads()) as pool:
            subscribers = list(pool.map(subscribe, testbed.receivers))
        _wait_until_settled([publisher, *subscribers])
        deliveries = []
        for seed in range(1 + versions):
            checkpoint = write_noise(folder / "model.safetensors", patch_bytes, seed)
            deliveries.append(_deliver(testbed, publisher, subscribers, checkpoint))
        return deliveries[1:]


def _wait_until_settled(clients: Sequence[Publisher | Subscriber]) -> None:
    counts: list[int] = []
    changed_at = time.monotonic()

    def is_settled() -> bool:
        nonlocal counts, changed_at
        if (latest := [len(client.status()["peers"]) for client in clients]) != counts:
            counts = latest
            changed_at = time.monotonic()
        return all(counts) and time.monotonic() - changed_at > _SETTLED_SECONDS

    wait_for(is_settled, "the mesh to settle", poll_seconds=0.5)


def _deliver(testbed: Testbed, publisher: Publisher, subscribers: list[Subscriber], checkpoint: Path) -> Delivery:
    before = _traffic(testbed, publisher, subscribers)
    start = time.monotonic()
    version = publish_noise(publisher, checkpoint)
    # One node at a time and on a timer: `wait` would have a node build its status again at each chunk.
    for subscriber in subscribers:
        wait_for(partial(_holds, subscriber, version), f"version {version} to reach every node")
    seconds = time.monotonic() - start
    time.sleep(_STRAGGLER_SECONDS)
    published = publisher.status()
    if any(subscriber.status()["root"] != published["root"] for subscriber in subscribers):
        raise SystemExit(f"a node holds other weights than version {version}")
    after = _traffic(testbed, publisher, subscribers)
    return delivery_of(testbed.network, seconds, published["patch"]["patch_bytes"], before, after)


def _holds(subscriber: Subscriber, version: int) -> bool:
    return subscriber.version >= version


def _traffic(testbed: Testbed, publisher: Publisher, subscribers: list[Subscriber]) -> Traffic:
    received = sum(each.status()["bytes_received"] for each in subscribers)
    into_site = bytes_from_outside(testbed.receivers[-1].modem) if testbed.network.site else 0
    return Traffic(publisher.status()["bytes_sent"], received, into_site)


if __name__ == "__main__":
    run_from_command_line(__doc__, spread)
