"""The first rank's side of publishing through owners."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import NoneType
from typing import NamedTuple

import numpy as np

from p2psync.client.arguments import check_count
from p2psync.client.distributed.ranks import Ranks
from p2psync.client.owners.assignment import NO_OWNER, Assignment, owners_before, standing_owners
from p2psync.client.owners.listings import JoinedListings
from p2psync.client.owners.nodes import NodePer, leaders_of, owners_of_ranks
from p2psync.client.owners.participant import Findings, Founding, Orders, Participant, ReadingOrder
from p2psync.client.owners.pieces import whole_piece
from p2psync.client.owners.questions import Questions
from p2psync.client.owners.shared_maxima import MaximaBoard, MaximaStop
from p2psync.client.publishing.local_publisher import LocalPublisher, Publication
from p2psync.client.publishing.version_builder import Submitted, VersionBuilder
from p2psync.codec.dtypes import Array
from p2psync.codec.manifest import Manifest
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.table import Table
from p2psync.errors import NotKeptError, UsageError
from p2psync.ipc.connection import NodeConnection
from p2psync.ipc.requests import Align, Announce, Confirm, EncodingOrder, GetOptions, GetSignerInfo, Sign, SignerInfo
from p2psync.options.node_settings import NodeOptions
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING, Position, Seal, open_seal
from p2psync.store.disk.kept_versions import open_kept
from p2psync.tensors.capturing.items import HostItem
from p2psync.tensors.capturing.version_checks import check_version, configs_among
from p2psync.tensors.huggingface.config_json import CONFIG

_FP32_BYTES = 4


class _WeightsFrom(NamedTuple):
    """Where one version's weights come from."""

    kind: str
    step: int | None
    config: bytes | None = None
    files: Callable[[], list[HostItem]] = list  # that the first rank adds once all ranks have read their weights
    owners: Callable[[Table], Array] | None = None  # for weights that are read from disk
    skips_unchanged: bool = False


class _Turn(NamedTuple):
    """The signer's write lock, and the version that it holds."""

    connection: NodeConnection
    parent: Seal | None


