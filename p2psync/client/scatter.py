"""Bringing live tensors to the node's version."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from p2psync.client import device, tensors
from p2psync.client.session import Lease
from p2psync.codec.checksum import MODULUS, checksum
from p2psync.codec.dtypes import Array
from p2psync.codec.pool import ordered_map
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import MismatchError, NodeError
from p2psync.store.changeset import ChangeSet
from p2psync.store.weights import MappedWeights


class BadCopyError(NodeError):
    pass


class LiveModel:
    def __init__(self, model: object) -> None:
        self.tensors: dict[str, torch.Tensor] = dict(tensors.named_tensors(model))
        self.table = tensors.table_of(self.tensors)

    @property
    def fingerprint(self) -> Hashable:
        """Only a hint at which version these tensors hold: the checksums decide."""
        return hash(tuple(tensor.data_ptr() for tensor in self.tensors.values()))


class _Target(NamedTuple):
    tensor: torch.Tensor
    entry: Entry


def scatter(model: LiveModel, lease: Lease, changes: list[ChangeSet] | None, threads: int) -> None:
    """With `changes`, a tensor is written in full only if it then fails its checksum."""
    assert lease.weights is not None
    weights = lease.weights
    targets = list(_match(model, weights.table, lease))
    plain = []
    for target in targets:
        if tensors.is_plain(target.tensor) and not device.is_on_device(target.tensor):
            plain.append(target)
        elif target.entry.size:
            with torch.inference_mode():  # the only mode in which both kinds of tensor can be written
                _scatter_on_device(target, weights, changes, lease.checksums[target.entry])
    if changes is not None:
        sums = _scatter_changes(plain, weights, changes, threads)
        plain = [target for target, found in zip(plain, sums, strict=True) if found != lease.checksums[target.entry]]
    for target in plain:
        tensors.mark_changed(target.tensor)

    def copy(task: tuple[int, int, Array]) -> tuple[int, int]:
        number, index, live = task
        live[:] = weights.read(index)
        return number, checksum(live, weights.table.segments[index].start)

    for target, found in zip(plain, _sums(copy, plain, weights.table, threads), strict=True):
        _check_copy(target.entry, found, lease.checksums[target.entry])


def state_dict_of(weights: MappedWeights) -> dict[str, torch.Tensor]:
    state = {name: tensors.empty_for(entry) for name, entry in weights.table.tensors.items()}
    for name, entry in weights.table.tensors.items():
        tensors.overwrite(state[name], weights.read_whole(entry))
    return state | {alias: state[name] for alias, name in weights.table.ties.items()}


def _match(model: LiveModel, table: Table, lease: Lease) -> Iterator[_Target]:
    """Each piece of the model's memory once, with the version's tensor that belongs in it."""
    version = lease.position.version
    if misfit := describe_misfit(table, model.table):
        raise MismatchError(f"the model does not fit version {version}: {misfit}")
    for name in model.table.tensors:
        first, *others = filter(None, map(table.tensor, model.table.names_of(name)))
        for other in others:
            if lease.checksums[other] != lease.checksums[first]:
                raise MismatchError(
                    f"the model ties {first.name!r} to {other.name!r}, which differ in version {version}"
                )
        tensors.check_writable(name, model.tensors[name])
        yield _Target(model.tensors[name], first)


def _scatter_on_device(target: _Target, weights: MappedWeights, changes: list[ChangeSet] | None, expected: int) -> None:
    live, table = device.DeviceTensor(target.tensor), weights.table
    span = table.spans[target.entry]
    is_touched = any(index in changeset.slots for changeset in changes or [] for index in span)
    for changeset in changes or []:
        scattered = []
        for index in filter(changeset.slots.__contains__, span):
            start, (positions, values) = table.segments[index].start, changeset.read(index)
            if positions is None:
                live.write(start, values)
            else:
                scattered.append((start, positions, values))
        if scattered:
            live.scatter(scattered)
    if changes is None or live.checksum() != expected:
        live.write(0, weights.read_whole(target.entry))
        _check_copy(target.entry, live.checksum(), expected)
    elif not is_touched:
        return
    live.finish()
    tensors.mark_changed(target.tensor)


def _segments(targets: list[_Target], table: Table) -> Iterator[tuple[int, int, Array]]:
    for number, (tensor, entry) in enumerate(targets):
        content = tensors.bytes_of(tensor)
        for index in table.spans[entry]:
            segment = table.segments[index]
            yield number, index, content[segment.start : segment.start + segment.size]


def _scatter_changes(
    targets: list[_Target], weights: MappedWeights, changes: list[ChangeSet], threads: int
) -> list[int]:
    """Returns each tensor's checksum afterwards."""
    table = weights.table

    def update(task: tuple[int, int, Array]) -> tuple[int, int]:
        number, index, live = task
        touching = [changeset for changeset in changes if index in changeset.slots]
        if any(changeset.slots[index].is_whole for changeset in touching):
            live[:] = weights.read(index)
        else:
            for changeset in touching:
                changeset.read(index).write_to(live)
        return number, checksum(live, table.segments[index].start)

    touched = set[int]().union(*(changeset.slots for changeset in changes))
    for tensor, entry in targets:
        if not touched.isdisjoint(table.spans[entry]):
            tensors.mark_changed(tensor)
    return _sums(update, targets, table, threads)


def _sums(
    work: Callable[[tuple[int, int, Array]], tuple[int, int]], targets: list[_Target], table: Table, threads: int
) -> list[int]:
    sums = [0] * len(targets)
    for number, value in ordered_map(work, _segments(targets, table), threads):
        sums[number] = (sums[number] + value) % MODULUS
    return sums


def _check_copy(entry: Entry, found: int, expected: int) -> None:
    if found != expected:
        raise BadCopyError(
            f"{entry.name!r} fails its checksum straight after it was copied: either something is writing to the"
            " model, or the node's memory is damaged. The node is checking; wait for its version, and apply again"
        )
