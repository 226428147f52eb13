"""The tensor table: what a version holds, and how that is cut into segments."""

import math
import operator
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Annotated, NamedTuple, Protocol, SupportsIndex, TypeVar, overload

import msgspec
import numpy as np
import zstandard
from blake3 import blake3

from p2psync.codec.compression import decompress
from p2psync.codec.dtypes import BITS, Array, ByteArray, Layout, frozen, layout_of
from p2psync.codec.limits import (
    MAX_DIMENSIONS,
    MAX_NAME_LENGTH,
    MAX_NAMES,
    MAX_RANK,
    MAX_SEGMENTS,
    MAX_SIDE_FILE_BYTES,
    MAX_SIDE_FILES,
    MAX_TABLE_BYTES,
    SEGMENT_BYTES,
)
from p2psync.codec.packing import Count, Packed, pack, unpack
from p2psync.codec.rows import ADDRESS, NOWHERE, SIZE, START, SegmentRows
from p2psync.codec.runs import cut_into_segments
from p2psync.errors import FormatError

T = TypeVar("T")

FILE = "FILE"  # the dtype of a side file; its shape is its length
TEMPLATES = "additional_chat_templates"  # the only folder that side files may be in
NO_SEGMENT = -1  # in an array of indices

_ALIGNMENT = 64
_PLAIN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+-]"
_FILE_NAME = re.compile(rf"{_PLAIN_NAME}{{0,199}}|{TEMPLATES}/{_PLAIN_NAME}{{0,167}}\.jinja")
_WEIGHT_ENDINGS = (".safetensors", ".index.json", ".bin", ".pt", ".pth")

_Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]


class Entry(Packed, frozen=True, gc=False):
    """A tensor or a side file."""

    name: _Name
    dtype: _Name
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]

    @property
    def is_file(self) -> bool:
        return self.dtype == FILE

    @property
    def size(self) -> int:
        return math.prod(self.shape) * BITS.get(self.dtype, 8) // 8

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Segment(NamedTuple):
    """Where one segment lies, and how its bytes are read. It does not hold them."""

    entry: Entry
    start: int  # in bytes, within the entry
    size: int
    offset: int  # in bytes, with all entries laid end to end
    layout: Layout


class Segments(Sequence[Segment]):
    """A table's segments, by index. Each is worked out on demand, since a table of a few bytes can claim millions.

    `firsts` has the index of each entry's first segment, and `offsets` that of its first byte, with all entries laid
    end to end and aligned. Both end with the total.
    """

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        sizes = [entry.size for entry in entries]
        counts = [-(-size // SEGMENT_BYTES) for size in sizes]
        if sum(counts) > MAX_SEGMENTS:
            raise FormatError(f"the weights need more than {MAX_SEGMENTS:,} segments of 1 MiB")
        self.size = sum(sizes)
        self.firsts = array("q", accumulate(counts, initial=0))
        self.offsets = array("q", accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))

    @cached_property
    def numbers(self) -> dict[Entry, int]:
        return {entry: number for number, entry in enumerate(self._entries)}

    def span_of(self, number: int) -> range:
        return range(self.firsts[number], self.firsts[number + 1])

    def __len__(self) -> int:
        return self.firsts[-1]

    def __iter__(self) -> Iterator[Segment]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: SupportsIndex) -> Segment: ...

    @overload
    def __getitem__(self, index: slice) -> list[Segment]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Segment | list[Segment]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[operator.index(index)]
        number = bisect_right(self.firsts, index) - 1  # the last such, since empty entries share the next one's index
        entry = self._entries[number]
        start = (index - self.firsts[number]) * SEGMENT_BYTES
        size = min(SEGMENT_BYTES, entry.size - start)
        return Segment(entry, start, size, self.offsets[number] + start, layout_of(entry.dtype))


class _ByEntry(Mapping[Entry, T]):
    """Gives by entry what is known by its number. A dict would take over 100 bytes for each of very many entries."""

    def __init__(self, segments: Segments, look_up: Callable[[int], T]) -> None:
        self._segments = segments
        self._look_up = look_up

    def __getitem__(self, entry: Entry) -> T:
        return self._look_up(self._segments.numbers[entry])

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._segments.numbers)

    def __len__(self) -> int:
        return len(self._segments.numbers)


