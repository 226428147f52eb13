"""The trainer's side."""

import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from p2psync.checkpoint.reader import file_entry, side_files
from p2psync.client.arguments import check_count, check_timeout
from p2psync.client.checkpoints import PathLike
from p2psync.client.common_api import Client
from p2psync.client.distributed.ranks import Handlers, ranks_of
from p2psync.client.distributed.shard_changes import Copies, Shards
from p2psync.client.local.session import Session
from p2psync.client.publishing.flush_and_linger import Promised, finish
from p2psync.client.publishing.node_casting import casting_as_the_node, casting_of, share_casting
from p2psync.client.publishing.version_builder import Submitted, VersionBuilder
from p2psync.client.publishing.wait_for_workers import wait_for_holders, workers
from p2psync.client.rollouts.dispatch import Dispatch, Experience
from p2psync.client.rollouts.prompts import read_prompts, read_sampling
from p2psync.client.rollouts.rank_prompts import Order, serve_together
from p2psync.codec.choice import CodecSetting, check_codec
from p2psync.codec.packing import Packed, conform
from p2psync.codec.pool import available_threads, check_threads
from p2psync.codec.table import Table
from p2psync.errors import NodeError, UsageError
from p2psync.ipc.connection import ANSWER_SECONDS, NodeSilentError, deadline_for
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import Purpose
from p2psync.ipc.status import NodeStatus
from p2psync.options.checks import Addresses, Location, Rate, Size, node_options
from p2psync.options.invite_files import as_list, read_invite
from p2psync.options.node_settings import LogFormat, LogLevel, Settings, TrainerSettings
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Rollout
from p2psync.store.disk.kept_versions import open_kept
from p2psync.store.home.home import Home
from p2psync.store.retention import KeepVersions

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from p2psync.tensors.views import Model

logger = logging.getLogger("p2psync")

T = TypeVar("T")


class _Outcome(Packed, frozen=True):
    """What the first rank tells the others after each call."""

    result: Any
    position: Position | None
    status: NodeStatus


