"""The `dtype`, `keep_dtype` and `quantize` of whoever started a trainer's node, for checkpoints that others submit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import NoneType
from typing import cast

from p2psync.client.local.session import Session
from p2psync.client.publishing.version_builder import VersionBuilder
from p2psync.errors import NodeError
from p2psync.ipc.connection import ANSWER_SECONDS, NodeSilentError, deadline_for
from p2psync.ipc.requests import Casting, GetCasting, SetCasting
from p2psync.tensors.quantising.formats import QuantizeName


def casting_of(builder: VersionBuilder) -> Casting:
    return Casting(None if builder.dtype is None else str(builder.dtype), tuple(builder.keep_dtype), builder.quantize)


def share_casting(session: Session, builder: VersionBuilder) -> None:
    """Tell the node of a change, if this client started it. If the node is gone, the next call says so."""
    if session.started_node and session.is_open:
        with suppress(NodeError, NodeSilentError):
            session.ask(SetCasting(casting_of(builder)), NoneType, deadline_for(ANSWER_SECONDS))


@contextmanager
def casting_as_the_node(session: Session, builder: VersionBuilder) -> Iterator[None]:
    """Within the block, take from another client's node whatever this client has left unset."""
    if session.started_node:
        yield
        return
    own_dtype = builder.dtype
    own_kept = list(builder.keep_dtype)
    own_format = builder.quantize
    node = session.ask(GetCasting(), Casting)
    try:
        builder.dtype = own_dtype or node.dtype
        builder.keep_dtype[:] = own_kept or node.keep_dtype
        builder.quantize = own_format or cast(QuantizeName | None, node.quantize)
        yield
    finally:
        builder.dtype = own_dtype
        builder.keep_dtype[:] = own_kept
        builder.quantize = own_format
