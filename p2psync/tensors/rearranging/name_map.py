"""Which elements of a model's live tensors are which elements of its stored ones."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

Shape = tuple[int, ...]


class BoxPair(NamedTuple):
    """A box of a live tensor, and the box of a stored tensor that has the same elements. Each has a range per axis."""

    live: tuple[range, ...]
    stored: tuple[range, ...]
    axes: tuple[int | None, ...]  # for each stored axis, the live one that runs along it; None if its range is 1 long

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.stored))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@lru_cache(4096)  # a model's layers repeat the same boxes
def flipped(boxes: BoxPair) -> BoxPair:
    """Returns the pair with its two sides exchanged."""
    axes = (boxes.axes.index(axis) if axis in boxes.axes else None for axis in range(len(boxes.live)))
    return BoxPair(boxes.stored, boxes.live, tuple(axes))


class Piece(NamedTuple):
    """The elements that a live tensor and a stored one have in common."""

    live: str
    stored: str
    boxes: BoxPair


@dataclass(frozen=True)
class NameMap:
    """How live tensors correspond to stored ones. It holds no tensor, and never changes.

    A live tensor is in `renames` if it is all of one stored tensor, and in `pieces` if it is cut, joined or turned.
    """

    renames: dict[str, str] = field(default_factory=dict)
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    live_shapes: dict[str, Shape] = field(default_factory=dict)  # these two are of the tensors that `pieces` names
    stored_shapes: dict[str, Shape] = field(default_factory=dict)

    @classmethod
    def of(
        cls, renames: dict[str, str], pieces: Iterable[Piece], live: Mapping[str, Shape], stored: Mapping[str, Shape]
    ) -> "NameMap":
        """`live` and `stored` give the shapes."""
        by_live: dict[str, list[Piece]] = {}
        stored_shapes = {}
        for piece in pieces:
            by_live.setdefault(piece.live, []).append(piece)
            stored_shapes[piece.stored] = tuple(stored[piece.stored])
        return cls(renames, by_live, {name: tuple(live[name]) for name in by_live}, stored_shapes)

    @cached_property
    def is_identity(self) -> bool:
        return not self.pieces and all(live == stored for live, stored in self.renames.items())

    @cached_property
    def live_names(self) -> dict[str, list[str]]:
        """For each stored tensor, the live one behind each of its pieces."""
        names = {stored: [live] for live, stored in self.renames.items()}
        for pieces in self.pieces.values():
            for piece in pieces:
                names.setdefault(piece.stored, []).append(piece.live)
        return names

    def stored_names(self, live: str) -> list[str]:
        """Returns the stored tensors that have elements of a live one."""
        if live in self.renames:
            return [self.renames[live]]
        return list(dict.fromkeys(piece.stored for piece in self.pieces.get(live, [])))

    def has_live(self, name: str) -> bool:
        return name in self.renames or name in self.pieces

    def turned_round(self) -> "NameMap":
        """Returns the map in which this one's stored tensors are the live ones."""
        pieces = (Piece(stored, live, flipped(boxes)) for own in self.pieces.values() for live, stored, boxes in own)
        renames = {stored: live for live, stored in self.renames.items()}
        return NameMap.of(renames, pieces, self.stored_shapes, self.live_shapes)
