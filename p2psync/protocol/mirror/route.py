"""The reader's side: the next step toward a mirror's head, by the way that gets furthest for the fewest bytes."""

from collections.abc import Container, Mapping
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from p2psync.protocol.mirror.names import Kind
from p2psync.protocol.mirror.objects import Index, Stored
from p2psync.protocol.records import NOTHING, Position, Seal

_WORTH_APPRAISING = 1 / 8  # of a snapshot's size; patches that come to less are taken without a look at it

Item: TypeAlias = tuple[Kind, bytes]  # with its seal's digest


class Standing(NamedTuple):
    """What the node's store has."""

    tip: Seal | None = None
    lacking: float = 0.0  # the share of the tip's segments
    oldest_usable: Position = NOTHING
    floor: Position = NOTHING  # no earlier version may become the node's


class TakePatches(NamedTuple):
    patches: tuple[Stored, ...]


class TakeSegments(NamedTuple):
    snapshot: Stored


class AppraiseSnapshot(NamedTuple):
    snapshot: Stored


class StartFrom(NamedTuple):
    snapshot: Stored
    ready_at: Position


Step: TypeAlias = TakePatches | TakeSegments | AppraiseSnapshot | StartFrom


class _Way(NamedTuple):
    reach: Position
    cost: float
    step: Step


def next_step(index: Index, standing: Standing, costs: Mapping[bytes, int], broken: Container[Item]) -> Step | None:
    """`costs` has the bytes that this node lacks of each appraised snapshot. None means that no way leads on."""
    tip = NOTHING if standing.tip is None else standing.tip.position
    snapshots = [it for it in index.snapshots if ("snapshot", it.seal.digest) not in broken]
    onward = None if standing.tip is None else _way_on(index, standing.tip, standing, snapshots, broken)
    ways = [] if onward is None else [onward]
    # Segments roll only forward, so a tip whose gaps no snapshot can fill is made anew from an older version.
    may_go_back = onward is None and standing.lacking > 0
    for snapshot in snapshots:
        patches = _sound_patches(index, snapshot.seal, broken)
        reach = (patches[-1] if patches else snapshot).seal.position
        if reach < standing.floor or not (snapshot.seal.position > tip or may_go_back):
            continue
        rest = _size(patches)
        if onward is not None and onward.reach >= reach and onward.cost - rest < _WORTH_APPRAISING * snapshot.size:
            continue
        if (cost := costs.get(snapshot.seal.digest)) is None:
            return AppraiseSnapshot(snapshot)
        ways.append(_Way(reach, min(cost, snapshot.size) + rest, StartFrom(snapshot, reach)))
    return max(ways, key=lambda way: (way.reach, -way.cost)).step if ways else None


def _way_on(
    index: Index, tip: Seal, standing: Standing, snapshots: list[Stored], broken: Container[Item]
) -> _Way | None:
    patches = _sound_patches(index, tip, broken)
    reach = patches[-1].seal.position if patches else tip.position
    if not standing.lacking:
        return _Way(reach, _size(patches), TakePatches(patches)) if patches else None
    is_on_line = tip.position > index.seals[-1].position or any(seal.digest == tip.digest for seal in index.seals)
    usable = [it for it in snapshots if standing.oldest_usable <= it.seal.position <= reach]
    if not (is_on_line and usable):
        return None
    # The newest snapshot is the last to be pruned. The patches up to it roll forward what is already here.
    source = usable[-1]
    before = tuple(patch for patch in patches if patch.seal.position <= source.seal.position)
    step = TakePatches(before) if before else TakeSegments(source)
    return _Way(reach, _size(patches) + standing.lacking * source.size, step)


def _sound_patches(index: Index, after: Seal, broken: Container[Item]) -> tuple[Stored, ...]:
    return tuple(takewhile(lambda patch: ("patch", patch.seal.digest) not in broken, index.patches_after(after)))


def _size(patches: tuple[Stored, ...]) -> int:
    return sum(patch.seal.patch_bytes for patch in patches)
