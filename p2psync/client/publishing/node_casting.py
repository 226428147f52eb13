"""The `dtype` and `keep_dtype` of whoever started a trainer's node, which hold for checkpoints that others hand it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import NoneType

from p2psync.client.local.session import Session
from p2psync.client.publishing.version_builder import VersionBuilder
from p2psync.errors import NodeError
from p2psync.ipc.connection import ANSWER_SECONDS, NodeSilentError, deadline_for
from p2psync.ipc.requests import Casting, GetCasting, SetCasting


def casting_of(submitter: VersionBuilder) -> Casting:
    return Casting(None if submitter.dtype is None else str(submitter.dtype), tuple(submitter.keep_dtype))


def share_casting(session: Session, submitter: VersionBuilder) -> None:
    """After a change, with the node that this client started. The next call says so if the node is gone."""
    if session.started_node and session.is_open:
        with suppress(NodeError, NodeSilentError):
            session.ask(SetCasting(casting_of(submitter)), NoneType, deadline_for(ANSWER_SECONDS))


@contextmanager
def casting_as_the_node(session: Session, submitter: VersionBuilder) -> Iterator[None]:
    """In another client's node, what this client leaves unsaid is as that one has it."""
    if session.started_node:
        yield
        return
    own_dtype = submitter.dtype
    own_kept = list(submitter.keep_dtype)
    node = session.ask(GetCasting(), Casting)
    submitter.dtype = own_dtype or node.dtype
    submitter.keep_dtype[:] = own_kept or node.keep_dtype
    try:
        yield
    finally:
        submitter.dtype = own_dtype
        submitter.keep_dtype[:] = own_kept
