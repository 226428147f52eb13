"""The proof that an engine's update path works, which `serve` runs before the engine answers anyone.

An engine has just loaded a version by itself, so its logprobs on a probe are the reference. For each part of the
model, other weights are written by the update path and must move the logprobs. Then the version is written back, and
must give the reference logprobs again.
"""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.changes import Change
from p2psync.codec.checksum import checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.table import Entry
from p2psync.errors import EngineError
from p2psync.integrations.serving.proof_weights import altered, part_of
from p2psync.ipc.lease import Lease
from p2psync.store.memory.changeset import ChangeSet, ChangeWriter
from p2psync.store.memory.weights import MappedWeights
from p2psync.system.files import RawFile

Write = Callable[[Lease], object]  # by the path that is to be proved, and without leaving a cache of the old weights
Measure = Callable[[], Sequence[float]]  # the logprobs of the probe's tokens, as the engine computes them now

_PROBE_TOKENS = 128  # each goes to other experts
_REFERENCE_MEASUREMENTS = 3
_NOISE_FACTOR = 3.0
_LEAST_TOLERANCE = 1e-5


class ProofError(EngineError):
    """The engine must not serve by that path. What it holds is unknown, until it loads a version by itself again."""


class NoProofError(ProofError):
    """The proof could not begin, so the engine still holds what it loaded. It may be possible with another version."""


