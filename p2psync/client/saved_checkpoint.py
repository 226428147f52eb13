"""A checkpoint that has a model's tensors as they are in memory, as `save_pretrained` would have written it."""

import math

import numpy as np

from p2psync.checkpoint.ties import table_of_groups
from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.table import Entry, Source, read_range
from p2psync.errors import CheckpointError
from p2psync.tensors.huggingface.blueprint import blueprint_of
from p2psync.tensors.huggingface.config_json import config_of
from p2psync.tensors.huggingface.saved_names import names_for_mapping
from p2psync.tensors.rearranging.name_map import BoxPair, NameMap, Piece


def as_saved(source: Source, config: bytes | None) -> Source:
    """Returns the source under a checkpoint's names. `config` stands in if it has none of its own."""
    names = names_for_mapping(blueprint_of(config_of(source) or config), source.table.names())
    return source if names.is_identity else _SavedCheckpoint(source, names)


class _SavedCheckpoint:
    """A `Source` over another. For each segment, it reads only the rows of the live tensors that hold some of that."""

    def __init__(self, source: Source, names: NameMap) -> None:
        self._source = source
        self._renamed: dict[str, Entry] = {}  # what the source stores for each tensor that is only renamed
        self._pieces: dict[str, list[Piece]] = {}
        entries: dict[str, Entry] = {}  # of those that have pieces
        groups = [[file] for file in source.table.files.values()]
        for stored in source.table.tensors.values():
            renamed = []
            for name in source.table.names_of(stored.name):
                if names.live_shapes.get(name) != stored.shape:
                    renamed.append(names.renames.get(name, name))
                    continue
                for piece in names.pieces[name]:
                    self._pieces.setdefault(piece.stored, []).append(piece)
                    entry = Entry(piece.stored, stored.dtype, names.stored_shapes[piece.stored])
                    if entries.setdefault(piece.stored, entry) != entry:
                        raise CheckpointError(f"the tensors that make up {piece.stored!r} differ in dtype: give dtype")
            self._renamed |= dict.fromkeys(renamed, stored)
            groups.append([Entry(name, stored.dtype, stored.shape) for name in renamed])
        for name, pieces in self._pieces.items():
            if len(pieces) != len(names.live_names[name]):
                raise CheckpointError(f"some of the tensors that make up {name!r} are missing")
        self.table = table_of_groups([*groups, *([entry] for entry in entries.values())])

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        if entry.is_file or entry.name in self._renamed:
            return read_range(self._source, entry if entry.is_file else self._renamed[entry.name], start, size)
        row_bytes = entry.size // entry.shape[0]
        rows = range(start // row_bytes, -(-(start + size) // row_bytes))
        band = np.empty((len(rows), *entry.shape[1:]), f"u{BITS[entry.dtype] // 8}")
        for piece in self._pieces[entry.name]:
            self._fill(band, rows, piece)
        return band.reshape(-1).view(np.uint8)[start - rows.start * row_bytes :][:size]

    def _fill(self, band: Array, rows: range, piece: Piece) -> None:
        """Copies into `band`, which is these rows of a stored tensor, what the piece has of them."""
        boxes = _within(piece.boxes, rows)
        live = self._source.table.tensor(piece.live)
        if not boxes.elements or live is None:
            return
        strides = [math.prod(live.shape[axis + 1 :]) * band.itemsize for axis in range(len(live.shape))]
        first = sum(run[0] * stride for run, stride in zip(boxes.live, strides, strict=True))
        last = sum(run[-1] * stride for run, stride in zip(boxes.live, strides, strict=True))
        content = read_range(self._source, live, first, last - first + band.itemsize)
        steps = [0 if axis is None else strides[axis] * boxes.live[axis].step for axis in boxes.axes]
        own_rows, *others = boxes.stored
        place = slice(own_rows.start - rows.start, own_rows.stop - rows.start, own_rows.step)
        view = np.ndarray(boxes.shape, band.dtype, content, strides=steps)
        band[place, *(slice(run.start, run.stop, run.step) for run in others)] = view


def _within(boxes: BoxPair, rows: range) -> BoxPair:
    """Returns the part of the boxes that lies in these rows of the stored tensor."""
    own = boxes.stored[0]
    kept = slice(len(range(own.start, rows.start, own.step)), len(range(own.start, rows.stop, own.step)))
    live = tuple(run[kept] if axis == boxes.axes[0] else run for axis, run in enumerate(boxes.live))
    return BoxPair(live, (own[kept], *boxes.stored[1:]), boxes.axes)
