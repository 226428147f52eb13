"""verl's checkpoint engine `p2psync`, which verl finds through the entry point `verl.plugins`.

At each step verl calls `prepare`, `init_process_group`, `send_weights` or `receive_weights`, and `finalize` on every
worker, and the next step begins only when all have ended. So a step's version is the first after the one that
`prepare` saw.
"""

import asyncio
import fcntl
import inspect
import logging
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from p2psync.client.arguments import check_timeout
from p2psync.client.distributed.ranks import is_one_of_several
from p2psync.client.publisher import Publisher
from p2psync.client.subscriber import Subscriber
from p2psync.errors import MismatchError, NodeError, UsageError
from p2psync.integrations.tensor_stream import plain_copies
from p2psync.integrations.verl_shards import exported_slices, training_engine, why_gathered
from p2psync.protocol.invite import Invite
from p2psync.system.extras import require

require("verl", "verl")

from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry  # noqa: E402
from verl.utils import device  # noqa: E402

__all__ = ["SwarmCheckpointEngine"]

logger = logging.getLogger("p2psync")

_Pair = tuple[str, torch.Tensor]
_Arguments = dict[str, list[Any]]


class SwarmCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """All arguments but verl's own two come from `checkpoint_engine.engine_kwargs.p2psync`.

    Args:
        home: A folder for this job, under which each host keeps its node's home.
        timeout: How many seconds a rollout worker waits for a step's weights.
        publisher, subscriber: Options of the trainer's `Publisher`, and of each rollout host's `Subscriber`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        home: str | None = None,
        timeout: float | None = 1800.0,
        publisher: Mapping[str, Any] | None = None,
        subscriber: Mapping[str, Any] | None = None,
    ) -> None:
        if not home:
            raise UsageError("set checkpoint_engine.engine_kwargs.p2psync.home to a folder that no other job uses")
        check_timeout(timeout)
        self._is_master = is_master
        self._home = Path(home).expanduser().absolute()
        self._timeout = timeout
        self._publisher_options = _checked_options(
            "publisher", publisher, Publisher, {"home", "distributed", "group", "takeover"}
        )
        self._subscriber_options = _checked_options("subscriber", subscriber, Subscriber, {"home", "invite", "only"})
        self._publisher: Publisher | None = None
        self._sharded_engine: Any = None  # verl's training engine, if every rank publishes its shards of that
        self._follower: _StreamingSubscriber | None = None
        self._stream: Generator[_Pair, None, None] | None = None
        self._last_version = 0  # before this step

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # which verl skips after a failed step
        if self._publisher is not None and not _can_publish(self._publisher):
            self._drop_publisher()
        if self._publisher is None:
            self._start_publisher()
        if self._publisher is None or not self._is_master:
            return {}
        status = self._publisher.status()
        return {"invite": self._publisher.invite, "last_version": max(status["version"], status["reserved"])}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[_Arguments, _Arguments]:
        masters = list(filter(None, metadata[:actor_wg_world_size]))
        if len(masters) != 1:
            raise UsageError(f"exactly one trainer rank must have is_master set, and {len(masters)} do")
        return {}, {name: [value] * rollout_world_size for name, value in masters[0].items()}

    def init_process_group(self, invite: str | None = None, last_version: int = 0) -> None:
        if invite is None:  # a trainer's rank
            return
        self._last_version = last_version
        # The host is in the name because `home` may be on a shared disk.
        home = self._home / f"rollout-{socket.gethostname()}-{Invite.decode(invite).swarm.hex()[:8]}"
        if self._follower is not None and self._follower.home == home and _has_node(self._follower):
            return
        if self._follower is not None:
            self._follower.close()
        self._home.mkdir(parents=True, exist_ok=True)
        with open(f"{home}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the first worker on a host starts the node, and the others find it
            self._follower = _StreamingSubscriber(invite, home, **self._subscriber_options)

    async def send_weights(self, weights: Iterable[_Pair], global_steps: int | None = None) -> dict[str, int]:
        """Returns metrics for verl's logger."""
        if self._is_master and self._publisher is None:
            raise UsageError("prepare must come before send_weights")
        if self._publisher is None:
            deque(weights, maxlen=0)  # each item is a collective, in which this rank must take part
            return {}
        try:
            # Not on another thread, which would have another current CUDA device.
            version = self._publish(self._publisher, weights, global_steps)
            await asyncio.to_thread(self._publisher.wait, version, 0, self._timeout)  # for no nodes: only the seal
        except NodeError:  # which every rank gets, so all start again at the next step
            self._drop_publisher()
            raise
        if not self._is_master:
            return {}
        patch = self._publisher.status()["patch"]
        return {f"p2psync/{name}": patch[name] for name in ("version", "patch_bytes", "dense_bytes")}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[_Pair]:
        if self._follower is None:
            raise UsageError("init_process_group must come before receive_weights")
        version = self._last_version + 1
        await asyncio.to_thread(self._follower.wait, version, self._timeout)
        # verl hands a tensor that is larger than its bucket to the engine by CUDA IPC.
        has_accelerator = device.is_cuda_available or device.is_npu_available
        place = torch.device(device.get_device_name(), device.get_device_id()) if has_accelerator else "cpu"
        self._stream = self._follower.stream(version, global_steps)
        with closing(self._stream) as stream:
            for name, tensor in stream:
                yield name, tensor.to(place)
                if self._stream is not stream:  # or part of a model would pass for all of it
                    raise UsageError(f"step {global_steps} was ended while its weights were being read")

    def finalize(self) -> None:
        """Closes an unfinished stream, whose lease would keep the next version out. The nodes stay."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _start_publisher(self) -> None:
        """Makes one on every trainer rank if they can publish their shards, and else on the master alone."""
        engine = training_engine()
        has_ranks = engine is not None and is_one_of_several()
        obstacle = why_gathered(engine) if has_ranks else None
        if obstacle and self._publisher_options.get("node_per", "job") != "job":
            raise UsageError(f"take node_per out of p2psync.publisher: verl must gather each tensor, as {obstacle}")
        if obstacle and self._is_master:
            logger.info("rank 0 gathers each tensor from verl, as %s", obstacle)
        is_sharded = has_ranks and not obstacle
        self._sharded_engine = engine if is_sharded else None
        if is_sharded or self._is_master:
            self._publisher = Publisher(self._home / "trainer", distributed=is_sharded, **self._publisher_options)

    def _drop_publisher(self) -> None:
        if self._publisher is not None:
            with suppress(NodeError):
                self._publisher.close()
        self._publisher = None

    def _publish(self, publisher: Publisher, gathered: Iterable[_Pair], step: int | None) -> int:
        if self._sharded_engine is not None:
            return publisher.publish(exported_slices(self._sharded_engine, publisher), step)
        pairs = iter(gathered)
        try:
            return publisher.publish(pairs, step)
        finally:
            deque(pairs, maxlen=0)  # a rank that stopped early would hang the others


class _StreamingSubscriber(Subscriber):
    """A rollout worker's subscriber, which gives one step's weights as a stream. `SwarmCheckpointEngine` owns it."""

    def __init__(self, invite: str, home: Path, **options: Any) -> None:
        super().__init__(invite, home, **options)
        self.home = home

    def stream(self, version: int, step: int | None) -> Generator[_Pair, None, None]:
        """Yields CPU copies of the version's tensors. It holds a lease until it is exhausted or closed."""
        with self._lease_for_tensors("read", b"") as lease:
            assert lease.weights is not None
            patch = self._session.status().patch
            held = lease.position.version
            if held != version or patch is None or (patch.version, patch.step) != (version, step):
                raise MismatchError(
                    f"step {step} should be version {version}, but the swarm is at version {held}, of step "
                    f"{patch and patch.step}: does another job publish from the same home?"
                )
            # verl quantises whatever it is given for a quantised engine, and would spoil weights that already are.
            yield from plain_copies(lease.weights, lease.checksums)


def _can_publish(publisher: Publisher) -> bool:
    """Whether its node still runs. It asks `wait`, which gives every rank the same answer."""
    try:
        publisher.wait(0, nodes=0, timeout=0)
    except NodeError:
        return False
    return True


def _has_node(client: Subscriber) -> bool:
    """Whether the client's node still runs. It ends with the worker that started it, as when verl drops a replica."""
    try:
        client.status()
    except NodeError:
        return False
    return True


def _checked_options(
    name: str, options: Mapping[str, Any] | None, client: Callable[..., object], taken: set[str]
) -> dict[str, Any]:
    """Returns the options if `client` takes them all, so that a wrong name fails as the job starts."""
    known = inspect.signature(client).parameters.keys() - taken
    if unknown := sorted(set(options or {}) - known):
        raise UsageError(f"p2psync.{name} has no option {unknown[0]!r}: it takes {', '.join(sorted(known))}")
    return dict(options or {})


CheckpointEngineRegistry.register("p2psync")(SwarmCheckpointEngine)
