"""Versions kept on disk for peers that are too slow for a moving head.

A pin is a folder of hard links to the snapshot and the log. It takes no memory for weights, and no disk until the
store drops those files. Any thread may call these methods, beside the one that changes the store.
"""

import logging
import shutil
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from p2psync.codec import dense
from p2psync.errors import Error, MismatchError
from p2psync.protocol.messages import ManifestData, SegmentData
from p2psync.protocol.records import NOTHING, Position, Seal, open_seal
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.eviction import PinUser
from p2psync.store.disk.hard_links import link_version
from p2psync.store.disk.home_reader import HomeReader
from p2psync.store.home.home import named_positions
from p2psync.store.store import Store

logger = logging.getLogger(__name__)

MAX_PINS = 2
IDLE_SECONDS = 120.0
LIFE_SECONDS = 12 * 3600.0

_REPEAT_SECONDS = 10.0  # a request this soon after the last may have crossed its answer
_TRIES = 3


class _PinnedVersion:
    """One pinned version: its folder of hard links, and an index of them that is built on first use."""

    def __init__(self, folder: Path, root_key: bytes, seal: Seal, manifest: ManifestData, now: float) -> None:
        self.folder = folder
        self.seal = seal
        self.manifest = manifest
        self.made_at = now
        self._root_key = root_key
        self._weights: DiskWeights | None = None
        self._is_indexed = False
        self._indexing = threading.Lock()

    def serve(self, table: bytes, index: int) -> SegmentData | None:
        with self._indexing:  # only now, since a peer may find from the manifest that patches are cheaper
            if not self._is_indexed:
                self._weights = self._index()
                self._is_indexed = True
        weights = self._weights
        if weights is None or weights.table.digest != table or not weights.has(index):
            return None
        content = weights.read(index)
        return SegmentData(
            table, index, self.seal.position, dense.encode(content, weights.table.segments[index].layout)
        )

    def _index(self) -> DiskWeights:
        reader = HomeReader(self.folder, self.folder, self._root_key)
        for seal, weights in reader.versions():
            if seal.raw == self.seal.raw:
                return weights
        raise MismatchError("the snapshot and the log do not lead to it")


class _PinHold(NamedTuple):
    """One peer's use of a pin."""

    pin: _PinnedVersion
    asked_at: float
    used_at: float


class Pins:
    """Serves manifests and segments from the version that is pinned for a peer, or else from the store.

    It owns the pins' folders in `scratch/`. `Uploads` has one for the node's peers, and a mirror's upload has its own.
    A peer that can be given no pin is served like any other, and learns that from the positions of its segments.
    """

    def __init__(self, store: Store, root_key: bytes, user: PinUser = "peers") -> None:
        self._store = store
        self._root_key = root_key
        self._pins: list[_PinnedVersion] = []
        self._holds: dict[str, _PinHold] = {}
        self._lock = threading.Lock()
        store.disk.eviction.drop_pins[user] = self._drop_all

    def serve_manifest(self, peer: str, origin: bool, pin_after: Position | None, now: float) -> ManifestData | None:
        """End the peer's earlier pin and return a manifest. With `pin_after`, try to pin a version after that."""
        with self._lock:
            hold = self._holds.pop(peer, None)
            is_repeat = hold is not None and now < hold.asked_at + _REPEAT_SECONDS
            if hold is not None and is_repeat and pin_after is not None and hold.pin.seal.position > pin_after:
                self._holds[peer] = hold
                return hold.pin.manifest
            self._free_unheld()
            if pin_after is not None and not origin and (pin := self._pin_after(pin_after, now)):
                self._holds[peer] = _PinHold(pin, now, now)
                return pin.manifest
        return self._store.serve_manifest(origin)

    def serve_segment(self, peer: str, table: bytes, index: int, now: float) -> SegmentData:
        if (hold := self._holds.get(peer)) is not None:
            try:
                segment = hold.pin.serve(table, index)
            except (Error, OSError) as error:
                logger.warning("pinned version %d cannot be read: %s", hold.pin.seal.position.version, error)
                segment = None
            if segment is not None:
                with self._lock:
                    if self._holds.get(peer) is hold:
                        self._holds[peer] = hold._replace(used_at=now)
                return segment
        return self._store.serve_segment(table, index)

    def expire(self, now: float) -> None:
        """End the holds that are idle or too old, and remove the pins that nobody holds."""
        with self._lock:
            self._holds = {
                peer: hold
                for peer, hold in self._holds.items()
                if now < min(hold.used_at + IDLE_SECONDS, hold.pin.made_at + LIFE_SECONDS)
            }
            self._free_unheld()

    def _drop_all(self) -> bool:
        with self._lock:
            had_any = bool(self._pins)
            self._holds = {}
            self._free_unheld()
        return had_any

    def _free_unheld(self) -> None:
        held = {hold.pin for hold in self._holds.values()}
        for pin in [pin for pin in self._pins if pin not in held]:
            self._pins.remove(pin)
            shutil.rmtree(pin.folder, ignore_errors=True)

    def _pin_after(self, position: Position, now: float) -> _PinnedVersion | None:
        """Return the newest pin if it is after `position`. The held version is pinned first, if it is newer."""
        held = self._store.held
        newest = max([position, *(pin.seal.position for pin in self._pins)])
        if held is not None and held.position > newest and len(self._pins) < MAX_PINS:
            try:
                if pin := self._pin_held(now):
                    self._pins.append(pin)
            except OSError as error:
                logger.warning("no version can be pinned for a slow peer: %s", error)
        if self._pins and self._pins[-1].seal.position > position:
            return self._pins[-1]
        return None

    def _pin_held(self, now: float) -> _PinnedVersion | None:
        """Pin the held version while the store goes on.

        The store moves its base before it drops a file, so a race shows as a change of base.
        """
        for _ in range(_TRIES):
            bases = self._bases()
            manifest = self._store.serve_manifest(origin=False)
            if manifest is None:
                return None
            seal = open_seal(manifest.seal, self._root_key)
            folder = Path(tempfile.mkdtemp(prefix="pin-", dir=self._store.home.scratch))
            is_whole = False
            try:
                is_whole = self._link(folder, bases, seal) and self._bases() == bases
            finally:
                if not is_whole:
                    shutil.rmtree(folder, ignore_errors=True)
            if is_whole:
                return _PinnedVersion(folder, self._root_key, seal, manifest, now)
        return None

    def _bases(self) -> list[Position]:
        return named_positions(self._store.home / "snapshot", "base")

    def _link(self, folder: Path, bases: list[Position], seal: Seal) -> bool:
        """Link a version's files. Returns False if they have moved past it, as when the store is skipping ahead."""
        store = self._store
        base = max(bases, default=NOTHING)
        run = [logged for logged in store.log.run_ending_at(seal) if logged.position > base]
        starts_from = run[0].header.parent if run else seal.position
        if starts_from not in (base, NOTHING):
            return False
        link_version(store.home, base, run, folder)
        return True
