"""`serve`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from p2psync.cli.handlers.join import invite_for
from p2psync.cli.stopping import until_stopped
from p2psync.cli.ui.narration import Narrator, announce
from p2psync.cli.ui.output import say
from p2psync.client.local.start_worker import join
from p2psync.client.subscriber import Subscriber
from p2psync.errors import UsageError
from p2psync.integrations.serving.engine import Engine, ServeContext
from p2psync.integrations.serving.supervisor import Supervisor
from p2psync.options.node_settings import NodeOptions


def run_serve(
    invite: str | None,
    home: Path,
    base: str | None,
    rollouts: bool,
    make_engine: Callable[[], Engine],
    options: NodeOptions,
) -> None:
    supervisor = Supervisor(make_engine)
    # The engine, which may be listening already, closes whatever happens, and before the node that it reads from.
    with until_stopped(), ExitStack() as clients, closing(supervisor):
        text = invite_for(invite, home).encode()
        session = clients.enter_context(closing(join(text, home, options, base, may_attach=False, has_engine=True)))
        site = ServeContext(session, clients.enter_context(Subscriber(text, home)), base, rollouts, say)
        announce(session.status())
        supervisor.run(site, Narrator().tell_connection)


def split_words(words: list[str], argv: list[str]) -> tuple[str | None, list[str]]:
    """The invite and the engine's command. The parser drops the `--` between them, and the invite may be left out."""
    command = argv[argv.index("--") + 1 :] if "--" in argv else []
    before = words[: len(words) - len(command)]
    if len(before) > 1:
        raise UsageError("put -- before the engine's command, as in: p2psync serve INVITE -- vllm serve {model}")
    return (before[0] if before else None), command
