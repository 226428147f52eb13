"""`serve`: running a worker's node, and an engine that is kept at its version."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from p2psync.cli.handlers.follow_loop import invite_for
from p2psync.cli.signals import until_stopped
from p2psync.cli.ui.narration import Narrator, announce
from p2psync.cli.ui.output import say
from p2psync.client.local.start_worker import join
from p2psync.client.subscriber import Subscriber
from p2psync.errors import UsageError
from p2psync.integrations.serving.engine import Engine, ServeContext, ShareNeeded
from p2psync.integrations.serving.supervisor import Supervisor
from p2psync.options.node_settings import NodeOptions
from p2psync.store.home.home import Home


def run_serve(
    invite: str | None,
    home: Path,
    base: str | None,
    rollouts: bool,
    make_engine: Callable[[], Engine],
    options: NodeOptions,
) -> None:
    def serve(supervisor: Supervisor, only: tuple[str, ...] | None) -> None:
        # The engine, which may be listening already, closes whatever happens, and before the node that it reads from.
        with ExitStack() as clients, closing(supervisor):
            text = invite_for(invite, home).encode()
            session = join(text, home, options, base, may_attach=False, has_engine=True, only=only)
            clients.callback(session.close)
            subscriber = clients.enter_context(Subscriber(text, home, only=only))
            announce(session.status())
            supervisor.run(
                ServeContext(session, subscriber, base, rollouts, say, invite=text), Narrator().tell_connection
            )

    supervisor = Supervisor(make_engine)
    only = supervisor.first_share(Home(home))
    with until_stopped():
        while True:
            try:
                serve(supervisor, only)
            except ShareNeeded as needed:
                say("Starting the node again, to hold the layers that this host runs")
                only = needed.only
                supervisor = Supervisor(make_engine)


def split_words(words: list[str], argv: list[str]) -> tuple[str | None, list[str]]:
    """Returns the invite, if any, and the engine's command. The parser has dropped the `--` between them."""
    command = argv[argv.index("--") + 1 :] if "--" in argv else []
    before = words[: len(words) - len(command)]
    if len(before) > 1:
        raise UsageError("put -- before the engine's command, as in: p2psync serve INVITE -- vllm serve {model}")
    return (before[0] if before else None), command
