"""The order in which a home's snapshot and log rebuild its versions.

A node that starts and a `HomeReader` both go through `replay`, so they agree on what a home holds. It changes no file:
only the node repairs a home, after the replay.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from p2psync.errors import Error, FormatError, MismatchError
from p2psync.protocol.records import NOTHING, Seal, follows
from p2psync.store.disk.snapshot import SealedManifest

V = TypeVar("V")


def replay(
    base: SealedManifest | None,
    logged: Sequence[Seal],
    start: Callable[[SealedManifest], V],
    apply: Callable[[V | None, Seal], V],
    on_damage: Callable[[Seal, Error], None],
) -> Iterator[V]:
    """Yield the base's version and then that of each patch, up to the first gap or damaged patch.

    `logged` has the patches after the base, oldest first. `start` builds the base's version, and `apply` builds a
    patch's version from the one before it, if there is one.
    """
    seals = _line_to_newest(logged)
    tip = None
    version = None
    needs_base = all(seal.header.parent != NOTHING for seal in seals)
    if base is not None and needs_base:
        tip = base.seal
        version = start(base)
        yield version
    for seal in seals:
        if not follows(seal.header, tip):
            return
        try:
            version = apply(version, seal)
        except (FormatError, MismatchError) as error:
            on_damage(seal, error)
            return
        tip = seal
        yield version


def _line_to_newest(seals: Sequence[Seal]) -> list[Seal]:
    """Leave out each patch that a later one passes over, by building on an earlier version or on none.

    A `record` that failed at its end leaves such a patch behind.
    """
    line: list[Seal] = []
    for seal in reversed(seals):
        if not line or seal.position <= line[-1].header.parent:
            line.append(seal)
    return line[::-1]
