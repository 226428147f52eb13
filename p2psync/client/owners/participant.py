"""Every rank's side of publishing through owners."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import NoneType
from typing import Any, Literal

import numpy as np

from p2psync.client.distributed.ranks import Ranks
from p2psync.client.local.session import Session
from p2psync.client.owners import nodes
from p2psync.client.owners.assignment import PieceOrders
from p2psync.client.owners.listings import Listing
from p2psync.client.owners.merging import OwnerChanges
from p2psync.client.owners.pieces import FINGERPRINT_BYTES, HeldRegion, PieceBatch, fingerprints, pieces_in
from p2psync.client.owners.routing import Router
from p2psync.client.owners.shared_maxima import MaximaStop
from p2psync.client.owners.spans import OwnersCopy, PrivateCopies, SpanComparer
from p2psync.client.owners.spool import Spool
from p2psync.client.owners.stored_versions import KeptSegments, pieces_of
from p2psync.client.publishing.flush_and_linger import LastPublished
from p2psync.client.publishing.version_builder import VersionBuilder
from p2psync.codec.packing import Packed
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.shares import Share
from p2psync.codec.table import Table, read_range
from p2psync.errors import CheckpointError, UsageError
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import Align, EncodingOrder, NeedRoom, Own, Submit
from p2psync.options.node_settings import NodeOptions, OwnerSettings, Settings
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import Position, open_seal
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet, memory_budget
from p2psync.system.files import RawFile
from p2psync.system.memory import release_freed_memory
from p2psync.tensors.capturing.items import HostItem, SharedMaxima, TieItem
from p2psync.tensors.huggingface.config_json import CONFIG

_MOST_EMPTY_PIECES = 4096  # that a rank lists; they only matter for a tensor of which every rank has nothing


class Founding(Packed, frozen=True):
    """What the ranks need to start their owners."""

    owner_of_rank: list[int]
    invite: str
    signer: str  # its peer id
    addresses: list[str]
    options: NodeOptions  # the signer's


class ReadingOrder(Packed, frozen=True):
    """How the ranks are to go through their weights."""

    purpose: Literal["survey", "compare"]  # a survey only lists the pieces
    config: bytes | None
    has_parent: bool = False
    are_copies_current: bool = False


class ReadingEnd(Packed, frozen=True):
    """A rank has gone through all its weights."""

    quantising_notes: tuple[list[str], bool] | None


class Findings(Packed, frozen=True):
    """What a rank has found in its weights."""

    listing: Listing | None  # None if it is the one that the rank has orders for
    fingerprints: bytes  # for each piece, or zeros if that has no replica
    nonfinite: list[str]
    fp32_lanes_changed: int


class Orders(Packed, frozen=True):
    """One rank's part in an `Assignment`."""

    pieces: list[PieceOrders]
    routes: list[tuple[int, int]]  # those of `Router.exchange` that this rank is at one end of
    share: Share | None = None  # this and the table are for a rank that runs an owner
    table: bytes = b""


