"""`Publisher`, the trainer's public interface. `publishing/` does the work."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from p2psync.checkpoint.side_files import side_files
from p2psync.client.checkpoints import PathLike
from p2psync.client.common_api import Client
from p2psync.client.distributed.ranks import ranks_of
from p2psync.client.owners.nodes import NodePer
from p2psync.client.publishing.local_publisher import LocalPublisher, Publication
from p2psync.client.publishing.node_casting import casting_of
from p2psync.client.publishing.rank_publisher import RankPublisher
from p2psync.client.publishing.version_builder import Submitted, VersionBuilder
from p2psync.client.publishing.wait_for_workers import WaitGoal, version_at, workers
from p2psync.client.rollouts.prompts import read_call
from p2psync.codec.choice import CodecSetting, check_codec
from p2psync.codec.pool import available_threads, check_threads
from p2psync.errors import UsageError
from p2psync.ipc.status import NodeStatus
from p2psync.options.checks import Addresses, Location, Rate, Size, node_options
from p2psync.options.invite_files import as_list, read_invite
from p2psync.options.node_settings import LogFormat, LogLevel, Settings, TrainerSettings
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Rollout
from p2psync.store.home.home import Home
from p2psync.store.retention import KeepVersions
from p2psync.tensors.quantising.formats import QuantizeName

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from p2psync.tensors.sharding.slices import Slice
    from p2psync.tensors.views import Model

    Held = torch.Tensor | Slice
    Publishable = Model | Mapping[str, Held] | Iterable[tuple[str, Held]] | PathLike


class Publisher(Client):
    """Publishes versions of a model to the swarm of `home`, which is made if the home has none.

    Under torch.distributed, every rank constructs it and calls `publish`, `rollback`, `wait` and `generate`. By default
    the first rank runs the node. The other members may be used on any one rank.

    Args:
        listen: Where the node accepts peers. By default every interface, on port 4001 if that is free.
            An empty list only dials out.
        peers: Addresses to dial.
        dtype: Tensors get the dtype that `from_pretrained(dtype=...)` would give them. A Module's buffers, quantisation
            scales, and names that match a glob in `keep_dtype` are not cast.
        quantize: Publish linear layers and experts as "fp8", "fp8-block" or "int4", but for those in `keep_dtype`.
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
        node_per: "job" for one node, on the first rank. With "host" or "rank" each host or rank runs a node that holds
            and encodes its part of the weights, and ranks may hold different tensors.
        weights_on_disk: Keep each node's copy of the weights in a mapped file in its home, and not in memory.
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
        quantize: QuantizeName | None = None,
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
        node_per: NodePer = "job",
        weights_on_disk: bool = False,
    ) -> None:
        self._home = Home(home)
        self._skips_unchanged = False
        self.files = files if isinstance(files, Mapping) else None
        ranks = ranks_of(group, distributed)
        self._builder = VersionBuilder(self._home.scratch, codec, baseline, has_ranks=ranks is not None)
        has_owners = ranks is not None and node_per != "job"

        def configure() -> NodePer:
            """Check and apply the keywords that every rank needs."""
            check_codec(codec, get_args(CodecSetting))
            if baseline not in ("host", "device"):
                raise UsageError(f"baseline must be 'host' or 'device', not {baseline!r}")
            if node_per not in get_args(NodePer):
                raise UsageError(f"node_per must be 'job', 'host' or 'rank', not {node_per!r}")
            if not linger >= 0:
                raise UsageError(f"linger must be a number of seconds from 0 up, not {linger!r}")
            self._builder.dtype = dtype
            self._builder.quantize = quantize
            self._builder.keep_dtype[:] = as_list(keep_dtype)
            self._builder.threads = available_threads() if threads is None else check_threads(threads)
            return node_per

        def start() -> LocalPublisher:
            """Start the node. Under ranks only the first does, since the others' hosts may lack these files."""
            self.files = files
            options = node_options(
                listen=listen,
                peers=peers,
                announce=announce,
                max_upload=max_upload,
                max_download=max_download,
                chunk_loss=chunk_loss,
                mirror=mirror,
                metrics=metrics,
                name=name,
                log_format=log_format,
                log_level=log_level,
                keep_versions=keep_versions,
                max_disk=max_disk,
                weights_on_disk=weights_on_disk,
            )
            if has_owners and options.listen == []:
                raise UsageError(
                    "the trainer's other nodes dial the first rank's, so on that rank listen needs an address"
                )
            swarm = None if invite is None else read_invite(invite).encode()
            casting = casting_of(self._builder)
            trainer = TrainerSettings(
                swarm, _key_file(key), takeover, casting.dtype, casting.keep_dtype, casting.quantize, has_owners
            )
            settings = Settings(str(self._home), None, options, trainer=trainer)
            local = LocalPublisher(self._home, settings, self._builder, linger)
            self._session = local.session
            return local

        self._publisher: LocalPublisher | RankPublisher
        if ranks is None:
            configure()
            self._publisher = start()
        elif has_owners:
            from p2psync.client.owners.owners_publisher import OwnersPublisher
            from p2psync.client.owners.participant import Participant

            own = Participant(self._home, ranks, self._builder, lambda: node_options(listen=listen).listen, linger)
            self._publisher = OwnersPublisher(self._home, ranks, self._builder, configure, start, node_per, own)
        else:
            self._publisher = RankPublisher(self._home, ranks, self._builder, configure, start)

    @property
    def invite(self) -> str:
        """One line of text that lets a node join. It is a secret: whoever has it can read the weights."""
        return self._publisher.invite

    @property
    def files(self) -> dict[str, bytes]:
        """The side files of later versions. It may be set to a folder too."""
        return self._files

    @files.setter
    def files(self, files: PathLike | Mapping[str, bytes] | None) -> None:
        found = dict(files or {}) if isinstance(files, Mapping | None) else side_files(Path(files))
        if text := next((name for name, content in found.items() if isinstance(content, str)), None):
            raise UsageError(f"files must have bytes, and {text!r} is a str: encode it")
        self._files = found

    @property
    def dtype(self) -> "str | torch.dtype | None":
        """What later versions are cast to."""
        return self._builder.dtype

    @dtype.setter
    def dtype(self, dtype: "str | torch.dtype | None") -> None:
        self._builder.dtype = dtype
        self._publisher.share_casting()

    @property
    def keep_dtype(self) -> tuple[str, ...]:
        """Globs for the names that later versions leave uncast."""
        return tuple(self._builder.keep_dtype)

    @keep_dtype.setter
    def keep_dtype(self, patterns: str | Iterable[str]) -> None:
        self._builder.keep_dtype[:] = as_list(patterns)
        self._publisher.share_casting()

    @property
    def quantize(self) -> QuantizeName | None:
        """The format that later versions are quantised to."""
        return self._builder.quantize

    @quantize.setter
    def quantize(self, name: QuantizeName | None) -> None:
        self._builder.quantize = name
        self._publisher.share_casting()

    @property
    def distributed(self) -> bool:
        """Whether other ranks publish together with this one."""
        return isinstance(self._publisher, RankPublisher)

    @property
    def version(self) -> int:
        """What `publish` or `rollback` last returned. Before that, the version in the home, or 0."""
        position = self.position
        return 0 if position is None else position.version

    @property
    def position(self) -> Position | None:
        """The full name of `version`, or None if there is none yet."""
        return self._publisher.position

    def publish(self, weights: "Publishable", step: int | None = None) -> int:
        """Capture the weights as the next version, and return its number.

        The caller may change the weights as soon as this returns. Encoding and sending go on in the node.
        """
        publication = Publication(weights, self.files, step, self._skips_unchanged)
        return _warn_about(self._publisher.publish(publication))

    def rollback(self, version: int | Position) -> int:
        """Publish a version that the home keeps as the next one, bit for bit and with its step. Returns the new number.

        The caller's model is not changed, so its next `publish` takes the rollback's place.
        """
        return _warn_about(self._publisher.rollback(version))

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
        return self._publisher.wait(version, WaitGoal(nodes, fraction, serving), timeout)

    def lag(self, serving: bool = False) -> dict[str, int]:
        """By peer id, how many versions each node is behind: in what it holds, or in what its engine serves."""
        nodes = workers(self._status())
        return {node.id: max(self.version - version_at(node, serving), 0) for node in nodes}

    def submit(
        self,
        prompts: Iterable[Any],
        max_lag: int = 0,
        *,
        seed: int | Iterable[int] | None = None,
        batch_size: int | None = None,
        timeout: float | None = 600.0,
        **sampling: Any,
    ) -> Future[list[Rollout]]:
        """Ask the swarm's engines for `n` rollouts of each prompt, and return at once. They come back in that order.

        Any thread of any rank may call it, by itself. Cancelling the future stops the engines' work.

        Args:
            prompts: Each is text, token ids, or chat messages.
            max_lag: How many versions older than the one that was last published by now the weights may be.
            seed: One for each prompt, or one to count up from.
            batch_size: Prompts in a request. By default the scheduler chooses, and also splits a large `n`.
            timeout: The longest wait for the next request to come back.
            sampling: n, max_tokens, temperature, stop and others. docs/integrations/rollouts.md lists them.
        """
        return self._publisher.submit(read_call(prompts, max_lag, seed, batch_size, timeout, sampling))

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
        """Like `submit`, but wait for the rollouts.

        Under torch.distributed every rank calls it, and each gets the rollouts of its own prompts.
        """
        return self._publisher.generate(partial(read_call, prompts, max_lag, seed, batch_size, timeout, sampling))

    def close(self) -> None:
        """Seal what is pending, linger until the neighbours hold it, and stop the node if this client started it."""
        self._builder.drop_baseline()
        self._publisher.close()

    def _status(self) -> NodeStatus:
        return self._publisher.status()


@contextmanager
def skipping_unchanged(publisher: Publisher) -> Iterator[None]:
    """Within the block, `publish` makes no version of weights and files that the node already holds, bit for bit.

    It returns the held version's number instead. This is for p2psync's own integrations, and is not public.
    """
    publisher._skips_unchanged = True
    try:
        yield
    finally:
        publisher._skips_unchanged = False


def _warn_about(submitted: Submitted) -> int:
    """Issue the version's warnings, and return its number. This comes last, since a warning may be set to raise."""
    for warning in submitted.warnings:
        warnings.warn(warning, stacklevel=3)
    return submitted.position.version


def _key_file(key: PathLike | None) -> str | None:
    if key is not None and (not isinstance(key, str | os.PathLike) or "PRIVATE KEY" in str(key)):
        raise UsageError("key must be the name of a file, like a home's root.key, and not the key itself")
    return None if key is None else str(Path(key).expanduser().absolute())
