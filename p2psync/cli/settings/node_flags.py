"""The flags of every command that runs a node, made from the fields of `NodeOptions`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

import typer

from p2psync.cli.settings.command import setting
from p2psync.options.node_settings import FLAGS, NONE, NodeOptions

Command: TypeAlias = Callable[..., None]

# The option `peers` has two flags: --peer for an address, and --peers for a file of them.
Peer = Annotated[list[str] | None, setting("peer", FLAGS["peers"].metavar, FLAGS["peers"].help)]
PeerFile = Annotated[Path | None, setting("peers", "FILE", "A file of addresses to dial.")]
Mirror = Annotated[str | None, setting("mirror", FLAGS["mirror"].metavar, FLAGS["mirror"].help)]


def with_node_flags(command: Command) -> Command:
    """Puts the flags in place of the command's `options` parameter, which then gets them checked."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        from p2psync.cli.ui.output import start_logging

        flags = {parameter.name: given.pop(parameter.name) for parameter in _PARAMETERS}
        start_logging(flags["log_format"], flags["log_level"])
        command(**given, options=_options_from(flags))

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = sorted([*own, *_PARAMETERS], key=lambda parameter: parameter.kind)
    # Typer makes a command's flags from its signature.
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def all_peers(peer: list[str] | None, file: Path | None) -> list[str]:
    """The addresses of `--peer` and of the file that `--peers` names."""
    from p2psync.options.peer_lists import read_peer_list

    addresses = [address for address in peer or [] if address != NONE]
    if file is not None and str(file) != NONE:
        addresses += read_peer_list(file)
    return addresses


def _options_from(flags: dict[str, Any]) -> NodeOptions:
    from p2psync.options.checks import check_option, node_options

    given: dict[str, Any] = {"peers": all_peers(flags.pop("peer"), flags.pop("peers"))}
    for name, value in flags.items():
        if not FLAGS[name].is_repeatable:
            is_off = value is None or (value == NONE and FLAGS[name].takes_none)
            given[name] = None if is_off else check_option(name, value, flag_of(name))
        elif value:
            given[name] = [address for address in value if address != NONE]
    return node_options(**given)


def flag_of(option: str) -> str:
    """The flag for one of the `NodeOptions`, as a user types it."""
    return "--peer" if option == "peers" else f"--{option.replace('_', '-')}"


def _number_or_default(given: object) -> int | str:
    text = str(given)
    if text == "default":
        return text
    if not (text.isdecimal() and int(text) >= 1):
        raise typer.BadParameter(f"{text!r} is neither a number from 1 up nor 'default'")
    return int(text)


def _declare_flags() -> Iterator[tuple[str, Any, object]]:
    """The name, the annotation and the default of each flag."""
    for name, flag in FLAGS.items():
        if name == "peers":
            yield "peer", Peer, None
            yield "peers", PeerFile, None
        elif isinstance(getattr(NodeOptions, name, None), bool):
            switch = flag_of(name)
            yield name, Annotated[bool, setting(name, None, flag.help, f"{switch}/--no-{switch[2:]}")], False
        elif flag.metavar is None:
            choices = get_args(NodeOptions.__annotations__[name])[0]
            yield (
                name,
                Annotated[choices, setting(name, None, flag.help, show_default=True)],
                getattr(NodeOptions, name),
            )
        else:
            kind = list[str] if flag.is_repeatable else str
            parser = _number_or_default if name == "keep_versions" else None
            yield name, Annotated[kind | None, setting(name, flag.metavar, flag.help, parser=parser)], None


_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)
    for name, annotation, default in _declare_flags()
]
