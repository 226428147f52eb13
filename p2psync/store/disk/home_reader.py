"""Reading the versions in one snapshot and its patches, without changing a file and beside a running node."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

from p2psync.codec.frames import Frame
from p2psync.codec.shares import Share
from p2psync.errors import Error, FormatError, HomeError
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.disk.contents import Version
from p2psync.store.disk.disk_weights import DiskWeights
from p2psync.store.disk.patch_file import PatchFile, frame_in, read_logged
from p2psync.store.disk.patch_log import PREPARED, patch_path
from p2psync.store.disk.patch_outline import read_outline
from p2psync.store.disk.replay import replay
from p2psync.store.disk.snapshot import Packs, SealedManifest, base_path, pack_numbers, pack_path, read_sealed
from p2psync.store.home.home import named_positions, position_name
from p2psync.system.files import RawFile, is_shortage

T = TypeVar("T")
DiskVersion: TypeAlias = Version[DiskWeights]

_TRIES = 20
_MISNAMED = "it holds another version than its name says"


class HomeReader:
    """A read-only view of one snapshot and its log, for export, rollback, pins and the audit.

    It holds its files open, so it can still be read after a compaction has removed them. Damaged files are listed in
    `damaged` and left as they are.
    """

    def __init__(self, snapshot: Path, log: Path, root_key: bytes, share: Share | None = None) -> None:
        """Open the files in these two folders, which may be the same. Versions count as whole if they have `share`."""
        self._share = share
        self.snapshot = snapshot
        self.log = log
        self._root_key = root_key
        for _ in range(_TRIES):
            with suppress(FileNotFoundError):
                # A node changes the base before it drops a pack or a patch, so a race shows in these names.
                before = self._names()
                self._open(*before)
                if self._names() == before:
                    return
        raise HomeError(f"the files in {snapshot} keep changing faster than they can be opened: try again")

    def versions(self) -> Iterator[DiskVersion]:
        """Yield the versions oldest first, as a restart would pass through them. Some may lack segments."""
        return replay(self._base, self._seals, self._start_from, self._apply, self._note_damage)

    def whole_versions(self) -> Iterator[DiskVersion]:
        return (version for version in self.versions() if not version.weights.missing)

    def check_patches(self) -> None:
        """Read every patch against its signed hashes, and add those that fail to `damaged`."""
        for position, patch in self._patches.items():
            if not self._is_as_signed(patch):
                self.damaged.setdefault(patch_path(self.log, position), "it does not match its signed hashes")

    def read_frame(self, position: Position, offset: int) -> Frame:
        return frame_in(self._patches[position].file, offset)

    def _is_as_signed(self, patch: PatchFile) -> bool:
        try:
            return read_logged(patch.file, self._root_key)[1].is_as_signed()
        except FormatError:
            return False

    def _start_from(self, base: SealedManifest) -> DiskVersion:
        return Version(base.seal, DiskWeights.at_base(base.manifest, self, self.packs, self._share))

    def _apply(self, parent: DiskVersion | None, seal: Seal) -> DiskVersion:
        before = None if parent is None else parent.weights
        outline = read_outline(self._patches[seal.position], seal, before)
        return Version(seal, DiskWeights.after_patch(outline, before, self, self.packs, self._share))

    def _note_damage(self, seal: Seal, error: Error) -> None:
        self.damaged[patch_path(self.log, seal.position)] = str(error)

    def _names(self) -> tuple[list[Position], list[int]]:
        return named_positions(self.snapshot, "base"), pack_numbers(self.snapshot)

    def _open(self, bases: list[Position], packs: list[int]) -> None:
        self.damaged: dict[Path, str] = {}  # with the reason
        self.packs = Packs()
        self._patches = dict[Position, PatchFile]()
        self._base: SealedManifest | None = None
        for number in packs:
            self._unless_damaged(pack_path(self.snapshot, number), self._open_pack)
        for position in bases:
            base = self._unless_damaged(base_path(self.snapshot, position), self._read_base)
            self._base = base or self._base
        start = NOTHING if self._base is None else self._base.seal.position
        later = [position for position in named_positions(self.log, "patch") if position > start]
        seals = [self._unless_damaged(patch_path(self.log, position), self._open_patch) for position in later]
        self._seals = [seal for seal in seals if seal is not None]
        # As for a node, a file that cannot be read shows how far it had come, and one under a wrong name does not.
        self.newest_named = max([start, *self._patches, *self._unreadable(bases, later)])
        # An owner may have died between the signer's logging this version and its own. Only the signer's log can tell.
        for position in named_positions(self.log, PREPARED):
            if position > self.newest_named:
                prepared = self._unless_damaged(patch_path(self.log, position, PREPARED), self._open_patch)
                self._seals += [] if prepared is None else [prepared]

    def _unreadable(self, bases: list[Position], patches: list[Position]) -> list[Position]:
        names = {path.stem for path, reason in self.damaged.items() if reason != _MISNAMED}
        return [position for position in (*bases, *patches) if position_name(position) in names]

    def _open_pack(self, path: Path) -> None:
        self.packs.index(RawFile.open(path), path)

    def _read_base(self, path: Path) -> SealedManifest:
        sealed = read_sealed(path, self._root_key)
        _check_name(path, sealed.seal)
        return sealed

    def _open_patch(self, path: Path) -> Seal:
        seal, patch = read_logged(RawFile.open(path), self._root_key, needs_parts=False)
        _check_name(path, seal)
        self._patches[seal.position] = patch
        return seal

    def _unless_damaged(self, path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            return read(path)
        except (FormatError, OSError) as error:
            if isinstance(error, FileNotFoundError) or is_shortage(error):
                raise
            self.damaged[path] = getattr(error, "strerror", None) or str(error)
            return None


def _check_name(path: Path, seal: Seal) -> None:
    if path.stem != position_name(seal.position):
        raise FormatError(_MISNAMED)
