"""Which tensors of a checkpoint are tied. Few formats record that, so it is read from the bytes."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from blake3 import blake3

from p2psync.codec.dtypes import Array
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.table import Entry, Table

Reader = Callable[[Entry, int, int], Array]  # takes a start and a size in bytes

HEAD = "lm_head.weight"

_LEAST_BYTES = 4096  # smaller tensors can be equal by chance, and a table that keeps changing costs more than they do
_SAMPLE_BYTES = 256
_EMBEDDING = re.compile(r"(^|\.)(shared|embed_tokens|tok_embeddings|word_embeddings|wte|embed_in)\.weight$")


def find_ties(entries: Iterable[Entry], read: Reader, stated: Mapping[str, str]) -> dict[str, str]:
    """Map each alias to the name under which its tensor is stored.

    Matrices that are equal bit for bit are tied, and so are the `stated` ones, whose aliases are not in `entries`.
    """

    def samples(entry: Entry) -> tuple[bytes, ...]:
        last = (entry.size - _SAMPLE_BYTES) // 8
        return tuple(read(entry, 8 * at, _SAMPLE_BYTES).tobytes() for at in (0, last // 2, last))

    def digest(entry: Entry) -> bytes:
        whole = blake3()
        for start in range(0, entry.size, SEGMENT_BYTES):
            whole.update(read(entry, start, min(SEGMENT_BYTES, entry.size - start)).data)
        return whole.digest()

    groups = [[entry for entry in entries if len(entry.shape) > 1 and entry.size >= _LEAST_BYTES]]
    groups = _alike(_alike(groups, lambda entry: (entry.dtype, entry.shape)), samples)
    # Layers that start as all zeros, like LoRA's, are equal without being tied.
    groups = _alike([group for group in groups if len(set(samples(group[0]))) > 1], digest)
    # Each tied name maps to one name that stands for its group, and each group to its name of the best rank.
    firsts = {entry.name: group[0].name for group in groups for entry in group}
    firsts |= {name: name for name in stated.values() if name not in firsts}
    firsts |= {alias: firsts[name] for alias, name in stated.items()}
    stored: dict[str, str] = {}
    for name in sorted(firsts, key=_rank):
        stored.setdefault(firsts[name], name)
    return {name: stored[first] for name, first in firsts.items() if name != stored[first]}


def table_of_groups(groups: Iterable[Sequence[Entry]]) -> Table:
    """Make the table in which each group's first entry is stored, and its others are tied to that. It may have none."""
    filled = list(filter(None, groups))
    return Table([first for first, *_ in filled], {each.name: first.name for first, *rest in filled for each in rest})


def with_implied_head(table: Table, config: bytes | None) -> Table:
    """Add the tie for a head that the config says is tied.

    Transformers leaves it out of its files, but a live model whose head is a tensor of its own needs it.
    """
    try:
        is_tied = json.loads(config or b"{}").get("tie_word_embeddings") is True
    except (ValueError, AttributeError, RecursionError):
        is_tied = False
    embeddings = list(filter(_EMBEDDING.search, table.tensors))
    if not is_tied or table.tensor(HEAD) is not None or len(embeddings) != 1:
        return table
    return Table(table.entries, table.ties | {HEAD: embeddings[0]})


def _alike(groups: list[list[Entry]], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Split each group by `key`, and keep the parts of two or more."""
    parts: dict[Hashable, list[Entry]] = {}
    for number, group in enumerate(groups):
        for entry in group:
            parts.setdefault((number, key(entry)), []).append(entry)
    return [part for part in parts.values() if len(part) > 1]


def _rank(name: str) -> tuple[bool, bool, bool, str]:
    """Sort first the name that a checkpoint with one copy keeps: under any other, the tensor would be sent afresh."""
    is_output = re.search("head|out|decoder", name) is not None
    return "shared" not in name, not _EMBEDDING.search(name), is_output, name
