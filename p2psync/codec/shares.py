"""Shares: which part of the weights a partial node holds, and what that comes to in one table."""

import fnmatch
import re
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from p2psync.codec.dtypes import Array, frozen
from p2psync.codec.packing import Count, Packed
from p2psync.codec.rows import SIZE
from p2psync.codec.segment_set import SegmentSet
from p2psync.codec.table import NO_SEGMENT, Entry, Table

NO_TENSORS = ("!*",)  # as globs

_DISK_BYTES_PER_HASH = 512  # every node logs each segment's hash, for a dozen versions between two compactions


class OwnedRun(Packed, frozen=True):
    """Consecutive segments of one tensor, counted from that tensor's first."""

    name: str
    first: Count
    stop: Count


class Share(Packed, frozen=True):
    """A part of the weights, named in a way that holds for any table. None stands for all of them.

    A worker's share is whole tensors, which `globs` name. An owner's share is `runs`.
    """

    globs: tuple[str, ...] | None = None
    runs: tuple[OwnedRun, ...] = ()
    has_files: bool = True
    owners: Count = 0  # among how many nodes the weights were shared out


class Selection:
    """The segments of one table that a share has. It never changes, and `select` makes it.

    `view` is the table that clients see, and by which the node lays out its memory. A worker's has only its tensors. An
    owner's is the whole table, with holes, since its ranks compare by a segment's place in the whole.
    """

    def __init__(self, table: Table, share: Share | None) -> None:
        self.share = share
        self._own_view = None if share is None or share.globs is None else _table_matching(table, share.globs)
        count = len(table.segments)
        names = [] if self._own_view is None else self._own_view.names()
        globs = [] if share is None else [glob for glob in share.globs or () if not glob.startswith("!")]
        self.unmatched_globs = tuple(glob for glob in globs if not any(fnmatch.fnmatchcase(it, glob) for it in names))
        if share is None:
            self.indices = np.arange(count)
        elif self._own_view is not None:
            self.indices = self._own_view.indices_in(table)  # in the view's order
        else:
            self.indices = np.flatnonzero(_owned_mask(table, share))
        mask = np.zeros(count, np.bool_)
        mask[self.indices] = True
        self.mask = frozen(mask)
        self.size = table.size if share is None else int(table.rows[mask, SIZE].sum())
        # What the disk budget and the retention rules take for the model's size.
        self.footprint = self.size if share is None else self.size + _DISK_BYTES_PER_HASH * count

    def view_of(self, table: Table) -> Table:
        """Takes the table that this was made for, which it must not keep alive."""
        return self._own_view or table

    @cached_property
    def segments(self) -> SegmentSet:
        return SegmentSet.of(self.mask)

    @cached_property
    def in_view(self) -> Array:
        """int64: each segment's index in the view, or `NO_SEGMENT` if the share lacks it."""
        places = np.full(len(self.mask), NO_SEGMENT)
        places[self.indices] = self.indices if self._own_view is None else np.arange(len(self.indices))
        return frozen(places)


_selections: WeakKeyDictionary[Table, Selection] = WeakKeyDictionary()


def select(table: Table, share: Share | None) -> Selection:
    """The last selection of each table is kept, since every version of a run has the same one."""
    known = _selections.get(table)
    if known is None or known.share is not share:
        known = Selection(table, share)
        _selections[table] = known
    return known


def _table_matching(table: Table, globs: tuple[str, ...]) -> Table:
    """Returns the side files, and the tensors under those of their names that match. A `!` leaves names out."""
    left_out = [glob[1:] for glob in globs if glob.startswith("!")]
    wanted = [glob for glob in globs if not glob.startswith("!")] or ["*"] * bool(left_out)
    matches = re.compile(f"(?!{_any_of(left_out)})(?:{_any_of(wanted)})").match
    entries = list(table.files.values())
    ties: dict[str, str] = {}
    for stored in table.tensors.values():
        if names := list(filter(matches, table.names_of(stored.name))):
            entries.append(Entry(names[0], stored.dtype, stored.shape))
            ties |= dict.fromkeys(names[1:], names[0])
    return Table(entries, ties)


def _any_of(globs: list[str]) -> str:
    return "|".join(map(fnmatch.translate, globs)) or "(?!)"


def _owned_mask(table: Table, share: Share) -> Array:
    mask = np.zeros(len(table.segments), np.bool_)
    mask[table.tensor_segments :] = share.has_files
    for run in share.runs:
        if (entry := table.tensor(run.name)) is not None:
            span = table.spans[entry][run.first : run.stop]
            mask[span.start : span.stop] = True
    return mask
