"""A checkpoint as a publisher with a `dtype` sends it."""

from collections.abc import Sequence

from p2psync.checkpoint.reader import file_entry
from p2psync.checkpoint.ties import table_of_groups
from p2psync.codec.dtypes import BITS, Array, as_bytes
from p2psync.codec.table import Entry, Source, read_range
from p2psync.tensors.casting.cast_config import stating_dtype
from p2psync.tensors.casting.cast_plan import CastPlan
from p2psync.tensors.huggingface.config_json import CONFIG


class CastCheckpoint:
    """A `Source` over another, for `publish` and `profile`. It reads no tensor until asked, and then by segment.

    `dtype` is a name of safetensors. `config` stands in if the checkpoint has none of its own.
    """

    def __init__(self, source: Source, dtype: str, keep_dtype: Sequence[str] = (), config: bytes | None = None) -> None:
        self._source = source
        table = source.table
        files = dict(table.files)
        self._config = b""
        if CONFIG in files:
            config = read_range(source, files[CONFIG]).tobytes()
            self._config = stating_dtype(config, dtype)
            files[CONFIG] = file_entry(CONFIG, self._config)
        self.plan = CastPlan(dtype, keep_dtype, config)
        self.plan.notice(table.entries)
        groups: dict[tuple[str, str], list[Entry]] = {}  # names stay tied only if they get the same dtype
        for stored in table.tensors.values():
            for name in table.names_of(stored.name):
                wanted = self.plan.dtype_for(Entry(name, stored.dtype, stored.shape))
                groups.setdefault((stored.name, wanted), []).append(Entry(name, wanted, stored.shape))
        self.table = table_of_groups([*groups.values(), *([file] for file in files.values())])

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        if entry.is_file and entry.name == CONFIG:
            return as_bytes(self._config)[start : start + size]
        stored = entry if entry.is_file else self._source.table.tensor(entry.name)
        assert stored is not None
        if stored.dtype == entry.dtype:
            return read_range(self._source, stored, start, size)
        from p2psync.tensors.casting.conversion import converted  # torch takes seconds to import

        stored_start = start * BITS[stored.dtype] // BITS[entry.dtype]
        stored_size = size * BITS[stored.dtype] // BITS[entry.dtype]
        return converted(read_range(self._source, stored, stored_start, stored_size), stored.dtype, entry.dtype)
