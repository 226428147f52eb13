"""An inference node's side."""

import os
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from p2psync.client.agreement import fill_alike
from p2psync.client.attendant import Attendant
from p2psync.client.base import Client, check_count
from p2psync.client.checkpoints import PathLike, locate, needs_torch, open_checkpoint
from p2psync.client.networking import Addresses, Rate, network_settings
from p2psync.client.ranks import Ranks, is_one_of_several
from p2psync.client.session import Lease, Session, check_timeout
from p2psync.client.typed_input import read_invite
from p2psync.codec.pool import available_threads, check_threads
from p2psync.codec.table import Source, read_side_files
from p2psync.errors import HomeError, NodeError
from p2psync.node import ipc
from p2psync.node.settings import NetworkSettings, Settings
from p2psync.protocol.records import Position
from p2psync.store.export import write_checkpoint
from p2psync.store.home import Home

if TYPE_CHECKING:
    import torch

    from p2psync.client.scatter import Binding
    from p2psync.client.tensors import Model

_MODELS_REMEMBERED = 16


class Subscriber(Client):
    """Follows the swarm of `invite`, and keeps its weights in `home`.

    Args:
        invite: The text, a file that holds it, or None for the environment's P2PSYNC_INVITE.
        listen: Where the node accepts peers. By default every interface, on a free port. An empty list only dials out.
        peers: Addresses to dial, besides those in the invite.
        base: A checkpoint or a model that the trainer may have started from. What matches in it is not downloaded.
        threads: For writing to a model. By default one for each core.
        announce: Where others can dial this node, if that is not where it listens, as behind a forwarded port.
        max_upload, max_download: A rate like "50 Mbit/s", or a number of bytes a second.
        loss: The share of outgoing chunks to drop or corrupt, to try a bad network.
    """

    def __init__(
        self,
        invite: PathLike | None,
        home: PathLike,
        listen: Addresses | None = None,
        peers: Addresses = (),
        base: "PathLike | Model | None" = None,
        *,
        threads: int | None = None,
        announce: Addresses = (),
        max_upload: Rate = None,
        max_download: Rate = None,
        loss: float = 0.0,
    ) -> None:
        self._threads = available_threads() if threads is None else check_threads(threads)
        self._models: dict[Hashable, tuple[Binding, bytes]] = {}  # the root is a hint: the checksums decide
        self._last_position: Position | None = None
        network = network_settings(listen, peers, announce, max_upload, max_download, loss)
        self._session = join(invite, home, network, base, is_shared=is_one_of_several())
        self._ranks: dict[tuple[int, ...], Ranks] = {}
        self._finish = weakref.finalize(self, self._session.close)
        self._attendant: Attendant | None = None
        self._attended = 0  # the process id of the attendant's node
        self.applied: Position | None = None  # by the last `apply`

    @property
    def version(self) -> int:
        """The verified version that the node holds now, or held when this client closed; 0 for none."""
        return 0 if (position := self.position) is None else position.version

    @property
    def position(self) -> Position | None:
        return self._session.status().position if self._finish.alive else self._last_position

    @property
    def skipped(self) -> tuple[int, int] | None:
        """The versions before and after the node's latest skip ahead, as when it was away or is too slow."""
        return self._session.status().skipped

    def wait(self, version: int = 1, timeout: float | None = None) -> int:
        """Wait until the node holds `version` or a later one, and return the one that it holds."""
        goal = check_count("version", version)
        return self._session.wait_until(lambda status: status.holds(goal), timeout, why_behind).version

    def apply(
        self, model: "Model", full: bool = False, *, distributed: bool = True, timeout: float | None = 600.0
    ) -> int:
        """Write the node's version into a Module or a mapping of tensors, in place, and return its number.

        After the first time only changes are written, unless `full` is set. Either way the result is exact, even if
        something else wrote to the model in between.

        Of a DTensor, only this rank's shard is written. Every rank in the model's meshes must make the call, and all
        end on one version: those whose node is behind wait for it, for up to `timeout`. With `distributed=False` a rank
        takes its own node's version, and talks to no other.
        """
        from p2psync.client.dtensors import ranks_holding
        from p2psync.client.tensors import named_tensors

        check_timeout(timeout)
        # FSDP2 reshards for a state dict, so parameters that a forward left gathered are gathered afresh for the next.
        live = dict(named_tensors(model))
        members = tuple(ranks_holding(live) if distributed else ())
        if len(members) < 2:
            position = self._fill(live, full)
        else:
            if members not in self._ranks:
                self._session.check_open()
                self._ranks[members] = Ranks(list(members))
            position = fill_alike(self._ranks[members], self._session, partial(self._fill, live), full, timeout)
        self._report_applied(position)  # only now does every rank hold it
        return position.version

    def _fill(self, given: dict[str, Any], full: bool) -> Position:
        from p2psync.client import dtensors
        from p2psync.client.scatter import Binding, layout_key
        from p2psync.client.tensors import held
        from p2psync.client.wrappers import named_as_in

        own, shards = dtensors.split(given)
        live = held(own)
        key = layout_key(live), tuple((name, shard.region) for name, shard in shards.items())
        binding, root = self._models.pop(key, (None, b""))
        with self._lease_for_tensors("apply", b"" if full else root) as lease:
            assert lease.weights is not None
            named = named_as_in(lease.weights.table, live)
            if binding is None or binding.table is not lease.weights.table:
                config = read_side_files(lease.weights).get("config.json")
                shards = {name: shards[old] for name, old in zip(named, live, strict=True) if old in shards}
                binding = Binding(named, lease.weights.table, lease.position.version, config, shards)
            with dtensors.passing_on_changes(given):
                binding.scatter(named, lease, self._threads)
        self._models[key] = binding, lease.root
        for forgotten in list(self._models)[:-_MODELS_REMEMBERED]:
            self._models.pop(forgotten, None)
        return lease.position

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        """A copy of the node's version, on the CPU. Tied names share a tensor."""
        from p2psync.client.scatter import copy_of

        with self._lease_for_tensors("read", b"") as lease:
            return copy_of(lease, self._threads)

    def files(self) -> dict[str, bytes]:
        """The side files of the node's version, such as its config and tokenizer."""
        with self._session.lease() as lease:
            assert lease.weights is not None
            return read_side_files(lease.weights)

    def save(self, path: PathLike) -> int:
        """Write the node's version as a new checkpoint folder or a .safetensors file, and return its number."""
        with self._session.lease() as lease:
            assert lease.weights is not None
            write_checkpoint(Path(path), lease.weights, self._threads)
        return lease.position.version

    def close(self) -> None:
        self._session.is_shared = False  # a node that has gone is not worth starting again
        while self._ranks:
            self._ranks.popitem()[1].close()
        with suppress(NodeError):
            self._last_position = self.position
        if self._attendant is not None and self._session.is_open:
            self._attendant.close()
        self._finish()

    def _report_applied(self, position: Position) -> None:
        if self._attendant is not None and self._attended != self._session.node_pid:
            self._attendant.close()
            self._attendant = None
        if position != self.applied or self._attendant is None:
            self._attended = self._session.node_pid
            self.applied = position
            with suppress(NodeError):  # the model is exact all the same, and the next call says that the node is gone
                self._attendant = self._attendant or Attendant(self._session.home)
                self._attendant.serves(position)

    @contextmanager
    def _lease_for_tensors(self, purpose: ipc.Purpose, root: bytes) -> Iterator[Lease]:
        from p2psync.client.scatter import BadCopyError

        try:
            with self._session.lease(purpose, root) as lease:
                yield lease
        except BadCopyError:
            self._session.report_damage()
            raise


