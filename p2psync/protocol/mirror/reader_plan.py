"""What a mirror's reader does next: take patches, fill in missing segments, or skip to a snapshot."""

from collections.abc import Container, Mapping
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from p2psync.protocol.mirror.object_bodies import Index, IndexItem
from p2psync.protocol.mirror.object_names import Kind
from p2psync.protocol.records import NOTHING, Position, Seal

_WORTH_ESTIMATING = 1 / 8  # of a snapshot's size; patches that come to less are taken without a look at it

Item: TypeAlias = tuple[Kind, bytes]  # a patch or a snapshot, by its seal's digest


class ReaderState(NamedTuple):
    """What the node's store has."""

    tip: Seal | None = None
    lacking: float = 0.0  # the share of the tip's segments that are missing
    oldest_usable: Position = NOTHING  # segments of an earlier version cannot be rolled forward to the tip
    floor: Position = NOTHING  # no earlier version may become the node's


class TakePatches(NamedTuple):
    """Download these patches, in order."""

    patches: tuple[IndexItem, ...]


class TakeSegments(NamedTuple):
    """Download from this snapshot the segments that the tip lacks."""

    snapshot: IndexItem


class EstimateSnapshot(NamedTuple):
    """Read this snapshot's manifest, and work out how many of its bytes the node lacks."""

    snapshot: IndexItem


class StartFrom(NamedTuple):
    """Skip to this snapshot's version. The node is ready once patches have taken it on to `ready_at`."""

    snapshot: IndexItem
    ready_at: Position


Step: TypeAlias = TakePatches | TakeSegments | EstimateSnapshot | StartFrom


class _Option(NamedTuple):
    """One way forward: the version that it reaches, its cost in bytes, and its first step."""

    reach: Position
    cost: float
    step: Step


def next_step(index: Index, reader: ReaderState, costs: Mapping[bytes, int], broken: Container[Item]) -> Step | None:
    """The first step of the option that gets furthest for the fewest bytes, or None if nothing leads on.

    `costs` has, by seal digest, the bytes that this node lacks of each snapshot that has been estimated. `broken` has
    the items that were found damaged or missing.
    """
    tip = NOTHING if reader.tip is None else reader.tip.position
    snapshots = [it for it in index.snapshots if ("snapshot", it.seal.digest) not in broken]
    onward = None if reader.tip is None else _option_from_tip(index, reader.tip, reader, snapshots, broken)
    options = [] if onward is None else [onward]
    # Segments roll only forward, so a tip whose gaps no snapshot can fill is made anew from an older version.
    may_go_back = onward is None and reader.lacking > 0
    for snapshot in snapshots:
        patches = _unbroken_patches(index, snapshot.seal, broken)
        reach = (patches[-1] if patches else snapshot).seal.position
        if reach < reader.floor or not (snapshot.seal.position > tip or may_go_back):
            continue
        rest = _size(patches)
        if onward is not None and onward.reach >= reach and onward.cost - rest < _WORTH_ESTIMATING * snapshot.size:
            continue
        cost = costs.get(snapshot.seal.digest)
        if cost is None:
            return EstimateSnapshot(snapshot)
        options.append(_Option(reach, min(cost, snapshot.size) + rest, StartFrom(snapshot, reach)))
    if not options:
        return None
    return max(options, key=lambda option: (option.reach, -option.cost)).step


def _option_from_tip(
    index: Index, tip: Seal, reader: ReaderState, snapshots: list[IndexItem], broken: Container[Item]
) -> _Option | None:
    """The option that keeps the node's tip: patches, and a snapshot only for the segments that the tip lacks."""
    patches = _unbroken_patches(index, tip, broken)
    reach = patches[-1].seal.position if patches else tip.position
    if not reader.lacking:
        return _Option(reach, _size(patches), TakePatches(patches)) if patches else None
    is_in_chain = tip.position > index.seals[-1].position or any(seal.digest == tip.digest for seal in index.seals)
    usable = [it for it in snapshots if reader.oldest_usable <= it.seal.position <= reach]
    if not (is_in_chain and usable):
        return None
    # The newest snapshot is the last to be pruned. The patches up to it roll forward what is already here.
    source = usable[-1]
    before = tuple(patch for patch in patches if patch.seal.position <= source.seal.position)
    step = TakePatches(before) if before else TakeSegments(source)
    return _Option(reach, _size(patches) + reader.lacking * source.size, step)


def _unbroken_patches(index: Index, after: Seal, broken: Container[Item]) -> tuple[IndexItem, ...]:
    return tuple(takewhile(lambda patch: ("patch", patch.seal.digest) not in broken, index.patches_after(after)))


def _size(patches: tuple[IndexItem, ...]) -> int:
    return sum(patch.seal.patch_bytes for patch in patches)
