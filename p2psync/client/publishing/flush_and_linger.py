"""`Publisher.close`: stopping a trainer's node without losing the last version."""

import logging
from dataclasses import dataclass
from types import NoneType

from p2psync.client.local.session import Session
from p2psync.errors import NodeError
from p2psync.ipc.connection import NodeGoneError, NodeSilentError, deadline_for
from p2psync.ipc.requests import Flush
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.records import NOTHING, Position

logger = logging.getLogger("p2psync")
mirror_logger = logging.getLogger("p2psync.mirror")

_SILENCE_SECONDS = 15.0  # after which a node is taken to hang


@dataclass
class LastPublished:
    """The last version that `publish` returned, where a finalizer can see it without keeping the publisher alive."""

    position: Position = NOTHING


def close_trainer(session: Session, published: LastPublished, linger: float) -> None:
    """Wait for the pending seal, linger for the neighbours and the mirror, and close the session.

    It also runs when a publisher is dropped or Python exits, so that a script's last version is not lost.
    """
    if not session.is_open:
        session.close()  # in a forked child, this closes the child's copy and leaves the node alone
        return
    has_raised_loss = session.has_lost_node
    try:
        session.resume_node()
        if _status(session).role == "trainer":
            _flush(session)
            failure = _status(session).failure
            if failure is not None and not failure.bars_the_trainer:
                raise failure.as_error()
            if failure is not None:
                logger.warning("%s", failure.message)
            elif session.started_node:
                _linger(session, linger)
    except (NodeGoneError, NodeSilentError) as error:
        if not has_raised_loss and session.seen < published.position:
            raise NodeError(f"version {published.position.version} may be lost, as {error}") from None
    finally:
        session.close()


def _status(session: Session) -> NodeStatus:
    return session.status(deadline=deadline_for(_SILENCE_SECONDS))


def _flush(session: Session) -> None:
    """Wait for the pending seal. A large version takes minutes, so wait for as long as the node answers at all."""
    while True:
        try:
            return session.ask(Flush(), NoneType, deadline_for(0))
        except NodeSilentError:
            _status(session)


def _linger(session: Session, seconds: float) -> None:
    """Wait until the neighbours and the mirror hold the node's version, and warn if the time runs out."""
    for status in session.watch(seconds):
        if status.failure is not None:  # such as a fork, across which the neighbours' numbers mean nothing
            logger.warning("%s", status.failure.message)
            return
        is_alone_so_far = status.version and status.dialling and not status.peers
        has_spread = all(peer.version >= status.version for peer in status.peers)
        if status.has_owners:  # a neighbour may hold the version with only part of what the others need
            has_spread &= all(node.version >= status.version for node in status.nodes if node.holds_weights)
        is_mirrored = status.mirror is None or status.mirror.version >= status.version
        if not is_alone_so_far and has_spread and is_mirrored:
            return
    if status.mirror is not None and not is_mirrored:
        cause = status.mirror.problem or "it was still being written, so give a longer linger"
        mirror_logger.warning(
            "closing after %g s, though the mirror lacks version %d: %s", seconds, status.version, cause
        )
    if seconds and not has_spread:
        logger.warning("closing after %g s, though not every neighbour holds version %d", seconds, status.version)