class Participant:
    """Answers the `Coordinator`'s questions on one rank, with the methods that its `topics` name.

    It owns the rank's session with its owner, which the first rank of each host or the rank itself has started, and
    the rank's private copies. `begin` and `end` enclose each version.
    """

    topics = (
        *("tell_host", "start_owner", "attach", "align", "offer_kept", "take_kept"),
        *("can_read_again", "forget_orders", "lock", "unlock", "start_reading", "advance"),
        *("tell_findings", "is_covered", "take_orders", "route", "submit"),
    )

    def __init__(
        self, home: Home, ranks: Ranks, builder: VersionBuilder, listen: Callable[[], list[str] | None], linger: float
    ) -> None:
        from p2psync.tensors.capturing.device_baseline import DeviceBaseline

        self._home = home
        self._ranks = ranks
        self._builder = builder
        self._listen = listen
        self._linger = linger
        self.close_signer: Callable[[], None] = lambda: None
        self._close: Callable[[], object] | None = None
        self._published = LastPublished()
        self._baseline = DeviceBaseline(builder.baseline_place)
        self._copies = PrivateCopies()
        self._listing: Listing | None = None  # that the orders are for
        self._orders = Orders([], [])
        self._orders_by_piece: dict[HeldRegion, PieceOrders] = {}
        self._table = Table([])
        self._spent: Spool | None = None  # the owner has done with it by the time it grants the next lease
        self._leases = ExitStack()
        self.end()

    # Starting and stopping

    def tell_host(self, _: None) -> str:
        return nodes.host_name()

    def start_owner(self, founding: Founding) -> str:
        """Returns the owner's peer id, on the rank that runs it."""
        owners = founding.owner_of_rank
        self._owner = owners[self._ranks.rank]
        self._leaders = nodes.leaders_of(owners)
        self._is_leader = self._leaders[self._owner] == self._ranks.rank
        self._root_key = Invite.decode(founding.invite).root_key
        options = nodes.options_of_owner(self._owner, founding.options, self._listen(), founding.addresses)
        folder = self._home.owner_home(self._owner)
        owner = OwnerSettings(founding.signer, len(self._leaders))
        self._settings = Settings(str(folder), founding.invite, options, owner=owner)
        if not self._is_leader:
            return ""
        self._home.path.mkdir(0o700, parents=True, exist_ok=True)
        self._session = Session(folder, self._settings, may_attach=False)
        arguments = self._session, founding.signer, self._published, self._linger, self.close_signer
        self._close = weakref.finalize(self, nodes.close_owner, *arguments)
        nodes.wait_for_signer(self._session, founding.signer, founding.addresses)
        return self._session.status().id

    def attach(self, _: None) -> None:
        if not self._is_leader:
            self._session = Session(Home(self._settings.home), self._settings, may_start=False)
            self._close = self._session.close

    def close(self) -> None:
        self._copies.clear()
        self._baseline.begin(False, 1)
        (self._close or self.close_signer)()

    # One version

    def begin(self, weights: Any) -> None:
        self._weights = weights

    def end(self) -> None:
        """Lets go of all that belongs to one version, whatever came of it."""
        self._leases.close()
        self._lease: Lease | None = None
        self._weights = None
        self._kept: KeptSegments | None = None
        self._stored: Callable[[], PieceBatch] | None = None
        self._steps: Iterator[PieceBatch | SharedMaxima] = iter(())
        self._maxima: SharedMaxima | None = None
        self._comparer: SpanComparer | None = None
        self._spool: Spool | None = None
        self._changes: ChangeSet | None = None
        self.checkpoint_files: dict[str, HostItem] = {}

    @property
    def last_table(self) -> Table | None:
        """That of the owner's version, while this rank holds a lease."""
        return None if self._lease is None or self._lease.weights is None else self._lease.weights.table

    def align(self, request: Align) -> bool:
        return not self._is_leader or self._session.ask(request, bool)

    def offer_kept(self, version: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
        """Takes a seal and its table. Returns its segments on this host's disk, and those in its owner's folder."""
        if not self._is_leader:
            return b"", b""
        seal, table = version
        self._kept = KeptSegments(
            self._session.home, self._root_key, open_seal(seal, self._root_key), Table.from_compressed(table)
        )
        return SegmentSet.of(self._kept.present).bitmap, SegmentSet.of(self._kept.in_own_folder).bitmap

    def take_kept(self, bitmap: bytes) -> None:
        """Makes these segments of the kept version the weights that this rank brings."""
        self._stored = list
        if self._kept is not None:
            is_read = SegmentSet(bitmap).mask(len(self._kept.table.segments))
            self._stored = partial(pieces_of, self._kept, is_read, self._ranks.is_first)

    def can_read_again(self, _: None) -> bool:
        from p2psync.tensors.capturing.live_weights import can_be_read_again

        return self._is_from_disk or can_be_read_again(self._weights)

    def forget_orders(self, _: None) -> None:
        self._orders_by_piece = {}

    def lock(self, has_parent: bool) -> bool:
        """Keeps the owner's weights still until the version is submitted. Returns whether it has all of its share."""
        if not self._is_leader:
            return True
        has_all = not has_parent or nodes.wait_for_baseline(self._session)
        self._lease = self._leases.enter_context(self._session.lease("publish"))
        return has_all

    def unlock(self, _: None) -> None:
        self._lease = None
        self._leases.close()

    def start_reading(self, reading: ReadingOrder) -> None:
        self._has_parent = reading.has_parent
        self._pieces: list[HeldRegion] = []
        self._ties: dict[str, str] = {}
        self._fingerprints = bytearray()
        self._empty_pieces = 0
        self._maxima = None
        self._comparer = None
        self._steps = self._own_steps(reading.config)
        if reading.purpose == "survey":
            return
        if not self._is_leader:
            self._lease = self._leases.enter_context(self._session.lease("compare"))
        if not reading.are_copies_current:
            self._copies.clear()
        threads = self._builder.threads
        self._baseline.begin(reading.are_copies_current, threads)
        own_bytes = 0 if self._listing is None else sum(piece.size for piece in self._listing.pieces)
        budget = memory_budget(own_bytes, self._settings.options.weights_on_disk)
        reserve = partial(_reserve_spill, weakref.proxy(self)) if self._is_leader else None
        self._spool = Spool(self._session.home.scratch, budget, self._spent, reserve)
        self._spent = None
        copies = None if self._is_from_disk else self._copies
        self._comparer = SpanComparer(self._spool, self._owner, self._owners_copy(), copies, self._baseline, threads)

    def advance(self, maxima: bytes) -> tuple[MaximaStop | None, ReadingEnd | None]:
        """Goes on through the weights, with the answer to its last stop, until the next stop or their end."""
        if self._maxima is not None:
            self._maxima.take(np.frombuffer(maxima, np.int32))
            self._maxima = None
        for step in self._steps:
            if isinstance(step, SharedMaxima):
                self._maxima = step
                return MaximaStop(list(step.layers), step.blocks.tobytes(), step.maxima.tobytes()), None
            self.take_batch(step)
        plan = None if self._is_from_disk else self._builder.quantisation
        return None, ReadingEnd(None if plan is None else plan.notes())

    def take_batch(self, batch: PieceBatch) -> None:
        numbered = []
        for item in batch:
            if isinstance(item, TieItem):
                self._ties[item.alias] = item.name
            elif self._is_worth_listing(item.held):
                numbered.append((len(self._pieces), item, self._orders_by_piece.get(item.held)))
                self._pieces.append(item.held)
        self._fingerprints += bytes(FINGERPRINT_BYTES * len(numbered))
        if self._comparer is None:
            return
        doubtful = [(number, piece) for number, piece, orders in numbered if orders is None or orders.is_replica]
        for (number, _), found in zip(doubtful, fingerprints([piece for _, piece in doubtful]), strict=True):
            self._fingerprints[FINGERPRINT_BYTES * number : FINGERPRINT_BYTES * (number + 1)] = found
        self._comparer.add(numbered)

    def tell_findings(self, wants_listing: bool) -> Findings:
        self._found = Listing(self._pieces, self._ties)
        if len(set(self._pieces)) < len(self._pieces):
            repeated = next(it for it, count in Counter(self._pieces).items() if count > 1)
            raise UsageError(f"{repeated.entry.name!r} was given twice")
        nonfinite: list[str] = []
        fp32_lanes_changed = 0
        if self._comparer is not None:
            self._baseline.end()
            nonfinite, fp32_lanes_changed = self._comparer.findings()
        listing = self._found if wants_listing or self._found != self._listing else None
        return Findings(listing, bytes(self._fingerprints), nonfinite, fp32_lanes_changed)

    def is_covered(self, pieces: list[PieceOrders]) -> str | None:
        """Returns a tensor of which these orders ask for more than this rank has compared, if there is one."""
        for held, orders in zip(self._pieces, pieces, strict=True):
            earlier = self._orders_by_piece.get(held)
            if earlier is not None and (earlier.portions != orders.portions or orders.is_replica > earlier.is_replica):
                return held.entry.name
        return None

    def take_orders(self, orders: Orders) -> None:
        """Follows a new assignment, for the listing that this rank last told."""
        self._session.forget_mapping()  # the owner may free that memory for its new share
        self._listing = self._found
        self._orders = orders
        self._orders_by_piece = dict(zip(self._found.pieces, orders.pieces, strict=True))
        if orders.share is not None:
            self._table = Table.from_compressed(orders.table)
            self._session.ask(Own(orders.share), NoneType)

    def route(self, _: None) -> int:
        """Exchanges the changes with the other ranks. Returns how many segments of this rank's owner have changed."""
        assert self._spool is not None and self._comparer is not None
        spans = self._comparer.spans
        found = self._spool.so_far()
        own = OwnerChanges(self._spool, self._table, self._owners_copy()) if self._is_leader else None
        Router(self._ranks, spans, self._orders.pieces, found).exchange(self._orders.routes, self._leaders, own)
        self._copies.update([span for span in spans if span.is_private], found)
        self._spent = self._spool if self._spool.is_in_memory else None
        if own is None:
            self.unlock(None)
            return 0
        self._changes = own.finish()
        return len(self._changes.slots)

    def submit(self, order: EncodingOrder) -> None:
        if self._lease is None or self._changes is None:
            return
        last = self.last_table
        is_same_table = last is not None and last.digest == self._table.digest
        table = b"" if is_same_table else self._table.compressed
        request = Submit(table, self._changes.encode_slots(), None, self._builder.codec, order)
        self._lease.connection.call(request, Position, [self._changes.file])
        self._published.position = order.header.position
        if not is_same_table:
            release_freed_memory()

    def reserve_spill(self, file: RawFile, size: int) -> None:
        if self._lease is not None:
            self._lease.connection.call(NeedRoom(0, size), NoneType, [file])

    @property
    def _is_from_disk(self) -> bool:
        return self._stored is not None or isinstance(self._weights, str | os.PathLike)

    def _owners_copy(self) -> OwnersCopy:
        lease = self._lease
        if lease is None or lease.weights is None or not self._has_parent:
            return OwnersCopy(None, np.zeros(0, np.bool_))
        return OwnersCopy(lease.weights, lease.present.mask(len(lease.weights.table.segments)))

    def _is_worth_listing(self, held: HeldRegion) -> bool:
        self._empty_pieces += not held.size
        return bool(held.size or not held.entry.size or self._is_leader or self._empty_pieces <= _MOST_EMPTY_PIECES)

    def _own_steps(self, config: bytes | None) -> Iterator[PieceBatch | SharedMaxima]:
        if self._stored is None and self._is_from_disk:
            self._stored = self._open_checkpoint(config)
        if self._stored is not None:
            yield self._stored()
            return
        for step in self._builder.own_batches(self._weights, is_baseline_current=False, has_node=False)(config):
            yield step if isinstance(step, SharedMaxima) else pieces_in(step)

    def _open_checkpoint(self, config: bytes | None) -> Callable[[], PieceBatch]:
        """Each host that has the checkpoint reads its own owner's share. The first rank reads the rest."""
        is_first = self._ranks.is_first
        if not is_first and not (self._is_leader and os.path.exists(self._weights)):
            return list
        try:
            source = self._builder.open_checkpoint(self._weights, {} if config is None else {CONFIG: config})
        except CheckpointError:
            if is_first:
                raise
            return list  # a host with a disk of its own may have that folder for other files
        self.checkpoint_files = {
            name: HostItem(entry, partial(read_range, source, entry)) for name, entry in source.table.files.items()
        }
        is_read = np.ones(len(source.table.segments), np.bool_)
        is_read[source.table.tensor_segments :] = is_first
        return partial(pieces_of, source, is_read, is_first)


def _reserve_spill(participant: Participant, file: RawFile, size: int) -> None:
    """Not a bound method: a cycle would keep the spool's file open until the next collection."""
    participant.reserve_spill(file, size)
