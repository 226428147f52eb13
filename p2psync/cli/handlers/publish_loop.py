"""What `publish` and `rollback` do while their node runs: narrating, and publishing what `--watch` finds."""

import time
import warnings
from pathlib import Path

from p2psync.cli.ui.narration import Narrator
from p2psync.cli.ui.output import bar, complain
from p2psync.cli.watch.watcher import Watcher
from p2psync.client.publisher import Publisher
from p2psync.errors import CheckpointError, NodeError, NoRoomError
from p2psync.ipc.connection import NodeGoneError, ask_status
from p2psync.store.home.home import Home
from p2psync.throttling import Backoff

_FIRST_RETRY_SECONDS = 5.0
_LAST_RETRY_SECONDS = 300.0


def publish_one(publisher: Publisher, checkpoint: Path) -> None:
    with bar(f"Publishing {checkpoint}"), warnings.catch_warnings(record=True) as caught:
        publisher.wait(publisher.publish(checkpoint), nodes=0)
    for warning in caught:
        complain(str(warning.message).replace("dtype='bfloat16'", "--dtype bfloat16"))


def keep_serving(publisher: Publisher, home: Home, watcher: Watcher | None, narrator: Narrator) -> None:
    """Runs until stopped, or until the node may no longer publish. Other failures of a publish are tried again."""
    serial = -1
    retry_at = 0.0
    backoff = Backoff(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
    while True:
        status = ask_status(home, serial)
        if status.failure is not None and status.failure.bars_the_trainer:
            raise status.failure.as_error()
        narrator.tell(status)
        serial = status.serial
        if watcher is not None and time.monotonic() >= retry_at:
            try:
                _publish_next(publisher, watcher, status.version)
                backoff.reset()
            except NodeGoneError:
                raise
            except (NodeError, OSError) as error:  # such as a full disk, while the workers still need what is there
                if isinstance(error, NoRoomError) and not status.version:
                    raise
                pause = backoff.fail()
                complain(f"{error}; trying again in {pause:g} s")
                retry_at = time.monotonic() + pause


def _publish_next(publisher: Publisher, watcher: Watcher, version: int) -> None:
    checkpoint = watcher.next_ready(version)
    if checkpoint is None:
        return
    try:
        publish_one(publisher, checkpoint)
    except CheckpointError as error:
        watcher.mark_failed(checkpoint, error)
    else:
        watcher.mark_done(checkpoint, publisher.version)
