"""Publishing from all the ranks of a torch.distributed job, of which only the first has a node."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from p2psync.client.distributed.ranks import Handlers, Ranks
from p2psync.client.distributed.scheduler_relay import RelayedLine, SchedulerRelay
from p2psync.client.distributed.shard_changes import ShardSender
from p2psync.client.distributed.shard_copies import ShardCopies
from p2psync.client.distributed.shard_merging import ShardMerger
from p2psync.client.publishing.local_publisher import LocalPublisher, Publication
from p2psync.client.publishing.version_builder import ItemBatches, Submitted, VersionBuilder
from p2psync.client.publishing.wait_for_workers import WaitGoal
from p2psync.client.rollouts.job_client import JobSubmitter
from p2psync.client.rollouts.prompts import PromptSet
from p2psync.client.rollouts.rank_prompts import generate_together
from p2psync.codec.packing import Packed, conform
from p2psync.errors import NodeError, UsageError
from p2psync.ipc.connection import ANSWER_SECONDS, NodeSilentError, deadline_for, scheduler_line
from p2psync.ipc.lease import Lease
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Rollout
from p2psync.store.home.home import Home
from p2psync.tensors.capturing.items import Batches

T = TypeVar("T")

# What the first rank asks the others to do.
_CONFIGURE = "configure"
_READ_PROMPTS = "read_prompts"


class _FirstRankResult(Packed, frozen=True):
    """What the first rank tells the others after each call."""

    result: Any
    position: Position | None
    status: NodeStatus


class RankPublisher:
    """Has the members of a `LocalPublisher`, and makes each call a collective. Every rank's `Publisher` calls one.

    The first rank owns a `LocalPublisher` and does the work. The others send it their shards and prompts, and then
    get its result, or raise its error. Each rank owns the private copies of its shards.
    """

    def __init__(
        self,
        home: Home,
        ranks: Ranks,
        builder: VersionBuilder,
        configure: Callable[[], object],
        start: Callable[[], LocalPublisher],
        handlers: Handlers | None = None,
    ) -> None:
        """Run `configure` on every rank, so that a mistake on one raises on all, and then `start` on the first.

        `configure` returns the rank's `node_per`.
        """
        self._ranks = ranks
        self._builder = builder
        self._copies = ShardCopies(builder.baseline_place)
        self._is_closed = False
        self._local: LocalPublisher | None = None
        self.position: Position | None = None

        def start_on_first_rank() -> str:
            first, *others = ranks.ask_all(_CONFIGURE, object, configure)
            if differing := [rank for rank, other in zip(ranks.members[1:], others, strict=True) if other != first]:
                raise UsageError(f"ranks {ranks.members[0]} and {differing[0]} must be given the same node_per")
            self._local = start()
            self._last_status = self._local.first_status
            self._after_start(self._local)
            return self._local.invite

        self._invite = self._together(
            "Publisher", start_on_first_rank, str, {**(handlers or {}), _CONFIGURE: configure}
        )
        self._relayed_jobs = JobSubmitter(home, lambda: RelayedLine(ranks.open_store()))
        relay = SchedulerRelay(ranks.open_store(), partial(scheduler_line, home)) if ranks.is_first else None
        self._close_relay = weakref.finalize(self, (relay or self._relayed_jobs).close)

    @property
    def invite(self) -> str:
        return self._invite if self._local is None else self._local.invite

    def status(self) -> NodeStatus:
        """A rank without the node has the status from the last call that the ranks made together."""
        self._check_open()
        return self._last_status if self._local is None else self._local.status()

    def share_casting(self) -> None:
        if self._local is not None:
            self._local.share_casting()

    def publish(self, publication: Publication) -> Submitted:
        sender = ShardSender(self._copies, self._builder.threads)
        if self._local is None:
            sender.batches = self._builder.own_batches(publication.weights, is_baseline_current=False, has_node=False)

        def merge_shards(own: Batches, config: bytes | None, lease: Lease, is_baseline_current: bool) -> ItemBatches:
            sender.batches = own
            return ShardMerger(self._ranks, sender, lease).batches(config, is_baseline_current)

        name = "publish with a checkpoint" if publication.is_checkpoint else "publish"
        return self._submit_together(name, lambda: self._first.publish(publication, merge_shards), sender.handlers)

    def rollback(self, version: int | Position) -> Submitted:
        return self._submit_together("rollback", lambda: self._first.rollback(version))

    def wait(self, version: int | None, goal: WaitGoal, timeout: float | None) -> int:
        return self._together("wait", lambda: self._first.wait(version, goal, timeout), int)

    def submit(self, asked: PromptSet) -> Future[list[Rollout]]:
        """Not a collective."""
        self._check_open()
        if self._local is not None:
            return self._local.submit(asked)
        return self._relayed_jobs.submit(asked.request, asked.terms(self.position))

    def generate(self, read_prompts: Callable[[], PromptSet]) -> list[Rollout]:
        """Return the rollouts of this rank's own prompts."""

        def generate(joined: PromptSet) -> list[Rollout]:
            return self._first.generate(lambda: joined)

        def generate_for_all() -> list[list[Rollout]]:
            return generate_together(self._ranks.ask_all(_READ_PROMPTS, PromptSet, read_prompts), generate)

        by_rank = self._together("generate", generate_for_all, list[list[Rollout]], {_READ_PROMPTS: read_prompts})
        return by_rank[self._ranks.rank]

    def close(self) -> None:
        """Not a collective."""
        self._is_closed = True
        self._close_relay()
        self._copies.clear()
        self._ranks.close()
        if self._local is not None:
            self._local.close()

    def _after_start(self, local: LocalPublisher) -> None:
        """Runs on the first rank once it has its node, while the others answer with the constructor's `handlers`."""

    @property
    def _first(self) -> LocalPublisher:
        """For work that `_together` runs, and so only on the first rank."""
        assert self._local is not None
        return self._local

    def _submit_together(
        self, name: str, submit: Callable[[], Submitted], handlers: Handlers | None = None
    ) -> Submitted:
        """Only the first rank gets the warnings, so that a job shows each of them once."""
        warnings: list[Warning] = []

        def submit_on_first_rank() -> Position:
            submitted = submit()
            warnings.extend(submitted.warnings)
            return submitted.position

        return Submitted(self._together(name, submit_on_first_rank, Position, handlers), warnings)

    def _together(self, name: str, work: Callable[[], T], schema: type[T], handlers: Handlers | None = None) -> T:
        """Run `work` on the first rank, while the others answer with `handlers`. All return its result, or raise."""
        self._check_open()

        def lead() -> _FirstRankResult:
            result = work()
            self.position = self._first.position
            with suppress(NodeError, NodeSilentError):  # the work is done all the same, and the next call says so
                self._last_status = self._first.session.status(deadline=deadline_for(ANSWER_SECONDS))
            return _FirstRankResult(result, self.position, self._last_status)

        outcome = self._ranks.call(name, lead, _FirstRankResult, handlers)
        self.position = outcome.position
        self._last_status = outcome.status
        return conform(outcome.result, schema, "the first rank's result")

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("this client is closed")
