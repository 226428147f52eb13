"""The flags that every command that runs a node takes, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from p2psync.node.settings import NodeOptions


class LogFormat(Enum):
    plain = "plain"
    json = "json"


class LogLevel(Enum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@dataclass(frozen=True)
class NodeFlags:
    listen: Annotated[
        list[str] | None, _flag("ADDR", "Accept peers here; 'none' only dials out. Default: every interface.")
    ] = None
    peer: Annotated[list[str] | None, _flag("ADDR", "A node to dial. Repeatable.")] = None
    peers: Annotated[Path | None, _flag("FILE", "A file of addresses to dial.")] = None
    announce: Annotated[list[str] | None, _flag("ADDR", "Where others can dial this node, like a forwarded port.")] = (
        None
    )
    max_upload: Annotated[str | None, _flag("RATE", "Send no faster than this, like 50Mbit/s.")] = None
    max_download: Annotated[str | None, _flag("RATE", "Fetch no faster than this.")] = None
    mirror: Annotated[str | None, _flag("URL", "A folder or a bucket that the trainer writes and others read.")] = None
    keep_versions: Annotated[int | None, typer.Option(min=1, metavar="N", help="For export and rollback.")] = None
    max_disk: Annotated[str | None, _flag("SIZE", "Keep the home under this, like 50GB.")] = None
    metrics: Annotated[str | None, _flag("ADDR", "Serve Prometheus metrics and health checks here.")] = None
    log_format: Annotated[LogFormat, typer.Option(help="Of the output and of node.log.")] = LogFormat.plain
    log_level: Annotated[LogLevel, typer.Option(help="Leave out what matters less.")] = LogLevel.info

    def checked(self) -> "NodeOptions":
        from p2psync.client.options import check_rate, check_size, node_options
        from p2psync.client.typed_input import read_peer_list

        return node_options(
            [address for address in self.listen if address != "none"] if self.listen else None,
            [*(self.peer or []), *([] if self.peers is None else read_peer_list(self.peers))],
            self.announce or [],
            check_rate(self.max_upload, "--max-upload"),
            check_rate(self.max_download, "--max-download"),
            mirror=self.mirror,
            metrics=self.metrics,
            log_format=self.log_format.value,
            log_level=self.log_level.value,
            keep_versions=self.keep_versions,
            max_disk=check_size(self.max_disk, "--max-disk"),
        )


def with_node_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the flags in place of the command's `options` parameter, which then gets them checked."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    shared = inspect.signature(NodeFlags).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        flags = NodeFlags(**{name: given.pop(name) for name in shared})
        command(**given, options=flags.checked())

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