class Coordinator:
    """Leads the ranks through each version, and gives it to the signer. `RankPublisher` has one on the first rank.

    1. It takes its turn at the signer, and has every owner move to the version that the signer holds.
    2. Each rank compares its pieces, as the standing `Assignment` orders. If there is none, the ranks first list them.
    3. If a rank has brought other pieces than before, it assigns them.
    4. The ranks send each other the changes that belong to other owners.
    5. The signer reserves a position, and each owner is given its changes. The nodes do the rest between themselves.
    """

    def __init__(
        self, ranks: Ranks, own: Participant, local: LocalPublisher, builder: VersionBuilder, node_per: NodePer
    ) -> None:
        """Starts the owners."""
        self._members = ranks.members
        self._own = own
        self._local = local
        self._builder = builder
        self._questions = Questions(ranks, own)
        self._root_key = Invite.decode(local.invite).root_key
        self._assignment: Assignment | None = None
        self._assigned_for = ""  # the kind of source that the ranks have orders for
        self._copies_at: Position | None = None  # the version that the ranks' private copies hold
        self._owner_of_rank = owners_of_ranks(self._questions.ask_all(Participant.tell_host, None), node_per)
        self._leaders = leaders_of(self._owner_of_rank)
        signer = local.session.ask(GetSignerInfo(with_manifest=False), SignerInfo)
        options = local.session.ask(GetOptions(), NodeOptions)
        founding = Founding(self._owner_of_rank, local.invite, local.first_status.id, signer.addresses, options)
        self._owners = tuple(filter(None, self._questions.ask_all(Participant.start_owner, founding)))
        self._questions.ask_all(Participant.attach, None)
        self._align(signer.seal)  # so that they serve the last version at once

    def publish(self, publication: Publication) -> Submitted:
        step = publication.checked_step()
        files = publication.files
        source = _WeightsFrom("live", step, files.get(CONFIG), skips_unchanged=publication.skips_unchanged)
        if publication.is_checkpoint:
            source = source._replace(
                kind="checkpoint",
                files=lambda: list(self._builder.added_files(files, self._own.checkpoint_files)),
                owners=lambda table: standing_owners(table, owners_before(table, self._assignment), len(self._owners)),
            )
        else:
            self._builder.check_live_files(files)
            source = source._replace(files=lambda: list(self._builder.live_files(publication.weights, files)))
        with self._turn() as turn:
            position, table, findings = self._make_version(turn, source)
        nonfinite = sorted({name for found in findings for name in found.nonfinite})
        fp32_share = _FP32_BYTES * sum(found.fp32_lanes_changed for found in findings) / max(table.size, 1)
        return Submitted(position, self._builder.warnings_for(position, table, nonfinite, fp32_share))

    def rollback(self, version: int | Position) -> Submitted:
        wanted = version if isinstance(version, Position) else check_count("version", version)
        with self._turn() as turn:
            kept = open_kept(self._local.session.home, wanted, may_be_partial=True)
            owners = self._share_out_kept(kept.seal, kept.table)
            self._assigned_for = ""
            position, _, _ = self._make_version(turn, _WeightsFrom("kept", kept.seal.step, owners=lambda _: owners))
        return Submitted(position, [])

    @contextmanager
    def _turn(self) -> Iterator[_Turn]:
        with self._local.session.connect() as connection:
            raw, _ = connection.call(Sign(), bytes)
            parent = open_seal(raw, self._root_key) if raw else None
            self._local.warn_if_unsealed(NOTHING if parent is None else parent.position)
            self._align(raw)
            yield _Turn(connection, parent)

    def _align(self, seal: bytes) -> None:
        if not seal:
            return
        answers = self._questions.ask_all(Participant.align, Align(seal, b""))
        if behind := [rank for rank, is_aligned in enumerate(answers) if not is_aligned]:
            signer = self._local.session.ask(GetSignerInfo(with_manifest=True), SignerInfo)
            self._questions.ask_some(Participant.align, dict.fromkeys(behind, Align(signer.seal, signer.manifest)))
            self._assigned_for = ""  # so that each is given its share again, and looks for it on its disk

    def _share_out_kept(self, seal: Seal, table: Table) -> Array:
        """Tells each rank which segments of a kept version to read, and returns their owners."""
        count = len(table.segments)
        offers = self._questions.ask_all(Participant.offer_kept, (seal.raw, table.compressed))
        on_disk, in_folder = (
            np.array([SegmentSet(offers[rank][at]).mask(count) for rank in self._leaders]) for at in (0, 1)
        )
        is_lost: Array = on_disk.sum(0) == 0
        if is_lost.any():
            lacking = table.describe_segments(is_lost)
            raise NotKeptError(f"version {seal.position.version} is not kept whole: no host of this job has {lacking}")
        known = owners_before(table, self._assignment)
        known = np.where((known == NO_OWNER) & in_folder.any(0), in_folder.argmax(0), known)
        owners = standing_owners(table, known, len(self._leaders))
        readers = np.where(on_disk[owners, np.arange(count)], owners, on_disk.argmax(0))
        self._questions.ask_each(
            Participant.take_kept, [SegmentSet.of(readers == it).bitmap for it in self._owner_of_rank]
        )
        return owners

    def _make_version(self, turn: _Turn, source: _WeightsFrom) -> tuple[Position, Table, list[Findings]]:
        questions = self._questions
        parent = turn.parent
        is_current = parent is not None and self._copies_at == parent.position
        self._copies_at = None
        can_read_again = all(questions.ask_all(Participant.can_read_again, None))
        findings = self._compare(parent, source, can_read_again, is_current)
        if findings is None:  # the copies on a device now hold the new weights
            findings = self._compare(parent, source, can_read_again, is_current=False)
        assert findings is not None and self._assignment is not None
        assignment = self._assignment
        table = assignment.table
        assignment.joined.check_replicas([found.fingerprints for found in findings])
        before = None if parent is None else self._own.last_table
        is_same_table = before is not None and before.digest == table.digest
        changed = sum(questions.ask_all(Participant.route, None))
        if parent is not None and source.skips_unchanged and is_same_table and not changed:
            position = parent.position
        else:
            announcement = Announce(b"" if is_same_table else table.compressed, source.step, self._owners)
            order, _ = turn.connection.call(announcement, EncodingOrder)
            questions.ask_all(Participant.submit, order)
            turn.connection.call(Confirm(), NoneType)
            position = order.header.position
        self._copies_at = position
        self._local.note_published(position)
        return position, table, findings

    def _compare(
        self, parent: Seal | None, source: _WeightsFrom, can_read_again: bool, is_current: bool
    ) -> list[Findings] | None:
        """Has the ranks compare their weights under an assignment that fits. Returns None if they must do so again."""
        questions = self._questions
        has_parent = parent is not None
        if self._assigned_for != source.kind and can_read_again:
            self._adopt(
                self._assign(*self._read(ReadingOrder("survey", source.config), source), source, has_parent), source
            )
        elif self._assigned_for != source.kind:
            questions.ask_all(Participant.forget_orders, None)
        has_all = all(questions.ask_all(Participant.lock, has_parent))
        findings, files = self._read(ReadingOrder("compare", source.config, has_parent, is_current and has_all), source)
        if self._assigned_for == source.kind and not any(found.listing for found in findings):
            assert self._assignment is not None
            self._check(self._assignment.joined, files, source)
            return findings
        questions.ask_all(Participant.unlock, None)
        assignment = self._assign(findings, files, source, has_parent)
        resharded = next(filter(None, questions.ask_each(Participant.is_covered, assignment.orders)), None)
        self._adopt(assignment, source)
        if resharded is None:
            questions.ask_all(Participant.lock, has_parent)
            return findings
        if not can_read_again:
            raise UsageError(
                f"the ranks hold {resharded!r} differently than before, and were not ready for that: publish again"
            )
        return None

    def _read(self, reading: ReadingOrder, source: _WeightsFrom) -> tuple[list[Findings], list[HostItem]]:
        """Has all ranks go through their weights, and adds the side files."""
        self._questions.ask_all(Participant.start_reading, reading)
        board = MaximaBoard()
        waiting: dict[int, MaximaStop] = {}
        answers = dict.fromkeys(range(len(self._members)), b"")
        notes = []
        while answers:
            for rank, (stop, end) in self._questions.ask_some(Participant.advance, answers).items():
                if stop is not None:
                    board.add(stop)
                    waiting[rank] = stop
                elif end is not None and end.quantising_notes is not None:
                    notes.append(end.quantising_notes)
            ready = [rank for rank, stop in waiting.items() if board.awaited(stop) is None]
            answers = {rank: board.answer(waiting.pop(rank)) for rank in ready}
        for rank, stop in waiting.items():
            raise UsageError(
                f"rank {self._members[rank]} cannot quantise its part of {board.awaited(stop)!r} without the others: "
                "some are missing, or the ranks give their sharded layers in different orders"
            )
        for left_whole, has_quantised in notes:
            if self._builder.quantisation is not None:
                self._builder.quantisation.take_notes(left_whole, has_quantised)
        files = source.files()
        self._own.take_batch(map(whole_piece, files))
        findings = self._questions.ask_all(Participant.tell_findings, self._assigned_for != source.kind)
        return findings, [*files, *self._own.checkpoint_files.values()]

    def _assign(
        self, findings: list[Findings], files: list[HostItem], source: _WeightsFrom, has_parent: bool
    ) -> Assignment:
        before = self._assignment
        known = [] if before is None else before.joined.listings
        listings = [known[rank] if found.listing is None else found.listing for rank, found in enumerate(findings)]
        joined = JoinedListings(listings, self._members, _content_of(CONFIG, files))
        self._check(joined, files, source)
        if source.kind == "live" and has_parent and any(listing.is_empty for listing in listings):
            earlier = before.joined if before is not None and self._assigned_for == source.kind else None
            joined.check_nothing_vanished(self._signers_table(), earlier)
        return Assignment(
            joined, self._owner_of_rank, before, None if source.owners is None else source.owners(joined.table)
        )

    def _check(self, joined: JoinedListings, files: list[HostItem], source: _WeightsFrom) -> None:
        if source.kind != "kept":
            check_version(joined.table.tensors.values(), configs_among(files))

    def _signers_table(self) -> Table:
        signer = self._local.session.ask(GetSignerInfo(with_manifest=True), SignerInfo)
        return Manifest.decode(signer.manifest, open_seal(signer.seal, self._root_key).root).table

    def _adopt(self, assignment: Assignment, source: _WeightsFrom) -> None:
        """Gives each rank its orders, and each owner its share."""
        routes = {
            (rank, it.owner) for rank, own in enumerate(assignment.orders) for piece in own for it in piece.portions
        }
        # Those within a host come first, since all hosts can take them at once.
        ordered = sorted(routes, key=lambda route: (self._owner_of_rank[route[0]] != route[1], route[1], route[0]))
        orders = []
        for rank, pieces in enumerate(assignment.orders):
            own_routes = [(sender, owner) for sender, owner in ordered if rank in (sender, self._leaders[owner])]
            if rank in self._leaders:
                share = assignment.share_of(self._owner_of_rank[rank])
                orders.append(Orders(pieces, own_routes, share, assignment.table.compressed))
            else:
                orders.append(Orders(pieces, own_routes))
        self._assigned_for = ""  # in case only some ranks take them
        self._assignment = assignment
        self._questions.ask_each(Participant.take_orders, orders)
        self._assigned_for = source.kind


def _content_of(name: str, files: list[HostItem]) -> bytes | None:
    item = next((it for it in files if it.entry.name == name), None)
    if item is None:
        return None
    content = np.empty(item.entry.size, np.uint8)
    item.read_into(content)
    return content.tobytes()
