"""Signed chains of seals, with no weights behind them."""

from p2psync.protocol.records import NOTHING, Header, Position, Seal, sign, swarm_id
from tests.support.lab import ROOT, ROOT_KEY

SNAPSHOT_BYTES = 1000


def sealed(parent, size=100, epoch=0, step=None):
    ancestry = (NOTHING, b"") if parent is None else (parent.position, parent.root)
    position = Position(0, epoch, ancestry[0].version + 1)
    header = Header(swarm_id(ROOT), position.version.to_bytes(16), position, *ancestry, SNAPSHOT_BYTES)
    return sign(Seal(b"", header, bytes(32), 1, size, 0, 0, step, parent.digest if parent else b""), ROOT_KEY)


def chain(count, size=100):
    """By version."""
    seals = [None]
    for _ in range(count):
        seals.append(sealed(seals[-1], size))
    return seals
