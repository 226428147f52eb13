"""Publishing from the process that has the trainer's node."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from p2psync.checkpoint.reader import file_entry
from p2psync.checkpoint.trainer_layouts import step_of
from p2psync.client.arguments import check_count
from p2psync.client.local.session import Session
from p2psync.client.publishing.flush_and_linger import LastPublished, close_trainer
from p2psync.client.publishing.node_casting import casting_as_the_node, share_casting
from p2psync.client.publishing.version_builder import GatherItems, Submitted, VersionBuilder, whole_items
from p2psync.client.publishing.wait_for_workers import WaitGoal, wait_for_workers
from p2psync.client.rollouts.job_client import JobSubmitter, result_of
from p2psync.client.rollouts.prompts import PromptSet
from p2psync.codec.table import Table
from p2psync.ipc.connection import scheduler_line
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import Purpose
from p2psync.ipc.status import NodeStatus
from p2psync.options.invite_files import read_invite
from p2psync.options.node_settings import Settings
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Rollout
from p2psync.store.disk.kept_versions import open_kept
from p2psync.store.home.home import Home

logger = logging.getLogger("p2psync")


class Publication(NamedTuple):
    """What one call of `publish` was given. Nothing in it has been checked yet."""

    weights: Any
    files: Mapping[str, bytes]
    step: int | None
    skips_unchanged: bool  # make no version if the node holds these very bits

    @property
    def is_checkpoint(self) -> bool:
        return isinstance(self.weights, str | os.PathLike)

    def checked_step(self) -> int | None:
        """Return the version's step, after the checks that come before any weight is read."""
        step = None if self.step is None else check_count("step", self.step)
        Table(file_entry(*file) for file in self.files.items())  # which refuses too many
        return step_of(Path(self.weights)) if step is None and self.is_checkpoint else step


class LocalPublisher:
    """Does the work of a `Publisher` in one process, and knows nothing of ranks.

    It owns the session with the trainer's node, which it closes when it is closed or dropped, or when Python exits.
    `Publisher` calls it directly, or on the first rank through a `RankPublisher`.
    """

    def __init__(self, home: Home, settings: Settings, builder: VersionBuilder, linger: float) -> None:
        """Start the trainer's node, or attach to the one that runs in `home`."""
        self._home = home
        self._builder = builder
        self._jobs = JobSubmitter(home, partial(scheduler_line, home))
        self._last_published = LastPublished()
        self.session = Session(home, settings)
        self._close = weakref.finalize(self, close_trainer, self.session, self._last_published, linger)
        self._close_jobs = weakref.finalize(self, self._jobs.close)
        status = self.session.status()
        if status.role != "trainer":
            raise home.cannot_publish()
        if status.failure is not None and status.failure.bars_the_trainer:
            self.session.close()
            raise status.failure.as_error()
        if not self.session.started_node:
            logger.warning("a trainer's node already runs in %s; this publisher's versions join its own", home)
        self.first_status = status
        self.position = status.position  # of the last version that this client published, or else of the home's

    @property
    def version(self) -> int:
        return 0 if self.position is None else self.position.version

    @property
    def invite(self) -> str:
        return read_invite(self._home / "invite").encode()

    def status(self) -> NodeStatus:
        return self.session.status()

    def share_casting(self) -> None:
        """Tell the node that `dtype`, `keep_dtype` or `quantize` has changed."""
        share_casting(self.session, self._builder)

    def publish(self, publication: Publication, gather: GatherItems = whole_items) -> Submitted:
        """Submit the weights as the next version. `gather` supplies the items of a live model."""
        files = publication.files

        def submit(lease: Lease) -> Submitted:
            step = publication.checked_step()
            with self._casting_for(publication):
                return self._builder.submit(lease, publication.weights, files, step, gather)

        return self._with_lease("publish_if_changed" if publication.skips_unchanged else "publish", submit)

    def rollback(self, version: int | Position) -> Submitted:
        def submit(lease: Lease) -> Submitted:
            wanted = version if isinstance(version, Position) else check_count("version", version)
            return self._builder.submit_kept(lease, open_kept(self._home, wanted))

        return self._with_lease("publish", submit)

    def warn_if_unsealed(self, held: Position) -> None:
        if self.position is not None and held < self.position:
            logger.warning("%s", self.status().problem or f"version {self.version} was never sealed")

    def note_published(self, position: Position) -> None:
        self.position = position
        self._last_published.position = position

    def wait(self, version: int | None, goal: WaitGoal, timeout: float | None) -> int:
        wanted = self.version if version is None else check_count("version", version)
        return wait_for_workers(self.session, wanted, goal, timeout)

    def submit(self, asked: PromptSet) -> Future[list[Rollout]]:
        self.session.check_open()
        return self._jobs.submit(asked.request, asked.terms(self.position))

    def generate(self, read_prompts: Callable[[], PromptSet]) -> list[Rollout]:
        """`read_prompts` checks the caller's arguments. It is a function so that ranks can run it in step."""
        return result_of(self.submit(read_prompts()))

    def close(self) -> None:
        """Only the first call acts, so that a second cannot stop the node while the first waits for the seal."""
        self._close_jobs()
        self._close()

    def _casting_for(self, publication: Publication) -> AbstractContextManager[None]:
        if publication.is_checkpoint:
            return casting_as_the_node(self.session, self._builder)
        return nullcontext()

    def _with_lease(self, purpose: Purpose, submit: Callable[[Lease], Submitted]) -> Submitted:
        with self.session.lease(purpose) as lease:
            self.warn_if_unsealed(lease.position)
            submitted = submit(lease)
            self.note_published(submitted.position)
        return submitted
