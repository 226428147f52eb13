"""What a client tells the node that it starts, and the one declaration of the options that a user may set.

`p2psync --help` imports this module, so it uses the standard library alone. msgspec encodes these dataclasses.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, TypeAlias, get_args

LogFormat: TypeAlias = Literal["plain", "json"]
LogLevel: TypeAlias = Literal["debug", "info", "warning", "error"]

NONE = "none"  # as a setting's value, turns off what a weaker source has set


class Flag(NamedTuple):
    """How the command line offers one of the `NodeOptions`."""

    metavar: str | None  # None for a switch, or for a choice, whose words are shown
    help: str
    takes_none: bool = False  # `NONE` turns the option off
    is_repeatable: bool = False


@dataclass(frozen=True)
class FaultSettings:
    """A bad network, made inside the node."""

    loss: float = 0.0  # the share of outgoing chunks and segments to drop or corrupt
    uplink: float | None = None  # bytes a second
    delay: float = 0.0  # seconds, one way


def _addresses(help: str) -> Flag:
    return Flag("ADDR", help, takes_none=True, is_repeatable=True)


@dataclass(frozen=True)
class NodeOptions:
    """What a user may set for a node of any role, once `checks.node_options` has checked it.

    A field that has a `Flag` is thereby a flag, a variable and a key of the settings file for every command that runs
    a node. A new one also needs a parser in `checks.PARSERS`, and a keyword in `Publisher` and `Subscriber`.
    """

    # None for the default; empty to only dial out
    listen: Annotated[
        list[str] | None, _addresses("Accept peers here; 'none' only dials out. Default: every interface.")
    ] = None
    peers: Annotated[list[str], _addresses("A node to dial. Repeatable.")] = field(default_factory=list)
    announce: Annotated[list[str], _addresses("Where others can dial this node, like a forwarded port.")] = field(
        default_factory=list
    )
    # Both in bytes a second
    max_upload: Annotated[float | None, Flag("RATE", "Send no faster than this, like 50Mbit/s.", takes_none=True)] = (
        None
    )
    max_download: Annotated[float | None, Flag("RATE", "Fetch no faster than this.", takes_none=True)] = None
    faults: FaultSettings = FaultSettings()
    # A URL, or an absolute path
    mirror: Annotated[
        str | None, Flag("URL", "A folder or a bucket that the trainer writes and others read.", takes_none=True)
    ] = None
    # None for what the home has stored
    keep_versions: Annotated[
        int | Literal["default"] | None, Flag("N", "For export and rollback, or 'default'. The home remembers it.")
    ] = None
    # In bytes
    max_disk: Annotated[int | None, Flag("SIZE", "Keep the home under this, like 50GB.", takes_none=True)] = None
    weights_on_disk: Annotated[
        bool, Flag(None, "Keep the weights in a mapped file in the home, and not in memory.")
    ] = False
    metrics: Annotated[
        str | None, Flag("ADDR", "Serve Prometheus metrics and health checks here.", takes_none=True)
    ] = None
    name: Annotated[str | None, Flag("TEXT", "What the trainer's status calls this node. Default: the host.")] = None
    log_format: Annotated[LogFormat, Flag(None, "Of the output and of node.log.")] = "plain"
    log_level: Annotated[LogLevel, Flag(None, "Leave out what matters less.")] = "info"


# The options that users set, by name.
FLAGS: dict[str, Flag] = {
    name: extra
    for name, annotation in NodeOptions.__annotations__.items()
    for extra in get_args(annotation)
    if isinstance(extra, Flag)
}


@dataclass(frozen=True)
class TrainerSettings:
    """What only a trainer's node is told."""

    invite: str | None = None  # None for the home's own
    key: str | None = None  # a file; None for the home's own
    takeover: bool = False
    dtype: str | None = None  # this and the next two hold for checkpoints that other clients submit to the node
    keep_dtype: tuple[str, ...] = ()
    quantize: str | None = None
    has_owners: bool = False  # it only signs


@dataclass(frozen=True)
class OwnerSettings:
    """What only an owner is told."""

    signer: str  # its peer id
    owners: int  # how many the job has


@dataclass(frozen=True)
class Settings:
    """All that a node's process is started with."""

    home: str
    invite: str | None = None  # None for a trainer
    options: NodeOptions = field(default_factory=NodeOptions)
    base: str | None = None  # a safetensors file or folder
    is_relay: bool = False
    holds_weights: bool = True  # false for a relay that only introduces
    trainer: TrainerSettings = TrainerSettings()
    has_engine: bool = False  # the node is not ready until that serves
    only: tuple[str, ...] | None = None  # globs for the tensors that a worker holds; None for all
    owner: OwnerSettings | None = None
