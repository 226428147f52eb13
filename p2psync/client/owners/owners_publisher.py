"""Publishing from the ranks of a job that has a node for each host or rank."""

from collections.abc import Callable
from typing import Any

from p2psync.client.distributed.ranks import Ranks
from p2psync.client.owners.coordinator import Coordinator
from p2psync.client.owners.nodes import NodePer
from p2psync.client.owners.participant import Participant
from p2psync.client.owners.questions import handlers_of
from p2psync.client.publishing.local_publisher import LocalPublisher, Publication
from p2psync.client.publishing.rank_publisher import RankPublisher
from p2psync.client.publishing.version_builder import Submitted, VersionBuilder
from p2psync.protocol.records import Position
from p2psync.store.home.home import Home


class OwnersPublisher(RankPublisher):
    """A `RankPublisher` whose first rank's node only signs. Each rank has a `Participant`, and the first leads them."""

    def __init__(
        self,
        home: Home,
        ranks: Ranks,
        builder: VersionBuilder,
        configure: Callable[[], object],
        start: Callable[[], LocalPublisher],
        node_per: NodePer,
        participant: Participant,
    ) -> None:
        self._participant = participant
        self._node_per = node_per
        self._handlers = handlers_of(participant)
        try:
            super().__init__(home, ranks, builder, configure, start, self._handlers)
        except BaseException:
            participant.close()
            raise

    def publish(self, publication: Publication) -> Submitted:
        name = "publish with a checkpoint" if publication.is_checkpoint else "publish"
        return self._with_owners(name, publication.weights, lambda: self._coordinator.publish(publication))

    def rollback(self, version: int | Position) -> Submitted:
        return self._with_owners("rollback", None, lambda: self._coordinator.rollback(version))

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._participant.close()

    def _after_start(self, local: LocalPublisher) -> None:
        self._participant.close_signer = local.close
        self._coordinator = Coordinator(self._ranks, self._participant, local, self._builder, self._node_per)

    def _with_owners(self, name: str, weights: Any, submit: Callable[[], Submitted]) -> Submitted:
        self._participant.begin(weights)
        try:
            return self._submit_together(name, submit, self._handlers)
        finally:
            self._participant.end()
