"""`rollback`: publishing a kept version as the next one."""

from collections.abc import Collection
from pathlib import Path

from p2psync.cli.handlers.export import name_version, read_version
from p2psync.cli.handlers.publish import open_publisher
from p2psync.cli.handlers.publish_loop import keep_serving
from p2psync.cli.handlers.running_node import check_same_node, options_to_submit_with
from p2psync.cli.signals import until_stopped
from p2psync.cli.ui.narration import Narrator, announce
from p2psync.cli.ui.output import bar, say
from p2psync.errors import HomeError
from p2psync.ipc.connection import ask_status, status_if_running
from p2psync.options.node_settings import NodeOptions
from p2psync.store.disk.kept_versions import open_kept, root_key_of
from p2psync.store.home.home import Home
from p2psync.store.home.keys import key_in


def run_rollback(version: str, path: Path, key: Path | None, options: NodeOptions, typed: Collection[str]) -> None:
    home = Home(path)
    wanted = read_version(version)
    root_key_of(home)  # or a folder that is no home would be called a follower's
    running = status_if_running(home)
    is_trainer = bool(key or key_in(home)) if running is None else running.role == "trainer"
    if not is_trainer:
        raise HomeError(
            f"{home} is not a trainer's home, and only a trainer can roll back: use its home, "
            "or 'p2psync export' the version here and publish it there"
        )
    seal = open_kept(home, wanted).seal
    if running is not None:
        options = options_to_submit_with(home, running, options, typed)
        key = None
    with open_publisher(path, options, key=key) as publisher:
        narrator = Narrator(publisher.version)
        if running is None:
            announce(ask_status(home))
        else:
            check_same_node(home, running)
        with bar(f"Rolling back to {name_version(seal)}"):
            published = publisher.rollback(seal.position)
            publisher.wait(published, nodes=0)
        narrator.tell(ask_status(home))
        say(f"Version {published} has the weights of {name_version(seal)}, until the trainer publishes again")
        if running is None:
            with until_stopped():
                say("No node ran in this home, so this one serves until stopped")
                keep_serving(publisher, home, None, narrator)
