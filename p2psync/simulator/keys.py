"""The keys of a scenario file. Each parser raises a ValueError that says what the key allows."""

from collections.abc import Callable
from typing import get_args

from p2psync.codec.limits import MAX_SEGMENTS, SEGMENT_BYTES
from p2psync.options.toml_files import Parser, flag, of_type, one_of, text, whole
from p2psync.protocol.limits import MAX_OWNERS
from p2psync.simulator.scenario import Behaviour, NatKind
from p2psync.units import parse_bytes, parse_rate, parse_seconds, parse_share

MAX_NODES = 10_000
MAX_MODEL_BYTES = MAX_SEGMENTS * SEGMENT_BYTES


def _within(parse: Callable[[object], float], least: str, most: str) -> Callable[[object], float]:
    def parse_within(value: object) -> float:
        if not parse(least) <= parse(value) <= parse(most):
            raise ValueError(f"from {least} to {most}")
        return parse(value)

    return parse_within


def _size(value: object) -> int:
    return round(_within(parse_bytes, "1 B", f"{MAX_MODEL_BYTES >> 30} GiB")(value))


def _nat(value: object) -> NatKind:
    if value == "punchable":
        return "punchable"
    if not isinstance(value, bool):
        raise ValueError('false, "punchable", or true for a strict NAT')
    return value


def _two_regions(value: object) -> frozenset[str]:
    return frozenset(of_type(tuple[str, str], 'two regions, like ["europe", "asia"]')(value))


_rate = _within(parse_rate, "100 kbit/s", "1 Tbit/s")
_delay = _within(parse_seconds, "0 s", "2 s")
_moment = _within(parse_seconds, "0 s", "24 h")
_period = _within(parse_seconds, "10 ms", "1000 h")

LINK_KEYS: dict[str, Parser] = {
    "uplink": _rate,
    "downlink": _rate,
    "rtt": _delay,
    "jitter": _delay,
    "loss": parse_share,
    "buffer": _within(parse_seconds, "1 ms", "5 s"),
    "max_upload": _rate,
    "max_download": _rate,
    "nat": _nat,
}
RUN_KEYS: dict[str, Parser] = {
    "description": text,
    "nodes": whole(1, MAX_NODES),
    "patch": _size,
    "model": _size,
    "patches": whole(1, 10_000),
    "warm_up": whole(0, 10_000),
    "step": _within(parse_seconds, "10 ms", "24 h"),
    "drop": parse_share,
    "corrupt": parse_share,
    "reset_every": _period,
    "slow_start_after_idle": flag,
    "introducer": flag,
    "seed": whole(0, 2**63 - 1),
}
SOURCE_KEYS = LINK_KEYS | {"region": text, "count": whole(1, MAX_OWNERS)}
GROUP_KEYS = SOURCE_KEYS | {
    "parts": whole(1, 64),
    "name": text,
    "count": whole(0, MAX_NODES),
    "share": parse_share,
    "behaviour": one_of(get_args(Behaviour)),
    "joins": _moment,
    "vanishes": _moment,
    "lifetime": _within(parse_seconds, "1 s", "1000 h"),
    "cut_from": _moment,
    "cut_until": _moment,
}
DISTANCE_KEYS: dict[str, Parser] = {"between": _two_regions, "rtt": _delay}
REGION_KEYS: dict[str, Parser] = {"name": text, "uplink": _rate, "downlink": _rate}