class _EncodedTable(Packed, frozen=True):
    """A table as it is written and hashed."""

    entries: list[Entry]
    ties: list[tuple[str, str]]


class _RawTable(Packed, frozen=True):
    """A table with its rows still undecoded.

    They are read one at a time, so that a million copies of one row, which compress to nothing, stop at the second.
    """

    entries: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_NAMES)]
    ties: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_NAMES)]


class _EncodedTie(Packed, frozen=True):
    """One row of a table's ties."""

    alias: _Name
    name: _Name


class Table:
    """What a version holds: its tensors in order of name, then its side files likewise, cut into segments.

    A tie gives a second name to a tensor, which is stored once. A table is checked against the format's limits when it
    is made, and never changes.
    """

    def __init__(self, entries: Iterable[Entry], ties: Mapping[str, str] | None = None) -> None:
        self.entries = sorted(entries, key=lambda entry: (entry.is_file, entry.name))
        self.ties = dict(sorted((ties or {}).items()))
        self.tensors = {entry.name: entry for entry in self.entries if not entry.is_file}
        self.files = {entry.name: entry for entry in self.entries if entry.is_file}
        self._check()
        self.segments = Segments(self.entries)
        self.spans = _ByEntry(self.segments, self.segments.span_of)  # the indices of each entry's segments
        self.offsets = _ByEntry(self.segments, self.segments.offsets.__getitem__)  # in bytes, as in `Segment`
        self.size = self.segments.size  # in bytes
        self.padded_size = self.segments.offsets[-1]  # with the gaps that align the entries

    def _check(self) -> None:
        if len(self.tensors) + len(self.files) != len(self.entries):
            raise FormatError("two tensors or two side files have the same name")
        _check_counts(len(self.entries) + len(self.ties), sum(len(entry.shape) for entry in self.entries))
        longest = max(self.names(), key=len, default="")
        if len(longest) > MAX_NAME_LENGTH:
            raise FormatError(f"the name {longest[:60]!r}... has more than {MAX_NAME_LENGTH:,} characters")
        for name, entry in self.tensors.items():
            if entry.dtype not in BITS:
                raise FormatError(f"tensor {name!r} has the unknown dtype {entry.dtype!r}")
            if len(entry.shape) > MAX_RANK or math.prod(filter(None, entry.shape)) >> 63:
                raise FormatError(f"tensor {name!r} has an impossible shape")
            if math.prod(entry.shape) * BITS[entry.dtype] % 8:
                raise FormatError(f"tensor {name!r} ({entry.describe()}) does not fill a whole number of bytes")
        self._check_files()
        for alias, name in self.ties.items():
            if alias in self.tensors or name not in self.tensors:
                raise FormatError(f"the tie from {alias!r} to {name!r} must give a new name to a stored tensor")

    def _check_files(self) -> None:
        if len(self.files) > MAX_SIDE_FILES or sum(entry.size for entry in self.files.values()) > MAX_SIDE_FILE_BYTES:
            raise FormatError(f"there may be {MAX_SIDE_FILES} side files, of {MAX_SIDE_FILE_BYTES >> 30} GiB in all")
        folded: dict[str, str] = {}
        for name, entry in self.files.items():
            if not _FILE_NAME.fullmatch(name) or name.lower().endswith(_WEIGHT_ENDINGS) or name.lower() == TEMPLATES:
                raise FormatError(f"{name!r} cannot be a side file: it must be a plain file name, and not weights")
            other = folded.setdefault(name.lower(), name)
            if other != name:
                raise FormatError(f"the side files {other!r} and {name!r} are one file on a disk that ignores case")
            if len(entry.shape) != 1:
                raise FormatError(f"the side file {name!r} has an impossible shape")

    @cached_property
    def encoded(self) -> bytes:
        try:
            encoded = pack(_EncodedTable(self.entries, list(self.ties.items())))
        except UnicodeEncodeError as error:
            raise FormatError(f"the tensor name {error.object!r} is not valid Unicode") from error
        if len(encoded) > MAX_TABLE_BYTES:
            raise FormatError(f"the tensors' names and shapes take more than {MAX_TABLE_BYTES >> 20} MiB")
        return encoded

    @cached_property
    def digest(self) -> bytes:
        return blake3(self.encoded).digest()

    @cached_property
    def compressed(self) -> bytes:
        return zstandard.compress(self.encoded)

    @classmethod
    def reusing(cls, known: "Table | None", entries: list[Entry], ties: dict[str, str]) -> "Table":
        """Makes the table of these entries, or returns `known` if it is that table, to save laying it out again."""
        if known is not None:
            has_same_entries = len(entries) == len(known.entries) and set(entries) == set(known.entries)
            if has_same_entries and known.ties == ties:
                return known
        return cls(entries, ties)

    @classmethod
    def from_compressed(cls, data: bytes | memoryview) -> "Table":
        what = "the tensor table"
        unread = unpack(decompress(data, 1, MAX_TABLE_BYTES, what), _RawTable, what)
        entries = list[Entry]()
        ties = dict[str, str]()
        forms = dict[tuple[str, tuple[int, ...]], tuple[str, tuple[int, ...]]]()  # which many entries then share
        dimensions = 0
        for row in unread.entries:
            entry = unpack(row, Entry, what)
            if entries and (entry.is_file, entry.name) <= (entries[-1].is_file, entries[-1].name):
                raise FormatError(f"{what} is damaged: {entry.name!r} is repeated or out of order")
            dtype, shape = forms.setdefault((entry.dtype, entry.shape), (entry.dtype, entry.shape))
            entries.append(Entry(entry.name, dtype, shape))
            dimensions += len(entry.shape)
            _check_counts(len(unread.entries) + len(unread.ties), dimensions)
        for row in unread.ties:
            tie = unpack(row, _EncodedTie, what)
            if tie.alias in ties:
                raise FormatError(f"{what} is damaged: {tie.alias!r} is repeated")
            ties[tie.alias] = tie.name
        return cls(entries, ties)

    @property
    def tensor_segments(self) -> int:
        """The number of segments that belong to tensors. Those of side files come after them."""
        return self.segments.firsts[len(self.tensors)]

    @property
    def numbers(self) -> dict[Entry, int]:
        """Each entry's index in `entries`."""
        return self.segments.numbers

    @cached_property
    def first_segments(self) -> Array:
        """int64: the index of each entry's first segment, in the order of `entries`, and then the number of all."""
        return frozen(np.array(self.segments.firsts, np.int64))

    @cached_property
    def entry_numbers(self) -> Array:
        """int64: each segment's entry, as an index into `entries`."""
        return frozen(np.repeat(np.arange(len(self.entries)), np.diff(self.first_segments)))

    @cached_property
    def rows(self) -> SegmentRows:
        """The segments for the kernels, with each one's offset among all the entries in place of an address."""
        rows = segment_rows(self.entries)
        rows[:, ADDRESS] = np.array(self.segments.offsets, np.int64)[self.entry_numbers] + rows[:, START]
        return frozen(rows)

    def indices_in(self, other: "Table", find: Callable[[Entry], Entry | None] | None = None) -> Array:
        """Returns `other.index_of` for each of these segments, as int64, with `NO_SEGMENT` for None.

        `find` gives the other table's entry for one of these, in place of `other.counterpart`.
        """
        own = np.arange(len(self.segments))
        if other is self or other.entries == self.entries:
            return own
        counterparts = map(find or other.counterpart, self.entries)
        firsts = [NO_SEGMENT if entry is None else other.spans[entry].start for entry in counterparts]
        first_in_other = np.array(firsts, np.int64)[self.entry_numbers]
        in_other = first_in_other + own - self.first_segments[self.entry_numbers]
        return np.where(first_in_other == NO_SEGMENT, NO_SEGMENT, in_other)

    def describe_segments(self, mask: Array) -> str:
        """Names the entries that these segments are in, for a message. `mask` has a bool for each, and some are set."""
        first, *others = np.unique(self.entry_numbers[mask]).tolist()
        return repr(self.entries[first].name) + (f" and {len(others):,} more tensors" if others else "")

    def tensor(self, name: str) -> Entry | None:
        """The stored tensor behind a name, tied or not."""
        return self.tensors.get(self.ties.get(name, name))

    def names(self) -> list[str]:
        return [*self.tensors, *self.ties]

    def names_of(self, name: str) -> list[str]:
        """Every name of the tensor that has this one."""
        stored = self.ties.get(name, name)
        return [stored, *self._aliases.get(stored, [])]

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        aliases: dict[str, list[str]] = {}
        for alias, name in self.ties.items():
            aliases.setdefault(name, []).append(alias)
        return aliases

    def counterpart(self, entry: Entry) -> Entry | None:
        """What this table stores under the name of another table's entry, if dtype and shape agree."""
        own = self.files.get(entry.name) if entry.is_file else self.tensor(entry.name)
        if own is None or (own.dtype, own.shape) != (entry.dtype, entry.shape):
            return None
        return own

    def index_of(self, segment: Segment) -> int | None:
        """The index in this table of the segment at the same place as another table's, if there is one."""
        span = self.spans.get(segment.entry)
        if span is None:
            own = self.counterpart(segment.entry)
            if own is None:
                return None
            span = self.spans[own]
        return span[segment.start // SEGMENT_BYTES]


def segment_rows(entries: Sequence[Entry]) -> SegmentRows:
    """Returns a row for each segment of these entries, in their order. The addresses are `NOWHERE`."""
    facts = ((NOWHERE, entry.size, 0, *layout_of(entry.dtype)) for entry in entries)
    wholes = np.fromiter(facts, np.dtype((np.int64, 6)), len(entries))
    owners, starts, sizes = cut_into_segments(wholes[:, SIZE])
    rows: SegmentRows = wholes[owners]
    rows[:, START] = starts
    rows[:, SIZE] = sizes
    return rows


def _check_counts(names: int, dimensions: int) -> None:
    if names > MAX_NAMES or dimensions > MAX_DIMENSIONS:
        raise FormatError(f"a table may have {MAX_NAMES:,} names, and {MAX_DIMENSIONS:,} dimensions in all")


def describe_misfit(expected: Table, found: Table, any_dtype: Container[str] = ()) -> str | None:
    """The first difference in names, dtypes or shapes. A tensor with several names need only be found under one.

    The tensors named in `any_dtype` need only have the right shape.
    """
    if found is expected:
        return None
    # By stored tensor, not by name: one with very many names must not cost their square.
    strange = {name for name in found.tensors if not any(map(expected.tensor, found.names_of(name)))}
    strangers = [name for name in found.names() if found.ties.get(name, name) in strange]
    absent = [name for name in expected.tensors if not any(map(found.tensor, expected.names_of(name)))]
    faults = [f"{_some(names)} {fault}" for names, fault in [(absent, "missing"), (strangers, "not expected")] if names]
    if faults:
        return ", and ".join(faults)
    for name in found.names():
        wanted = expected.tensor(name)
        actual = found.tensor(name)
        if wanted is None or actual is None:
            continue
        if wanted.shape != actual.shape or (wanted.dtype != actual.dtype and name not in any_dtype):
            return f"tensor {name!r} is {actual.describe()}, not {wanted.describe()}"
    return None


def _some(names: list[str]) -> str:
    return f"tensor {names[0]!r} is" if len(names) == 1 else f"tensor {names[0]!r} and {len(names) - 1} more are"


class Source(Protocol):
    """Weights that can be read a segment at a time, from several threads."""

    @property
    def table(self) -> Table: ...

    def read(self, index: int) -> ByteArray:
        """The bytes of the table's segment at this index."""


def read_counterpart(source: Source | None, segment: Segment) -> ByteArray | None:
    """Reads the old segment for another table's segment, or returns None if `source` has none."""
    if source is None:
        return None
    index = source.table.index_of(segment)
    return None if index is None else source.read(index)


def read_range(source: Source, entry: Entry, start: int = 0, size: int | None = None) -> ByteArray:
    """Reads `size` bytes from `start` of one of the source's entries, or by default all of it."""
    size = entry.size - start if size is None else size
    covering = source.table.spans[entry][start // SEGMENT_BYTES : -(-(start + size) // SEGMENT_BYTES)]
    parts = [source.read(index) for index in covering]
    content = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])
    return content[start % SEGMENT_BYTES :][:size]


def read_side_files(source: Source) -> dict[str, bytes]:
    spans = source.table.spans
    files = source.table.files
    return {name: b"".join(source.read(index).tobytes() for index in spans[entry]) for name, entry in files.items()}
