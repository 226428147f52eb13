"""`publish`: starting a trainer's node or finding one that runs, and giving it checkpoints."""

import logging
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from p2psync.cli.handlers.publish_loop import keep_serving, publish_one
from p2psync.cli.handlers.running_node import check_same_node, check_signing_key, options_to_submit_with
from p2psync.cli.signals import exit_on_signals, until_stopped
from p2psync.cli.ui.narration import Narrator, announce
from p2psync.cli.ui.output import say
from p2psync.cli.watch.watcher import Watcher
from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.client.publisher import Publisher
from p2psync.codec.choice import CodecSetting
from p2psync.errors import UsageError
from p2psync.ipc.connection import ask_status, status_if_running
from p2psync.options.node_settings import FLAGS, NodeOptions
from p2psync.store.home.home import Home
from p2psync.store.home.keys import key_in
from p2psync.tensors.quantising.formats import QuantizeName

_LINGER_SECONDS = 5.0  # `docker stop` kills after 10


class VersionForm(NamedTuple):
    """The flags that say what each version is made into. They are the `Publisher`'s arguments of the same names."""

    dtype: str | None = None
    keep_dtype: Sequence[str] = ()
    quantize: QuantizeName | None = None
    files: Path | None = None
    codec: CodecSetting = "auto"


_AS_IT_IS = VersionForm()


def run_publish(
    checkpoints: list[str],
    path: Path,
    watch: Path | None,
    form: VersionForm,
    options: NodeOptions,
    invite: str | None,
    key: Path | None,
    takeover: bool,
    typed: Collection[str],
) -> None:
    home = Home(path)
    # A script may take the success of a submission to mean that its checkpoints are published.
    exit_on_signals(is_success=watch is not None or status_if_running(home) is None)
    paths = [locate(checkpoint) for checkpoint in checkpoints]
    with warnings.catch_warnings(action="ignore"):  # they come again when each is published
        for checkpoint in paths:
            open_checkpoint(checkpoint)  # so that a fault in the last is found before the first is published
    watcher = None if watch is None else Watcher(watch, home)
    if not (paths or watcher or takeover or key or key_in(home)):
        raise UsageError("there is nothing to publish: name a checkpoint, or a folder to --watch")
    running = status_if_running(home)
    if running is not None:
        if takeover or not (paths or watcher):
            raise home.in_use()
        options = options_to_submit_with(home, running, options, typed)
        if key is not None:
            check_signing_key(home, key)
            key = None
    is_endless = watcher is not None or running is None
    with (
        until_stopped(is_success=is_endless),
        open_publisher(path, options, form, invite, key, takeover) as publisher,
    ):
        narrator = Narrator(publisher.version)
        if running is not None:
            check_same_node(home, running)
        else:
            announce(ask_status(home))
            say(f"Workers join with the invite in {home / 'invite'}", "invite", path=str(home / "invite"))
        for checkpoint in paths:
            publish_one(publisher, checkpoint)
            narrator.tell(ask_status(home))
        if is_endless:
            say("Serving until stopped")
            keep_serving(publisher, home, watcher, narrator)


def open_publisher(
    path: Path,
    options: NodeOptions,
    form: VersionForm = _AS_IT_IS,
    invite: str | None = None,
    key: Path | None = None,
    takeover: bool = False,
) -> Publisher:
    """Starts a trainer's node in the home, or attaches to the one that runs there."""
    # The client's own warnings only: submitting is meant, and the node tells the rest.
    logging.getLogger("p2psync").addFilter(lambda record: record.levelno >= logging.ERROR)
    return Publisher(
        path,
        invite=invite,
        key=key,
        takeover=takeover,
        linger=_LINGER_SECONDS,
        **form._asdict(),
        **{name: getattr(options, name) for name in FLAGS},
    )