class Publisher(Client):
    """Publishes versions of a model to the swarm of `home`, which is made if the home has none.

    Under torch.distributed, every rank constructs it and calls `publish`, `rollback`, `wait` and `generate`. The first
    rank runs the node. The other members may be used on any one rank.

    Args:
        listen: Where the node accepts peers. By default every interface, on port 4001 if that is free.
            An empty list only dials out.
        peers: Addresses to dial.
        dtype: Tensors get the dtype that `from_pretrained(dtype=...)` would give them. A Module's buffers, quantisation
            scales, and names that match a glob in `keep_dtype` are not cast.
        invite, key: To publish to a swarm that exists: its invite, and the file of its root key or a trainer key.
            By default the home's own.
        takeover: Replace that swarm's trainer. The first `publish` waits until this node has the swarm's weights.
        codec: "small" for the fewest bytes, "fast" for less work, or "auto" for whichever reaches the nodes sooner.
        baseline: What CUDA tensors are compared with: the node's copy, streamed from the "host" at each publish, or
            a copy kept on the "device", which is faster and takes one more model of its memory.
        files: Side files to send with each version: a folder that holds a config and a tokenizer, or names and bytes.
        linger: How many seconds `close` may wait for the neighbours to get the last version.
        threads: For comparing weights. By default one for each core.
        announce: Where others can dial this node, if that is not where it listens, as behind a forwarded port.
        max_upload, max_download: A rate like "50 Mbit/s", or a number of bytes a second.
        mirror: A folder or a bucket's URL, to which each version is also written.
        metrics: An address on which to serve Prometheus metrics and health checks, like "127.0.0.1:9400".
        name: What the trainer's status calls this node. By default the host's name.
        log_format, log_level: Of `node.log` in the home. Its warnings also go to the logger `p2psync.node`.
        keep_versions, max_disk: How many versions the home keeps, and a size like "50 GB" that it stays under.
        chunk_loss: The share of outgoing chunks to drop or corrupt, to try a bad network.
        group: The ranks that publish together. By default all of them.
        distributed: False to publish from this process alone, though it is one of several ranks.
    """

    def __init__(
        self,
        home: PathLike,
        listen: Addresses | None = None,
        peers: Addresses = (),
        dtype: "str | torch.dtype | None" = None,
        *,
        invite: PathLike | None = None,
        key: PathLike | None = None,
        takeover: bool = False,
        codec: CodecSetting = "auto",
        baseline: Literal["host", "device"] = "host",
        keep_dtype: str | Iterable[str] = (),
        files: PathLike | Mapping[str, bytes] | None = None,
        linger: float = 10.0,
        threads: int | None = None,
        announce: Addresses = (),
        max_upload: Rate = None,
        max_download: Rate = None,
        mirror: Location = None,
        metrics: str | None = None,
        name: str | None = None,
        log_format: LogFormat = "plain",
        log_level: LogLevel = "info",
        keep_versions: KeepVersions | None = None,
        max_disk: Size = None,
        chunk_loss: float = 0.0,
        group: "ProcessGroup | None" = None,
        distributed: bool = True,
    ) -> None:
        self._experience = Experience()
        self._home = Home(home)
        self._copies: Copies = {}  # of this rank's shards
        self._position: Position | None = None
        self._is_closed = False
        self._skips_unchanged = False  # set by `PublishCallback` while it checks a step that it has published
        self._finish: Callable[[], object] | None = None
        self.files = dict(files) if isinstance(files, Mapping) else {}
        self._ranks = ranks_of(group, distributed)
        self._has_node = self._ranks is None or self._ranks.is_first
        self._submitter = VersionBuilder(self._home.scratch, self._ranks, codec, baseline)

        def settle() -> None:
            """On every rank, so that a mistake on one raises on all."""
            check_codec(codec, get_args(CodecSetting))
            if baseline not in ("host", "device"):
                raise UsageError(f"baseline must be 'host' or 'device', not {baseline!r}")
            if not linger >= 0:
                raise UsageError(f"linger must be a number of seconds from 0 up, not {linger!r}")
            self.dtype = dtype
            self.keep_dtype = keep_dtype
            self._submitter.threads = available_threads() if threads is None else check_threads(threads)

        def start() -> str:
            """On the first rank alone: the others may be on hosts that lack these files."""
            self._on_each(settle, type(None))
            if not isinstance(files, Mapping | None):
                self.files = side_files(Path(files))
            options = node_options(
                listen,
                peers,
                announce,
                max_upload,
                max_download,
                chunk_loss,
                mirror=mirror,
                metrics=metrics,
                name=name,
                log_format=log_format,
                log_level=log_level,
                keep_versions=keep_versions,
                max_disk=max_disk,
            )
            swarm = None if invite is None else read_invite(invite).encode()
            casting = casting_of(self._submitter)
            trainer = TrainerSettings(swarm, _key_file(key), takeover, casting.dtype, casting.keep_dtype)
            self._start(Settings(str(self._home), None, options, trainer=trainer), linger)
            return "" if self._ranks is None else self.invite

        self._invite = self._together("Publisher", start, str, {"settle": settle})

    def _start(self, settings: Settings, linger: float) -> None:
        self._session = Session(self._home, settings)
        self._promised = Promised()
        self._finish = weakref.finalize(self, finish, self._session, self._promised, linger)
        status = self._session.status()
        if status.role != "trainer":
            raise self._home.cannot_publish()
        if status.failure is not None and status.failure.bars_the_trainer:
            self._session.close()
            raise status.failure.as_error()
        if not self._session.started_node:
            logger.warning("a trainer's node already runs in %s; this publisher's versions join its own", self._home)
        self._position = status.position
        self._told = status

    @property
    def invite(self) -> str:
        """One line of text that lets a node join. It is a secret: whoever has it can read the weights."""
        return read_invite(self._home / "invite").encode() if self._has_node else self._invite

    @property
    def dtype(self) -> "str | torch.dtype | None":
        """What later versions are cast to."""
        return self._submitter.dtype

    @dtype.setter
    def dtype(self, dtype: "str | torch.dtype | None") -> None:
        self._submitter.dtype = dtype
        self._share_casting()

    @property
    def keep_dtype(self) -> tuple[str, ...]:
        """Globs for the names that later versions leave uncast."""
        return tuple(self._submitter.keep_dtype)

    @keep_dtype.setter
    def keep_dtype(self, patterns: str | Iterable[str]) -> None:
        self._submitter.keep_dtype[:] = as_list(patterns)
        self._share_casting()

    @property
    def distributed(self) -> bool:
        """Whether other ranks publish together with this one."""
        return self._ranks is not None

    @property
    def version(self) -> int:
        """What `publish` or `rollback` last returned. Before that, the version in the home, or 0."""
        return 0 if self._position is None else self._position.version

    @property
    def position(self) -> Position | None:
        return self._position

    def publish(self, weights: "Model | Iterable[tuple[str, torch.Tensor]] | PathLike", step: int | None = None) -> int:
        """Capture the weights as the next version, and return its number.

        The caller may change the weights as soon as this returns. Encoding and sending go on in the node.
        """
        is_checkpoint = isinstance(weights, str | os.PathLike)
        shards = Shards(self._copies, self._submitter.threads)
        if not self._has_node:
            shards.batches = self._submitter.own_batches(weights, False)

        def submit(lease: Lease) -> Submitted:
            checked = None if step is None else check_count("step", step)
            Table(file_entry(*file) for file in self.files.items())  # refuses too many, before any weight is read
            with casting_as_the_node(self._session, self._submitter) if is_checkpoint else nullcontext():
                return self._submitter.submit(lease, weights, self.files, checked, shards)

        name = "publish with a checkpoint" if is_checkpoint else "publish"
        purpose: Purpose = "publish_if_changed" if self._skips_unchanged else "publish"
        return self._publish(name, submit, shards.handlers, purpose)

    def _share_casting(self) -> None:
        if self._finish is not None:  # so it has a node
            share_casting(self._session, self._submitter)

    def rollback(self, version: int | Position) -> int:
        """Publish a version that the home keeps as the next one, bit for bit and with its step. Returns the new number.

        The caller's model is not changed, so its next `publish` takes the rollback's place.
        """

        def submit(lease: Lease) -> Submitted:
            wanted = version if isinstance(version, Position) else check_count("version", version)
            return self._submitter.submit_again(lease, open_kept(self._home, wanted))

        return self._publish("rollback", submit)

    def _publish(
        self,
        name: str,
        submit: Callable[[Lease], Submitted],
        handlers: Handlers | None = None,
        purpose: Purpose = "publish",
    ) -> int:
        findings: list[Warning] = []

        def publish() -> int:
            with self._session.lease(purpose) as lease:
                if self._position is not None and lease.position < self._position:
                    logger.warning("%s", self._session.status().problem or f"version {self.version} was never sealed")
                position, findings[:] = submit(lease)
                self._position = position
                self._promised.position = position
            return position.version

        version = self._together(name, publish, int, handlers)
        for finding in findings:  # last, since a warning may be set to raise
            warnings.warn(finding, stacklevel=3)
        return version

    def wait(
        self,
        version: int | None = None,
        nodes: int | None = None,
        timeout: float | None = None,
        *,
        fraction: float | None = None,
        serving: bool = False,
    ) -> int:
        """Wait until enough nodes hold `version` or a later one, and return how many do.

        Enough is `nodes`, or `fraction` of those heard from in the last 30 s and at least one. By default it is all
        of those, and the version is the last one published. Relays never count. With `serving`, a node counts once its
        engine answers with that version.
        """

        def wait() -> int:
            goal = self.version if version is None else check_count("version", version)
            return wait_for_holders(self._session, goal, nodes, fraction, serving, timeout)

        return self._together("wait", wait, int)

    def lag(self, serving: bool = False) -> dict[str, int]:
        """By peer id, how many versions each node is behind: in what it holds, or in what its engine serves."""
        nodes = workers(self._status())
        return {node.id: max(self.version - (node.serving if serving else node.version), 0) for node in nodes}

    def generate(
        self,
        prompts: Iterable[Any],
        max_lag: int = 0,
        *,
        seed: int | Iterable[int] | None = None,
        batch_size: int | None = None,
        timeout: float | None = 600.0,
        **sampling: Any,
    ) -> list[Rollout]:
        """Ask the swarm's engines for `n` rollouts of each prompt, which come back in that order.

        Under torch.distributed, each rank gets the rollouts of its own prompts.

        Args:
            prompts: Each is text, token ids, or chat messages.
            max_lag: How many versions older than the last published one the weights may be.
            seed: One for each prompt, or one to count up from.
            batch_size: Prompts in a request. By default two requests for each that the engines take at once.
            timeout: The longest wait for the next request to come back.
            sampling: n, max_tokens, temperature, top_p, top_k and stop_token_ids.
        """

        def read() -> Order:
            options = read_sampling(sampling)
            lag = check_count("max_lag", max_lag)
            if batch_size is not None and not check_count("batch_size", batch_size):
                raise UsageError("batch_size must be 1 or more")
            check_timeout(timeout)
            return Order(read_prompts(prompts, seed, options.n), options, lag)

        def for_all() -> list[list[Rollout]]:
            orders = self._on_each(read, Order)
            return serve_together(orders, lambda order: self._generate(order, batch_size, timeout))

        shares = self._together("generate", for_all, list[list[Rollout]], {"read": read})
        return shares[0 if self._ranks is None else self._ranks.rank]

    def _generate(self, order: Order, batch_size: int | None, timeout: float | None) -> list[Rollout]:
        given = order.prompts
        options = order.sampling
        lag = order.max_lag
        last = self._position
        if last is None:
            raise UsageError("there is no version to generate with: publish one first")
        version = max(last.version - lag, 1)
        # Older versions may be of an earlier term. The node leaves out engines whose weights were superseded.
        oldest = Position(*last.term, version) if lag == 0 else Position(last.generation, 0, version)
        return (
            Dispatch(self._session, oldest, timeout, self._experience).run(given, options, batch_size) if given else []
        )

    def close(self) -> None:
        """Seal what is pending, linger until the neighbours hold it, and stop the node if this client started it."""
        self._is_closed = True
        self._copies = {}
        if self._ranks is not None:
            self._ranks.close()
        if self._finish is not None:
            self._finish()

    def _together(self, name: str, work: Callable[[], T], schema: type[T], handlers: Handlers | None = None) -> T:
        """The rank with the node does the work, and all get its result or raise."""
        if self._ranks is None:
            return work()
        self._check_open()

        def lead() -> _Outcome:
            result = work()
            with suppress(NodeError, NodeSilentError):  # the work is done all the same, and the next call says so
                self._told = self._session.status(deadline=deadline_for(ANSWER_SECONDS))
            return _Outcome(result, self._position, self._told)

        outcome = self._ranks.call(name, lead, _Outcome, handlers)
        self._position = outcome.position
        self._told = outcome.status
        return conform(outcome.result, schema, "the first rank's result")

    def _on_each(self, handler: Callable[[], T], schema: type[T]) -> list[T]:
        """Within `_together`, which the other ranks have given their own handler of this name."""
        return [handler()] if self._ranks is None else self._ranks.ask_all(handler.__name__, schema, handler)

    def _status(self) -> NodeStatus:
        """A rank without the node has it from the last call that the ranks made together."""
        self._check_open()
        return self._session.status() if self._has_node else self._told

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("this client is closed")


def _key_file(key: PathLike | None) -> str | None:
    if key is not None and (not isinstance(key, str | os.PathLike) or "PRIVATE KEY" in str(key)):
        raise UsageError("key must be the name of a file, like a home's root.key, and not the key itself")
    return None if key is None else str(Path(key).expanduser().absolute())
