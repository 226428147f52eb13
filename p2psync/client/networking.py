"""The network options that every client and command takes, checked before a node starts."""

import math
from collections.abc import Iterable
from typing import TypeAlias

from p2psync.client.typed_input import split_addresses
from p2psync.errors import UsageError
from p2psync.node.settings import FaultSettings, NetworkSettings
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.units import parse_named, parse_rate

Addresses: TypeAlias = str | Iterable[str]
Rate: TypeAlias = str | float | None

_LEAST_BYTES_PER_SECOND = 12_500  # at less, the largest piece would outlast every timeout


def network_settings(
    listen: Addresses | None,
    peers: Addresses,
    announce: Addresses = (),
    max_upload: Rate = None,
    max_download: Rate = None,
    loss: float = 0.0,
) -> NetworkSettings:
    if not 0 <= loss < 1:
        raise UsageError(f"loss must be a share from 0 up to, but not, 1; {loss!r} is not")
    listening = None if listen is None else [str(parse_address(text)) for text in split_addresses(listen)]
    announced = [str(parse_dialable(text).without_peer()) for text in split_addresses(announce)]
    if announced and listening == []:
        raise UsageError("a node that does not listen has no address to announce")
    return NetworkSettings(
        listening,
        list(dict.fromkeys(str(parse_dialable(text)) for text in split_addresses(peers))),
        announced,
        check_rate(max_upload, "max_upload"),
        check_rate(max_download, "max_download"),
        FaultSettings(loss),
    )


def check_rate(rate: Rate, name: str) -> float | None:
    if rate is None or rate == math.inf:
        return None
    bytes_per_second = rate if isinstance(rate, int | float) else parse_named(parse_rate, rate, name)
    if not bytes_per_second >= _LEAST_BYTES_PER_SECOND:
        raise UsageError(f"{name} must be at least 100 kbit/s, which is 12500 bytes a second; {rate!r} is less")
    return float(bytes_per_second)
