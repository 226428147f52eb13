"""The options that every client and command takes for its node, checked before that starts."""

import math
import os
from collections.abc import Collection, Iterable
from typing import TypeAlias, get_args

from p2psync.errors import NetworkError, UsageError
from p2psync.options.invite_files import split_addresses
from p2psync.options.mirror_location import Location as MirrorLocation
from p2psync.options.node_settings import FaultSettings, LogFormat, LogLevel, NodeOptions
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.protocol.conditions import MAX_NAME_BYTES
from p2psync.store.retention import KeepVersions
from p2psync.units import parse_bytes, parse_named, parse_rate

Addresses: TypeAlias = str | Iterable[str]
Rate: TypeAlias = str | float | None
Size: TypeAlias = str | float | None
Location: TypeAlias = str | os.PathLike[str] | None

_LEAST_BYTES_PER_SECOND = 12_500  # at less, the largest piece would outlast every timeout


def node_options(
    listen: Addresses | None,
    peers: Addresses,
    announce: Addresses = (),
    max_upload: Rate = None,
    max_download: Rate = None,
    chunk_loss: float = 0.0,
    *,
    mirror: Location = None,
    metrics: str | None = None,
    log_format: LogFormat = "plain",
    log_level: LogLevel = "info",
    keep_versions: KeepVersions | None = None,
    max_disk: Size = None,
    name: str | None = None,
) -> NodeOptions:
    if not 0 <= chunk_loss < 1:
        raise UsageError(f"chunk_loss must be a share from 0 up to, but not, 1; {chunk_loss!r} is not")
    listening = None if listen is None else [str(parse_address(text)) for text in split_addresses(listen)]
    announced = [str(parse_dialable(text).without_peer()) for text in split_addresses(announce)]
    if announced and listening == []:
        raise UsageError("a node that does not listen has no address to announce")
    _check_choice(log_format, get_args(LogFormat), "log_format")
    _check_choice(log_level, get_args(LogLevel), "log_level")
    if keep_versions not in (None, "default") and not (type(keep_versions) is int and keep_versions >= 1):
        raise UsageError(f"keep_versions must be a whole number from 1 up, or 'default', not {keep_versions!r}")
    return NodeOptions(
        listening,
        list(dict.fromkeys(str(parse_dialable(text)) for text in split_addresses(peers))),
        announced,
        check_rate(max_upload, "max_upload"),
        check_rate(max_download, "max_download"),
        FaultSettings(chunk_loss),
        None if mirror is None else check_mirror(mirror),
        None if metrics is None else check_metrics(metrics),
        log_format,
        log_level,
        keep_versions,
        check_size(max_disk, "max_disk"),
        name=None if name is None else check_name(name),
    )


def check_rate(rate: Rate, name: str) -> float | None:
    if rate is None or rate == math.inf:
        return None
    bytes_per_second = rate if isinstance(rate, int | float) else parse_named(parse_rate, rate, name)
    if not bytes_per_second >= _LEAST_BYTES_PER_SECOND:
        raise UsageError(f"{name} must be at least 100 kbit/s, which is 12500 bytes a second; {rate!r} is less")
    return float(bytes_per_second)


def check_size(size: Size, name: str) -> int | None:
    if size is None or size == math.inf:
        return None
    return int(parse_named(parse_bytes, f"{size} B" if isinstance(size, int | float) else size, name))


def _check_choice(given: str, choices: tuple[str, ...], name: str) -> None:
    if given not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; {given!r} is not")


def check_mirror(location: str | os.PathLike[str]) -> str:
    return MirrorLocation.parse(location).url


def check_name(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise UsageError(f"name must be 1 to {MAX_NAME_BYTES} bytes of printable text; {name!r} is not")
    return name


def check_metrics(address: str | int) -> str:
    """A bare port stays on this machine. `:PORT` means every interface, as it does to Prometheus and its exporters."""
    text = str(address).strip()
    host = "127.0.0.1:" if text.isdigit() else "0.0.0.0" if text[:1] == ":" and text[1:].isdigit() else ""
    try:
        return str(parse_address(host + text))
    except NetworkError as error:
        raise UsageError(f"metrics takes PORT, :PORT or HOST:PORT, and {error}") from None


def unmet_options(asked: NodeOptions, running: NodeOptions, explicit: Collection[str] = ()) -> list[str]:
    """The names of those that were given, and that a node which already runs does not have.

    One that is at its default counts as given only if `explicit` names it, as for `--mirror none`. The ports to listen
    on are checked against the node's own, and the form of a log holds for a command's own output too.
    """
    defaults = NodeOptions()
    unmet = [name for name in ("peers", "announce") if not {*getattr(asked, name)} <= {*getattr(running, name)}]
    if asked.listen is not None and not _listens_on(running, asked.listen):
        unmet.append("listen")
    for name in ("max_upload", "max_download", "faults", "mirror", "metrics", "keep_versions", "max_disk", "name"):
        value = getattr(asked, name)
        is_given = name in explicit or value != getattr(defaults, name)
        if is_given and value != getattr(running, name):
            unmet.append("chunk_loss" if name == "faults" else name)
    return unmet


def _listens_on(running: NodeOptions, addresses: list[str]) -> bool:
    if not addresses:
        return running.listen == []
    hosts = {"0.0.0.0", "::"} if running.listen is None else {parse_address(it).host for it in running.listen}
    return all(parse_address(address).host in hosts for address in addresses)
