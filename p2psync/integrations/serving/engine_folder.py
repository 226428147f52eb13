"""The folder in a home where `serve` writes the checkpoints that an engine loads."""

import shutil
from contextlib import suppress
from pathlib import Path
from types import NoneType

from p2psync.checkpoint.writer import write_checkpoint
from p2psync.client.local.checked_weights import CheckedWeights
from p2psync.codec.pool import available_threads
from p2psync.ipc.connection import NodeSilentError, ask, deadline_for
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import Suspect
from p2psync.store.home.home import Home


def engine_folder(home: Home) -> Path:
    """Returns the folder for what an engine reads from disk. All of it can be written again from the node."""
    return home.path.absolute() / "engine"


def write_model(home: Home, lease: Lease, name: str = "model") -> Path:
    """Writes the lease's version as a checkpoint, and returns its folder.

    It replaces the last checkpoint of that name, which nobody may be loading. If the node's memory is damaged, no
    checkpoint appears, and it raises `NotReadyError`.
    """

    def report_damage() -> None:
        with suppress(NodeSilentError):  # the node also scrubs by itself
            ask(home, Suspect(), NoneType, deadline_for(0))

    assert lease.weights is not None
    path = engine_folder(home) / name
    shutil.rmtree(path, ignore_errors=True)
    write_checkpoint(path, CheckedWeights(lease.weights, lease.checksums, report_damage), available_threads())
    return path


def remove_models(home: Home) -> None:
    """Removes the engine folder. Call it before the first `write_model` too, for what a killed run has left."""
    shutil.rmtree(engine_folder(home), ignore_errors=True)