def probe_tokens(vocabulary: int, context: int | None = None) -> list[int]:
    """Returns a fixed prompt. It avoids the ends of the vocabulary, where tokens stand for images and the like."""
    length = _PROBE_TOKENS if context is None else max(2, min(_PROBE_TOKENS, context - 2))
    ordinary = range(vocabulary // 8, vocabulary // 2 + 1)
    return random.Random(0).choices(ordinary, k=length)


class Proof:
    """Proves update paths against one version. An engine makes one as it starts, and closes it before it serves.

    It owns a copy of the version, in a nameless file, so the node may move on while the engine loads. The leases that
    it hands to `Write` are of that copy, with checksums and changes like the node's. Their connection is not for use.
    """

    def __init__(self, lease: Lease, folder: Path, whole: str = "") -> None:
        """`lease` is the one that the engine loads from, and has been checked. It may end once this returns.

        `whole` is a name under which all its parts can be altered together.
        """
        self._whole = whole
        self._folder = folder
        self._version: Lease | None = None
        self._why_no_copy = "it is closed"
        self._reference: Array | None = None
        self._tolerance = _LEAST_TOLERANCE
        try:
            self._version = replace(lease, weights=_copy_to_disk(lease, folder), changes=None)
        except OSError as error:
            self._why_no_copy = f"a copy of the version cannot be written to {folder}: {error.strerror}"

    @property
    def version(self) -> Lease:
        if self._version is None:
            raise NoProofError(self._why_no_copy)
        return self._version

    def parts(self) -> list[str]:
        return [] if self._version is None else list(_parts_of(self._version))

    def begin(self, measure: Measure) -> Lease:
        """Measures the reference logprobs, unless that is done, and returns a lease of the version.

        `run` calls it. So must an engine that prepares a path in a way that could alter its weights, before that.
        """
        if not _parts_of(self.version):
            raise NoProofError("the version has no weights that can be altered")
        if self._reference is None:
            self._measure_reference(measure)
        return self.version

    def run(self, write: Write, measure: Measure) -> None:
        """Proves the path that `write` takes, and leaves the engine at the version again, or raises `ProofError`.

        Errors from `write` and `measure` pass through. After a failure it may be run with another path, which must
        then write all weights and ignore the changes.
        """
        version = self.begin(measure)
        for part in self.parts():
            with self.altering(part) as (other, undoing):
                write(other)
                if self._distance_from_reference(measure) <= self._tolerance:
                    raise ProofError(f"writing other weights to the model's {part} did not move its logprobs")
            write(replace(version, changes=[undoing]))
            distance = self._distance_from_reference(measure)
            if distance > self._tolerance:
                raise ProofError(
                    f"after the model's {part} were written back, its logprobs were {distance:.2g} off on average, "
                    "against the engine's own load"
                )

    def close(self) -> None:
        """Drops the copy, whose disk space is freed once no lease of it is left."""
        self._version = None

    def _measure_reference(self, measure: Measure) -> None:
        """Measures several times, and sets the tolerance from the spread: some kernels add in a varying order."""
        measured = [np.array(measure(), np.float64) for _ in range(_REFERENCE_MEASUREMENTS)]
        noise = max(_distance(one, other) for one, other in combinations(measured, 2))
        if not np.isfinite(noise):
            raise NoProofError("the version's logprobs are not numbers")
        self._reference = measured[0]
        self._tolerance = max(_LEAST_TOLERANCE, _NOISE_FACTOR * noise)

    def _distance_from_reference(self, measure: Measure) -> float:
        assert self._reference is not None
        return _distance(self._reference, np.array(measure(), np.float64))

    @contextmanager
    def altering(self, part: str) -> Iterator[tuple[Lease, ChangeSet]]:
        """Alters a part's tensors in the copy for a while. Gives a lease of that, and the changes that lead back."""
        version = self.version
        entries = [entry for name, own in _parts_of(version).items() if part in (name, self._whole) for entry in own]
        weights = version.weights
        assert weights is not None
        with closing(_Alteration(weights, self._folder)) as alteration:
            try:
                for index in (index for entry in entries for index in weights.table.spans[entry]):
                    alteration.alter(index)
            except OSError as error:
                raise ProofError(f"other weights cannot be written to {self._folder}: {error.strerror}") from error
            checksums = version.checksums.replacing({each: checksum(weights.read_whole(each), 0) for each in entries})
            other = replace(version, root=b"other", checksums=checksums, changes=[alteration.doing.changes()])
            yield other, alteration.undoing.changes()


class _Alteration:
    """Segments that a `Proof` has altered in its copy, with the changes in both directions. Closing it undoes them."""

    def __init__(self, weights: MappedWeights, folder: Path) -> None:
        self._weights = weights
        self.doing = ChangeWriter(folder, budget=0)
        self.undoing = ChangeWriter(folder, budget=0)

    def alter(self, index: int) -> None:
        segment = self._weights.table.segments[index]
        before = segment.layout.lanes(self._weights.read(index))
        after = segment.layout.lanes(altered(segment.entry, self._weights.read(index)))
        positions = np.flatnonzero(before != after).astype(np.uint32)
        if not len(positions):
            return
        for writer, lanes in ((self.doing, after), (self.undoing, before)):
            writer.add(ChangeBatch.of({index: Change(positions, lanes[positions])}))
        self._weights.file.write(segment.offset, after)

    def close(self) -> None:
        undoing = self.undoing.changes()
        for index in undoing.segments.tolist():
            content = self._weights.read(index).copy()
            undoing.read(index).write_to(content)
            self._weights.file.write(self._weights.table.segments[index].offset, content)


def _copy_to_disk(lease: Lease, folder: Path) -> MappedWeights:
    assert lease.weights is not None
    table = lease.weights.table
    folder.mkdir(parents=True, exist_ok=True)
    file = RawFile.nameless(folder)
    os.ftruncate(file.descriptor, max(table.padded_size, 1))
    for index, segment in enumerate(table.segments):
        file.write(segment.offset, lease.weights.read(index))
    return MappedWeights(table, file, writable=False)


def _parts_of(version: Lease) -> dict[str, list[Entry]]:
    """Groups the tensors by part of the model. Each is proved alone, or one that the path misses would go unseen."""
    parts: dict[str, list[Entry]] = {}
    for entry in version.checksums:
        if (part := part_of(entry)) is not None:
            parts.setdefault(part, []).append(entry)
    return parts


def _distance(one: Array, other: Array) -> float:
    """The mean difference, which varies far less between runs than the largest. A NaN is infinitely far."""
    differs = one != other  # a token that the model rules out is at minus infinity in both
    total = np.abs(one[differs] - other[differs]).sum()
    return float("inf") if np.isnan(total) else float(total / len(one))
