"""The reports of a large swarm, with every kind of trouble in it."""

from functools import cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol import records
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.protocol.records import Position, Report

# By a node's number: how far it lags, and why.
TROUBLES = {
    7: (2, Condition(Reason.DISK_FULL)),
    8: (2, Condition(Reason.TOO_SLOW, 1_500_000, 6_000_000)),
    9: (3, Condition(Reason.FETCHING_WEIGHTS, 43, 100)),
    10: (0, Condition(200, 1, 2)),
    **{number: (1, Condition(Reason.FETCHING_PATCH, 3, 4)) for number in range(100, 140)},
    **{number: (1, Condition()) for number in range(140, 150)},
}


@cache
def key_of(number):
    return Ed25519PrivateKey.from_private_bytes(number.to_bytes(32))


def report_from(number, swarm, version, serial=1, condition=None, name=None, is_relay=False):
    vitals = Vitals(name or f"gpu-worker-{number:04}", 1_000_000, 6_000_000, condition or Condition())
    held = Position(0, 0, version)
    key = key_of(number)
    return records.sign(Report(b"", swarm, records.public_key_of(key), serial, held, 0, is_relay, held, 0, vitals), key)


def crowd(swarm, head, count=1000):
    troubles = [TROUBLES.get(number, (0, None)) for number in range(count)]
    return [report_from(number, swarm, head - lag, condition=why).raw for number, (lag, why) in enumerate(troubles)]
