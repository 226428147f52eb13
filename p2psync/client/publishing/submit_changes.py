"""Capturing what differs from the node's weights, and submitting those changes to the node."""

from collections.abc import Iterable
from pathlib import Path
from types import NoneType

from p2psync.codec.choice import CodecSetting
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import NeedRoom, Submit
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import ChangeWriter
from p2psync.system.files import RawFile
from p2psync.system.memory import release_freed_memory
from p2psync.tensors.capturing.capture import Capture, CaptureCache
from p2psync.tensors.capturing.items import CaptureItem


class ChangeSubmitter:
    """Owns the memory that changes travel in, from one version to the next. `VersionBuilder` calls it."""

    def __init__(self, scratch: Path, codec: CodecSetting) -> None:
        self._scratch = scratch
        self._codec = codec
        self._spent: ChangeWriter | None = None  # the node has done with it by the time it grants the next lease
        self._cache = CaptureCache()

    def submit(
        self, lease: Lease, batches: Iterable[Iterable[CaptureItem]], step: int | None, threads: int
    ) -> tuple[Position, Capture, float]:
        """Capture the batches and submit them. Each is captured whole before the next is asked for.

        Return the new position, the finished capture, and the share of fp32 values that changed.
        """

        def reserve_space(model_bytes: int, spill_bytes: int, file: RawFile | None) -> None:
            lease.connection.call(NeedRoom(model_bytes, spill_bytes), NoneType, [] if file is None else [file])

        capture = Capture(lease.weights, self._scratch, threads, self._spent, reserve_space, self._cache)
        for items in batches:
            capture.add(items)
        table, changes, fp32_share_changed = capture.finish()
        self._spent = capture.writer if capture.writer.is_in_memory else None
        is_same_table = lease.weights is not None and table is lease.weights.table
        new_table = b"" if is_same_table else table.compressed
        request = Submit(new_table, changes.encode_slots(), step, self._codec)
        position, _ = lease.connection.call(request, Position, [changes.file])
        if not is_same_table:
            release_freed_memory()
        return position, capture, fp32_share_changed
