"""`Subscriber`, a worker's public interface."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2psync.bounded import BoundedDict
from p2psync.checkpoint.writer import write_checkpoint
from p2psync.client.arguments import check_count, check_timeout
from p2psync.client.checkpoints import PathLike
from p2psync.client.common_api import Client
from p2psync.client.distributed.apply_together import fill_alike
from p2psync.client.distributed.ranks import Ranks, is_one_of_several
from p2psync.client.local.start_worker import join
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.codec.pool import available_threads, check_threads
from p2psync.codec.table import read_side_files
from p2psync.errors import MismatchError, NodeError
from p2psync.ipc.connection import ANSWER_SECONDS, NodeSilentError, deadline_for
from p2psync.ipc.lease import Lease
from p2psync.ipc.reasons import why_behind
from p2psync.ipc.requests import Purpose
from p2psync.options.checks import Addresses, Location, Rate, Size, check_only, node_options
from p2psync.options.node_settings import LogFormat, LogLevel
from p2psync.protocol.records import Position
from p2psync.store.retention import KeepVersions
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG

if TYPE_CHECKING:
    import torch

    from p2psync.tensors.views import Model
    from p2psync.tensors.writing.model_writer import ModelWriter

_MODELS_REMEMBERED = 16


class Subscriber(Client):
    """Follows the swarm of `invite`, and keeps its weights in `home`.

    Args:
        invite: The text, a file that holds it, or None for the environment's P2PSYNC_INVITE.
        listen: Where the node accepts peers. By default every interface, on a free port. An empty list only dials out.
        peers: Addresses to dial, besides those in the invite.
        base: A checkpoint or a model that the trainer may have started from. What matches in it is not downloaded.
        only: Globs for the tensors that the node fetches and holds. By default it holds all.
        weights_on_disk: Keep the node's copy in a mapped file in its home, and not in memory.
        threads: For writing to a model. By default one for each core.
        announce: Where others can dial this node, if that is not where it listens, as behind a forwarded port.
        max_upload, max_download: A rate like "50 Mbit/s", or a number of bytes a second.
        mirror: A folder or a URL where the trainer keeps a mirror, for what no peer sends.
        metrics: An address on which to serve Prometheus metrics and health checks, like "127.0.0.1:9400".
        name: What the trainer's status calls this node. By default the host's name.
        log_format, log_level: Of `node.log` in the home. Its warnings also go to the logger `p2psync.node`.
        keep_versions, max_disk: How many versions the home keeps, and a size like "50 GB" that it stays under.
        chunk_loss: The share of outgoing chunks to drop or corrupt, to try a bad network.
    """

    def __init__(
        self,
        invite: PathLike | None,
        home: PathLike,
        listen: Addresses | None = None,
        peers: Addresses = (),
        base: "PathLike | Model | None" = None,
        *,
        only: str | Iterable[str] | None = None,
        weights_on_disk: bool = False,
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
    ) -> None:
        self._threads = available_threads() if threads is None else check_threads(threads)
        # Each writer has the root that it last wrote. That is a hint: the checksums decide.
        self._models: BoundedDict[Hashable, tuple[ModelWriter, bytes]] = BoundedDict(_MODELS_REMEMBERED)
        self._last_position: Position | None = None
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
        self._session = join(invite, home, options, base, is_shared=is_one_of_several(), only=check_only(only))
        self._ranks: dict[tuple[int, ...], Ranks] = {}
        self._close_session = weakref.finalize(self, self._session.close)
        self._engine_session: EngineSession | None = None
        self._reported_to_pid = 0  # the process id of the node with which that session was opened
        self.applied: Position | None = None  # by the last `apply`

    @property
    def version(self) -> int:
        """The verified version that the node holds now, or held when this client closed; 0 for none."""
        position = self.position
        return 0 if position is None else position.version

    @property
    def position(self) -> Position | None:
        """The full name of `version`, or None if the node holds none."""
        return self._session.status().position if self._close_session.alive else self._last_position

    @property
    def skipped(self) -> tuple[int, int] | None:
        """The versions before and after the node's latest skip ahead, as when it was away or is too slow."""
        return self._session.status().skipped

    def wait(self, version: int = 1, timeout: float | None = None) -> int:
        """Wait until the node holds `version` or a later one, and return the one that it holds."""
        goal = check_count("version", version)
        status = self._session.wait_until(lambda status: status.holds(goal), timeout, why_behind)
        self._session.check_globs(status)
        return status.version

    def apply(
        self, model: "Model", full: bool = False, *, distributed: bool = True, timeout: float | None = 600.0
    ) -> int:
        """Write the node's version into a Module or a mapping of tensors, in place, and return its number.

        After the first time only changes are written, unless `full` is set. Either way the result is exact, even if
        something else wrote to the model in between. `timeout` bounds the wait for the node.

        Of a DTensor, only this rank's shard is written. Every rank in the model's meshes must make the call, and all
        end on one version: those whose node is behind wait for it, for up to `timeout`. With `distributed=False` a rank
        takes its own node's version, and talks to no other.
        """
        from p2psync.tensors.sharding.dtensors import ranks_holding, sharded_numbers
        from p2psync.tensors.views import named_tensors

        check_timeout(timeout)
        # FSDP2 reshards for a state dict, so parameters that a forward left gathered are gathered afresh for the next.
        live = dict(named_tensors(model))
        names = list(live)
        sharded = {names[number]: live[names[number]] for number in sharded_numbers(list(live.values()))}
        members = tuple(ranks_holding(sharded) if distributed else ())
        fill = partial(self._fill, model, live, sharded, timeout)
        if len(members) < 2:
            position = fill(full)
        else:
            if members not in self._ranks:
                self._session.check_open()
                self._ranks[members] = Ranks(list(members))
            position = fill_alike(self._ranks[members], self._session, fill, full, timeout)
        self._report_applied(position)  # only now does every rank hold it
        return position.version

    def _fill(
        self, model: "Model", given: dict[str, Any], sharded: dict[str, Any], timeout: float | None, full: bool
    ) -> Position:
        """Write the node's version into this process's tensors and shards, and return its position.

        `sharded` has the DTensors among `given`. The time for the node counts from here, since a rank may have waited
        long for the others to make the call.
        """
        from p2psync.tensors.described import DescribedTensors
        from p2psync.tensors.sharding import dtensors
        from p2psync.tensors.writing.model_writer import ModelWriter, layout_key

        local, shards = dtensors.split(sharded)
        # A copy of the values, since another thread may be applying to another model.
        structures = {writer.structure for writer, _ in list(self._models.values())}
        live = DescribedTensors.of(given | local if local else given, structures)
        key = layout_key(live), tuple((name, shard.region) for name, shard in shards.items())
        writer, root = self._models.pop(key, (None, b""))
        with self._lease_for_tensors("apply", b"" if full else root, deadline_for(timeout)) as lease:
            assert lease.weights is not None
            is_adapter = ADAPTER_CONFIG in lease.weights.table.files  # whose scale or state may have changed in place
            if writer is None or writer.table is not lease.weights.table or is_adapter:
                files = read_side_files(self._session.checked(lease))
                with self._naming_the_globs():
                    writer = ModelWriter(live, lease.weights.table, lease.position.version, files, shards, model)
            with dtensors.passing_on_changes(sharded):
                writer.write(live, lease, self._threads)
        self._models[key] = writer, lease.root
        return lease.position

    @contextmanager
    def _naming_the_globs(self) -> Iterator[None]:
        """On a partial node, a model that fits the whole version seems to have tensors too many."""
        try:
            yield
        except MismatchError as error:
            if only := self._session.status().only:
                raise MismatchError(f"{error}. This node holds only {' '.join(only)}") from None
            raise

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        """A copy of the node's version, on the CPU. Tied names share a tensor."""
        from p2psync.tensors.writing.model_writer import copy_version

        with self._lease_for_tensors("read", b"") as lease:
            return copy_version(lease, self._threads)

    def files(self) -> dict[str, bytes]:
        """The side files of the node's version, such as its config and tokenizer."""
        with self._session.lease() as lease:
            return read_side_files(self._session.checked(lease))

    def save(self, path: PathLike) -> int:
        """Write the node's version as a new checkpoint folder or a .safetensors file, and return its number."""
        with self._session.lease() as lease:
            write_checkpoint(Path(path), self._session.checked(lease), self._threads)
        return lease.position.version

    def close(self) -> None:
        self._session.is_shared = False  # a node that has gone is not worth starting again
        while self._ranks:
            self._ranks.popitem()[1].close()
        if self._close_session.alive:
            self._session.resume_node()
            with suppress(NodeError, NodeSilentError):
                self._last_position = self._session.status(deadline=deadline_for(0)).position
        if self._session.is_open:
            self._close_engine_session()
        self._close_session()

    def _report_applied(self, position: Position) -> None:
        """Have the node report this version as the one served here. A node that was started again is told anew."""
        if self._reported_to_pid != self._session.node_pid:
            self._close_engine_session()
        if position != self.applied or self._engine_session is None:
            self._reported_to_pid = self._session.node_pid
            self.applied = position
            deadline = deadline_for(ANSWER_SECONDS)
            try:
                engine_session = self._engine_session or EngineSession(self._session.home, deadline=deadline)
                self._engine_session = engine_session
                engine_session.serves(position, deadline=deadline)
            except (NodeError, NodeSilentError):
                self._close_engine_session()  # the model is exact all the same, and the next call says what is wrong

    def _close_engine_session(self) -> None:
        engine_session = self._engine_session  # read once, since another thread may drop it too
        self._engine_session = None
        if engine_session is not None:
            engine_session.close()

    @contextmanager
    def _lease_for_tensors(self, purpose: Purpose, root: bytes, deadline: float | None = None) -> Iterator[Lease]:
        """Take a lease, and tell the node if its memory fails a checksum during the block."""
        from p2psync.tensors.errors import BadCopyError

        try:
            with self._session.lease(purpose, root, deadline) as lease:
                yield lease
        except BadCopyError:
            self._session.report_damage()
            raise
