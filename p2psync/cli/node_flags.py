"""The flags that every command that runs a node takes, declared once."""

import functools
import inspect
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from p2psync.cli.configurable import Command, declare

if TYPE_CHECKING:
    from p2psync.options.node_settings import NodeOptions
    from p2psync.store.retention import KeepVersions

NONE = "none"  # turns off what a weaker source has set


class LogFormat(StrEnum):
    plain = "plain"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _number_or_default(text: str) -> str:
    if text != "default" and not (text.isdecimal() and int(text) >= 1):
        raise typer.BadParameter(f"{text!r} is neither a number from 1 up nor 'default'")
    return text


def _keep_versions(given: str | None) -> "KeepVersions | None":
    return None if given is None else "default" if given == "default" else int(given)


Peer = Annotated[list[str] | None, _flag("ADDR", "A node to dial. Repeatable.")]
PeerFile = Annotated[Path | None, _flag("FILE", "A file of addresses to dial.")]
Mirror = Annotated[str | None, _flag("URL", "A folder or a bucket that the trainer writes and others read.")]


@dataclass(frozen=True)
class NodeFlags:
    listen: Annotated[
        list[str] | None, _flag("ADDR", "Accept peers here; 'none' only dials out. Default: every interface.")
    ] = None
    peer: Peer = None
    peers: PeerFile = None
    announce: Annotated[list[str] | None, _flag("ADDR", "Where others can dial this node, like a forwarded port.")] = (
        None
    )
    max_upload: Annotated[str | None, _flag("RATE", "Send no faster than this, like 50Mbit/s.")] = None
    max_download: Annotated[str | None, _flag("RATE", "Fetch no faster than this.")] = None
    mirror: Mirror = None
    keep_versions: Annotated[
        str | None,
        typer.Option(
            metavar="N", parser=_number_or_default, help="For export and rollback, or 'default'. The home remembers it."
        ),
    ] = None
    max_disk: Annotated[str | None, _flag("SIZE", "Keep the home under this, like 50GB.")] = None
    metrics: Annotated[str | None, _flag("ADDR", "Serve Prometheus metrics and health checks here.")] = None
    name: Annotated[str | None, _flag("TEXT", "What the trainer's status calls this node. Default: the host.")] = None
    log_format: Annotated[LogFormat, typer.Option(help="Of the output and of node.log.")] = LogFormat.plain
    log_level: Annotated[LogLevel, typer.Option(help="Leave out what matters less.")] = LogLevel.info

    def checked(self) -> "NodeOptions":
        from p2psync.options.checks import check_rate, check_size, node_options

        return node_options(
            _addresses(self.listen) if self.listen else None,
            all_peers(self.peer, self.peers),
            _addresses(self.announce),
            check_rate(unless_none(self.max_upload), "--max-upload"),
            check_rate(unless_none(self.max_download), "--max-download"),
            mirror=unless_none(self.mirror),
            metrics=unless_none(self.metrics),
            name=self.name,
            log_format=LogFormat(self.log_format).value,
            log_level=LogLevel(self.log_level).value,
            keep_versions=_keep_versions(self.keep_versions),
            max_disk=check_size(unless_none(self.max_disk), "--max-disk"),
        )


def unless_none(given: str | None) -> str | None:
    return None if given == NONE else given


def all_peers(peer: list[str] | None, file: Path | None) -> list[str]:
    from p2psync.options.invite_files import read_peer_list

    return [*_addresses(peer), *([] if file is None or str(file) == NONE else read_peer_list(file))]


def _addresses(given: list[str] | None) -> list[str]:
    return [address for address in given or [] if address != NONE]


def with_node_flags(command: Command) -> Command:
    """Puts the flags in place of the command's `options` parameter, which then gets them checked."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    shared = inspect.signature(NodeFlags).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        from p2psync.cli.ui.output import start_logging

        flags = NodeFlags(**{name: given.pop(name) for name in shared})
        start_logging(LogFormat(flags.log_format).value, LogLevel(flags.log_level).value)
        command(**given, options=flags.checked())

    return declare(run, sorted([*own, *shared.values()], key=lambda parameter: parameter.kind))
