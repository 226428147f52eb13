"""Making the patch between two checkpoints, and keeping only its sizes."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from p2psync.codec.batch_encoding import EncodedBatch
from p2psync.codec.frames import encode_table
from p2psync.codec.patchfile import encode_differences
from p2psync.codec.table import Source

_NUMBERED = re.compile(r"(.*?(?:^|\.)[0-9]+)\.")


@dataclass
class Tally:
    """The values and bytes of some tensors, and how much of them a patch changes."""

    values: int = 0
    changed: int = 0
    dense_bytes: int = 0
    patch_bytes: int = 0

    @property
    def share_changed(self) -> float:
        return self.changed / max(self.values, 1)

    def add(self, other: "Tally") -> None:
        self.values += other.values
        self.changed += other.changed
        self.dense_bytes += other.dense_bytes
        self.patch_bytes += other.patch_bytes


def total_of(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


@dataclass
class StepSizes:
    """The tallies of the patch between two checkpoints."""

    whole: Tally = field(default_factory=Tally)  # with the side files' bytes, and a table that changed
    layers: dict[str, Tally] = field(default_factory=dict)
    wide: Tally = field(default_factory=Tally)  # of the tensors in fp32 or fp64
    chosen: Tally = field(default_factory=Tally)  # of the tensors that `measure_step` was asked about
    unmatched: int = 0  # tensors that the checkpoint before has not, in this dtype and shape


def layer_of(name: str) -> str:
    """The name up to its first number, as in model.layers.7, or else the tensor's module."""
    numbered = _NUMBERED.match(name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


def measure_step(
    old: Source, new: Source, threads: int, progress: Callable[[int], object], chosen: Container[str] = ()
) -> StepSizes:
    def count(batch: slice, encoded: EncodedBatch) -> None:
        for segment, frame, changed in zip(table.segments[batch], encoded.frames, encoded.lanes_changed, strict=True):
            progress(segment.size)
            if segment.entry.is_file:
                step.whole.add(Tally(0, 0, segment.size, len(frame)))
                continue
            tally = Tally(segment.size // segment.layout.width, int(changed), segment.size, len(frame))
            step.whole.add(tally)
            step.layers.setdefault(layer_of(segment.entry.name), Tally()).add(tally)
            if segment.entry.dtype in ("F32", "F64"):
                step.wide.add(tally)
            if segment.entry.name in chosen:
                step.chosen.add(tally)

    table = new.table
    step = StepSizes()
    step.whole.patch_bytes = len(encode_table(None if table.digest == old.table.digest else table))
    step.unmatched = sum(old.table.counterpart(entry) is None for entry in table.tensors.values())
    encode_differences(old, new, count, threads)
    return step