def join(
    invite: PathLike | None,
    home: PathLike,
    network: NetworkSettings,
    base: "PathLike | Model | None" = None,
    may_attach: bool = True,
    is_relay: bool = False,
    is_shared: bool = False,
) -> Session:
    decoded, place = read_invite(invite), Home(home)
    with _as_safetensors(base, place) as base_path:
        settings = Settings(str(place), decoded.encode(), network, base_path, is_relay)
        session = Session(place, settings, may_attach, is_shared)
    if session.status().role == "relay" and not is_relay:
        raise HomeError(f"a relay runs in {place}, and holds no weights to read: use another home")
    return session


def why_behind(status: ipc.Status) -> str:
    held = f"the node holds version {status.version}" if status.version else "the node holds no version"
    if status.is_superseded:
        held += ", from before the trainer was replaced"
    if status.problem:
        return f"{held}, and {status.problem}"
    if not status.peers:
        return f"{held}, and has no peers: give it the address of a node that runs"
    if status.segments_missing:
        return f"{held}, and has yet to fetch {status.segments_missing} of {status.segments} segments"
    if status.head > status.version:
        return f"{held}, and has not finished fetching version {status.head}"
    return f"{held}, and its peers know of nothing newer"


@contextmanager
def _as_safetensors(base: "PathLike | Model | None", home: Home) -> Iterator[str | None]:
    """The node reads safetensors only. It keeps them open, so a converted copy need only last until it has started."""
    source: Source
    if base is None:
        yield None
        return
    if isinstance(base, str | os.PathLike):
        path = locate(base)
        source = open_checkpoint(path)
        if not needs_torch(path):
            yield str(path.absolute())
            return
    else:
        from p2psync.client.tensors import TensorSource, named_tensors
        from p2psync.client.wrappers import with_plain_names

        source = TensorSource(with_plain_names(base) if isinstance(base, Mapping) else named_tensors(base))
    home.create()
    with TemporaryDirectory(dir=home.path) as folder:
        write_checkpoint(Path(folder, "base"), source)
        yield str(Path(folder, "base"))
