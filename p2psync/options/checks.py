"""Checking the options that a client or a command is given for its node, and comparing them with a running node's."""

import math
import os
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias, get_args

from p2psync.errors import Error, NetworkError, UsageError
from p2psync.options.mirror_location import Location as MirrorLocation
from p2psync.options.node_settings import FLAGS, FaultSettings, LogFormat, LogLevel, NodeOptions
from p2psync.options.peer_lists import split_addresses
from p2psync.options.toml_files import Parser, one_of
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.protocol.conditions import MAX_NAME_BYTES
from p2psync.units import parse_bytes, parse_rate

Addresses: TypeAlias = str | Iterable[str]
Rate: TypeAlias = str | float | None
Size: TypeAlias = str | float | None
Location: TypeAlias = str | os.PathLike[str] | None

_LEAST_BYTES_PER_SECOND = 12_500  # at less, the largest piece would outlast every timeout


def node_options(chunk_loss: float = 0.0, **given: object) -> NodeOptions:
    """Checks the keywords that `Publisher` and `Subscriber` take for a node. None leaves an option at its default."""
    if not 0 <= chunk_loss < 1:
        raise UsageError(f"chunk_loss must be a share from 0 up to, but not, 1; {chunk_loss!r} is not")
    checked = {name: check_option(name, value, name) for name, value in given.items() if value is not None}
    options = NodeOptions(faults=FaultSettings(chunk_loss), **checked)
    if options.announce and options.listen == []:
        raise UsageError("a node that does not listen has no address to announce")
    return options


def check_option(name: str, value: object, label: str) -> Any:
    """Returns the value as `NodeOptions` holds it. An error calls the option `label`."""
    try:
        return PARSERS[name](value)
    except Error:  # which may be a ValueError too, and has taken care to quote no secret
        raise
    except ValueError as allowed:
        raise UsageError(f"{label} must be {allowed}; {value!r} is not") from None


def _parse_listen(addresses: Any) -> list[str]:
    return [str(parse_address(text)) for text in split_addresses(addresses)]


def _parse_peers(addresses: Any) -> list[str]:
    return list(dict.fromkeys(str(parse_dialable(text)) for text in split_addresses(addresses)))


def _parse_announce(addresses: Any) -> list[str]:
    return [str(parse_dialable(text).without_peer()) for text in split_addresses(addresses)]


def _parse_rate_limit(rate: object) -> float | None:
    if rate == math.inf:
        return None
    bytes_per_second = rate if isinstance(rate, int | float) else parse_rate(rate)
    if not bytes_per_second >= _LEAST_BYTES_PER_SECOND:
        raise ValueError("at least 100 kbit/s, which is 12500 bytes a second")
    return float(bytes_per_second)


def _parse_size_limit(size: object) -> int | None:
    if size == math.inf:
        return None
    return int(parse_bytes(f"{size} B" if isinstance(size, int | float) else size))


def _parse_keep_versions(count: object) -> object:
    if count != "default" and not (type(count) is int and count >= 1):
        raise ValueError("a whole number from 1 up, or 'default'")
    return count


def _parse_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def check_only(globs: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """Returns a partial worker's globs in one order, so that workers with the same ones know each other."""
    if globs is None:
        return None
    listed = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str | bytes) else [globs]
    if not listed or not all(isinstance(glob, str) and glob.strip() for glob in listed):
        raise UsageError(
            f"only must have one or more globs for tensors' names, like 'model.layers.0.*'; {globs!r} does not"
        )
    return tuple(sorted({glob.strip() for glob in listed}))


def check_mirror(location: str | os.PathLike[str]) -> str:
    return MirrorLocation.parse(location).url


def check_name(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise UsageError(f"name must be 1 to {MAX_NAME_BYTES} bytes of printable text; {name!r} is not")
    return name


def check_metrics(address: str | int) -> str:
    """A bare port stays on this machine. `:PORT` means every interface, as it does to Prometheus and its exporters."""
    text = str(address).strip()
    if text.isdigit():
        text = f"127.0.0.1:{text}"
    elif text.startswith(":") and text[1:].isdigit():
        text = f"0.0.0.0{text}"
    try:
        return str(parse_address(text))
    except NetworkError as error:
        raise UsageError(f"metrics takes PORT, :PORT or HOST:PORT, and {error}") from None


# For each option that users set. A parser raises an `Error`, or a `ValueError` that says what the option allows.
PARSERS: dict[str, Parser] = {
    "listen": _parse_listen,
    "peers": _parse_peers,
    "announce": _parse_announce,
    "max_upload": _parse_rate_limit,
    "max_download": _parse_rate_limit,
    "mirror": check_mirror,
    "keep_versions": _parse_keep_versions,
    "max_disk": _parse_size_limit,
    "weights_on_disk": _parse_switch,
    "metrics": check_metrics,
    "name": check_name,
    "log_format": one_of(get_args(LogFormat)),
    "log_level": one_of(get_args(LogLevel)),
}


def unmet_options(asked: NodeOptions, running: NodeOptions, explicit: Collection[str] = ()) -> list[str]:
    """Names the options that were given, and that a node which already runs does not have.

    One that is at its default counts as given only if `explicit` names it, as for `--mirror none`. Of `listen`, only
    the hosts are compared. The log's format and level are always met, since they hold for a command's own output too.
    """
    defaults = NodeOptions()
    unmet = [name for name in ("peers", "announce") if not {*getattr(asked, name)} <= {*getattr(running, name)}]
    if asked.listen is not None and not _listens_on_hosts(running, asked.listen):
        unmet.append("listen")
    for name, flag in FLAGS.items():
        if flag.is_repeatable or name in ("log_format", "log_level"):
            continue
        value = getattr(asked, name)
        is_given = name in explicit or value != getattr(defaults, name)
        if is_given and value != getattr(running, name):
            unmet.append(name)
    if asked.faults not in (defaults.faults, running.faults):
        unmet.append("chunk_loss")
    return unmet


def listens_on_ports(addresses: list[str], asked: NodeOptions) -> bool:
    """Whether a node that runs at `addresses` has every port that `asked` names. Port 0 stands for any."""
    ports = {0, *(parse_address(address).port for address in addresses)}
    return all(parse_address(address).port in ports for address in asked.listen or [])


def _listens_on_hosts(running: NodeOptions, addresses: list[str]) -> bool:
    if not addresses:
        return running.listen == []
    hosts = {"0.0.0.0", "::"} if running.listen is None else {parse_address(it).host for it in running.listen}
    return all(parse_address(address).host in hosts for address in addresses)
