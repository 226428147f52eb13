"""Bytes between the ranks of a torch.distributed job, on a gloo group of p2psync's own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from blake3 import blake3
from torch._C._distributed_c10d import PrefixStore

from p2psync.errors import NetworkError, UsageError


def members_of(group: dist.ProcessGroup | None) -> list[int]:
    if group is None:
        return list(range(dist.get_world_size()))
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group must be a torch.distributed process group that this rank is in, not {group!r}")
    return dist.get_process_group_ranks(group)


class GlooLinks:
    """Sends bytes between ranks for `Ranks`, on a gloo group that it owns.

    The group carries CPU bytes whatever the job's backend is, and its traffic never mixes with the job's. `new_group`
    would need every rank of the job, member or not, and would last until the job ends.
    """

    def __init__(self, members: list[int], seconds: float) -> None:
        self._members = members
        self.rank = members.index(dist.get_rank())
        self._why_closed = "this client is closed"
        try:
            name = f"p2psync/{blake3(repr(members).encode()).hexdigest(8)}"
            store = PrefixStore(name, dist.distributed_c10d._get_default_store())
            own = PrefixStore(str(store.add(f"groups of {self.rank}", 1)), store)
            self._group: Any = dist.ProcessGroupGloo(own, self.rank, len(members), timedelta(seconds=seconds))
            self._store: Any = PrefixStore("lines", own)
        except RuntimeError as error:
            advice = "every rank must make this call, unless it is given distributed=False"
            raise NetworkError(f"the ranks did not meet: {advice} ({error})") from error

    def open_store(self) -> Any:
        """Returns a store that these ranks share, for what is no collective.

        It has a connection of its own where torch can make one, since a wait in the store holds up all who share that.
        """
        try:
            return self._store.clone() if hasattr(self._store, "clone") else self._store
        except RuntimeError as error:
            raise NetworkError(f"the job's store cannot be reached ({error})") from error

    def send(self, rank: int, data: bytes, seconds: float) -> None:
        with self._talking_to(rank):
            self._send(rank, data, seconds)

    def receive(self, rank: int, seconds: float) -> memoryview:
        with self._talking_to(rank):
            return self._receive(rank, seconds)

    def deliver(self, ranks: Iterable[int], data: bytes, seconds: float) -> None:
        """Send to each rank that is still there, which must `acknowledge`. The next call notices one that is gone."""
        for rank in ranks:
            with suppress(NetworkError), self._talking_to(rank), suppress(RuntimeError):
                self._send(rank, data, seconds)
                self._receive(rank, seconds)

    def acknowledge(self, rank: int, seconds: float) -> None:
        with suppress(NetworkError):
            self.send(rank, b"\0", seconds)

    def close(self) -> None:
        self._group = None  # which closes its sockets

    def _send(self, rank: int, data: bytes, seconds: float) -> None:
        for part in (np.array([len(data)], np.int64), np.frombuffer(bytearray(data), np.uint8)):
            self._group.send([torch.from_numpy(part)], rank, 0).wait(timedelta(seconds=seconds))

    def _receive(self, rank: int, seconds: float) -> memoryview:
        length = np.zeros(1, np.int64)
        self._group.recv([torch.from_numpy(length)], rank, 0).wait(timedelta(seconds=seconds))
        data = np.empty(length[0], np.uint8)
        self._group.recv([torch.from_numpy(data)], rank, 0).wait(timedelta(seconds=seconds))
        return data.data

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        """Close all links after any fault, so that all ranks raise. Nothing could be read after half a message."""
        if self._group is None:
            raise NetworkError(self._why_closed)
        try:
            yield
        except BaseException as error:
            self.close()
            self._why_closed = (
                f"the link to rank {self._members[rank]} is lost: a rank has ended, closed its client,"
                " or not made the same call. Make a new client on every rank"
            )
            if isinstance(error, RuntimeError):
                raise NetworkError(self._why_closed) from error
            raise
