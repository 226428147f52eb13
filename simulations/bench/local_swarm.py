"""A trainer and one worker on loopback, with both clients in this process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from p2psync import Publisher, Subscriber
from simulations.bench.steps import BUILD

LOOPBACK = "127.0.0.1:0"
PATIENCE = 600.0

_SETTLE_SECONDS = 0.05  # for the nodes to go idle


@contextmanager
def local_swarm(threads: int | None) -> Iterator[tuple[Publisher, Subscriber]]:
    """Starts both nodes in temporary homes. `threads` is for each client; the nodes use their pools."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=BUILD) as homes,
        Publisher(Path(homes, "trainer"), LOOPBACK, dtype="bfloat16", codec="small", threads=threads) as publisher,
        Subscriber(publisher.invite, Path(homes, "worker"), LOOPBACK, threads=threads) as subscriber,
    ):
        yield publisher, subscriber


def settle(publisher: Publisher) -> None:
    """Waits until the worker has the last version, and neither node is still busy with it."""
    publisher.wait(nodes=1, timeout=PATIENCE)
    time.sleep(_SETTLE_SECONDS)
