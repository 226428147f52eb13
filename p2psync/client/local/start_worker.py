"""Starting the node of a worker or a relay, or attaching to it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from p2psync.checkpoint.trainer_layouts import is_dcp, model_folder
from p2psync.checkpoint.writer import write_checkpoint
from p2psync.client.checkpoints import PathLike, locate, needs_torch, open_checkpoint
from p2psync.client.local.session import Session
from p2psync.client.published_checkpoint import open_as_published
from p2psync.codec.table import Source
from p2psync.errors import HomeError
from p2psync.ipc.connection import deadline_for
from p2psync.options.invite_files import read_invite
from p2psync.options.node_settings import NodeOptions, Settings
from p2psync.store.home.home import Home

if TYPE_CHECKING:
    from p2psync.tensors.views import Model


def join(
    invite: PathLike | None,
    home: PathLike,
    options: NodeOptions,
    base: "PathLike | Model | None" = None,
    may_attach: bool = True,
    is_relay: bool = False,
    is_shared: bool = False,
    has_engine: bool = False,
    timeout: float | None = None,
    holds_weights: bool = True,
    only: tuple[str, ...] | None = None,
) -> Session:
    """Return a session with the home's node. `timeout` bounds the wait for the answer of one that already runs."""
    decoded = read_invite(invite)
    place = Home(home)
    with _as_safetensors(base, place) as base_path:
        settings = Settings(
            str(place), decoded.encode(), options, base_path, is_relay, holds_weights, has_engine=has_engine, only=only
        )
        session = Session(place, settings, may_attach, is_shared, deadline_for(timeout))
    if session.status().role == "relay" and not is_relay:
        raise HomeError(f"a relay runs in {place}, and holds no weights to read: use another home")
    return session


@contextmanager
def _as_safetensors(base: "PathLike | Model | None", home: Home) -> Iterator[str | None]:
    """Yield the path of the base as safetensors, which is all that the node reads.

    The node keeps the files open, so a converted copy need only last until it has started.
    """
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
        if is_dcp(model_folder(path)):
            source = open_as_published(path, None, None, (), None).source
    else:
        from p2psync.tensors.huggingface.saved_names import saved_tensors
        from p2psync.tensors.tensor_source import TensorSource
        from p2psync.tensors.wrappers import with_plain_names

        source = TensorSource(with_plain_names(base) if isinstance(base, Mapping) else saved_tensors(base))
    with home.lend_folder() as folder:
        write_checkpoint(folder / "base", source)
        yield str(folder / "base")
