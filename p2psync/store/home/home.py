"""A home: the folder where a node keeps its keys, its invite and its weights. protocol/files.md has the layout."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.codec.packing import Packed, check_format, pack, unpack
from p2psync.codec.shares import Share
from p2psync.errors import Error, FormatError, HomeError, HomeInUseError, InviteError
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING, Position, public_key_of
from p2psync.store.home.pem import encode_checked_key, parse_key
from p2psync.store.retention import Retention
from p2psync.system.files import RawFile, make_folder, remove_temporaries, sync_folder, write_whole
from p2psync.system.text_files import decode_text

logger = logging.getLogger(__name__)

FORMAT = 2  # the newest that this release reads. A home has format 1 until it needs more

T = TypeVar("T")

_MARK = re.compile(r"p2psync home ([0-9]{1,9})(\s.*)?", re.DOTALL)  # a later format may say more
_POSITION = re.compile("-".join(["(0|[1-9][0-9]{0,17})"] * 3))
_POSITION_BYTES = 80  # a copy is written over in place, so all have one length
_MAX_SERIAL = 2**63 - 2**56  # a report's must stay below 2^63
_OWNERS = "nodes"
_LENT_FOLDERS = ".lent-*"
_OWN_NAMES = {
    "format",
    "lock",
    "log",
    "snapshot",
    "kept",
    "scratch",
    "run",
    "addresses",
    "peers",
    "port",
    "serial",
    "reserved",
    "floor",
    "watched",
    "keep_versions",
    "share",
    _OWNERS,
}


def position_name(position: Position) -> str:
    return "-".join(map(str, position))


def parse_position(name: str) -> Position:
    if (match := _POSITION.fullmatch(name)) is None:
        raise ValueError("it names no position")
    return Position(*map(int, match.groups()))


def named_positions(folder: Path, suffix: str) -> list[Position]:
    """List the positions of the files called `P.suffix`, in order. Any other file is not this node's."""
    paths = [path for path in folder.glob(f"*.{suffix}") if _POSITION.fullmatch(path.stem) and path.is_file()]
    return sorted(parse_position(path.stem) for path in paths)


def _checked_position(position: Position) -> str:
    name = position_name(position)
    return f"{name} {blake3(name.encode()).hexdigest(8)}"


def _parse_checked_position(text: str) -> Position:
    position = parse_position(text.partition(" ")[0])
    if text != _checked_position(position):
        raise ValueError("it fails its check")
    return position


def _parse_addresses(text: str) -> list[Address]:
    return list(map(parse_dialable, text.split()))


def _parse_serial(text: str) -> int:
    if not 0 <= int(text) <= _MAX_SERIAL:
        raise ValueError("it is out of range")
    return int(text)


class StoredShare(Packed, frozen=True):
    """What the `share` file says."""

    share: Share | None = None
    since: Position = NOTHING  # the versions up to this one were stored for another share


class Home:
    """A home's path, its lock, and the small files in it.

    Making one touches no file. The node, its clients and the commands each make their own, and only the node holds the
    lock. A file that is damaged raises `HomeError`, unless the node can do without it. `DiskStore` has the weights.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.scratch = self.path / "scratch"  # emptied at each start
        self._lock: RawFile | None = None
        self._has_raised_format = False

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        mark = self._read("format", str)
        if mark is None:
            return False
        if (match := _MARK.fullmatch(mark)) is None:
            raise HomeError(f"{self} is not a p2psync home, or its 'format' file is damaged")
        check_format(int(match[1]), FORMAT, f"the home {self}, by its 'format' file,")
        return True

    def create(self) -> None:
        """Make the folder a home, unless it is one."""
        try:
            make_folder(self.path)
            clashes = _OWN_NAMES.intersection(os.listdir(self.path))
            if self.exists():
                return
            if any(self.path.glob("*.safetensors")):
                raise HomeError(f"{self} holds a checkpoint, and keys must not travel with it: pick another folder")
            if clashes:
                raise HomeError(
                    f"{self} is not a p2psync home, and has a {min(clashes)!r} of its own: pick another folder. "
                    f"If it was one, write 'p2psync home {FORMAT}' to its 'format' file"
                )
            self._write("format", "p2psync home 1")
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise HomeError(f"{self} cannot be used as a home: {reason}") from error

    def raise_format(self) -> None:
        """Call it before writing what release 0.1.0 would misread: a share, or an indexed patch."""
        if not self._has_raised_format:
            self._write("format", f"p2psync home {FORMAT}")
            self._has_raised_format = True

    def lock(self) -> None:
        """Lock the home until this object or its process ends. Raises `HomeInUseError` if a node runs in it."""
        self.create()
        lock = RawFile.open(self.path / "lock", os.O_RDWR | os.O_CREAT)
        if not lock.try_lock():
            raise self.in_use()
        self._lock = lock

    def clear_leftovers(self) -> None:
        """Remove what the last run left half done. `scratch/` itself stays, since a full disk may refuse a new one."""
        self.scratch.mkdir(0o700, exist_ok=True)
        for path in self.scratch.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        remove_temporaries(self.path)
        self._clear_lent_folders()

    @contextmanager
    def lend_folder(self) -> Iterator[Path]:
        """Make a temporary folder for a client.

        Unlike `scratch/`, it outlasts a node's start while the client lives.
        """
        self.create()
        self._clear_lent_folders()
        folder = self / _LENT_FOLDERS.replace("*", secrets.token_hex(8))
        try:
            folder.mkdir(0o700)
            lock = RawFile.create(folder / "lock")
            lock.try_lock()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _clear_lent_folders(self) -> None:
        for folder in self.path.glob(_LENT_FOLDERS):
            with suppress(OSError):  # one with no lock is empty, and may be just being made
                if RawFile.open(folder / "lock", os.O_RDWR).try_lock():
                    shutil.rmtree(folder)

    def in_use(self) -> HomeInUseError:
        return HomeInUseError(f"the home {self} is in use by a running node: stop it, or pick another home")

    def identity(self) -> Ed25519PrivateKey:
        """Return the key of the node's peer id, and make one if there is none."""
        return self._read("identity.key", parse_key) or self._new_key("identity.key")

    def save_identity(self, identity: Ed25519PrivateKey) -> None:
        self._write("identity.key", encode_checked_key(identity))

    def serial(self) -> int:
        """Return a serial number that the last run's reports stayed close to, or 0."""
        return self._read_hint("serial", _parse_serial) or 0

    def save_serial(self, serial: int) -> None:
        self._write("serial", str(serial))

    def root_key(self) -> Ed25519PrivateKey | None:
        return self._read("root.key", parse_key)

    def invite(self) -> Invite | None:
        return self._read("invite", Invite.decode)

    def save_invite(self, invite: Invite) -> None:
        self._write("invite", invite.encode())

    def check_swarm(self, invite: Invite) -> None:
        own = self.invite()
        if own is not None and own.swarm != invite.swarm:
            raise InviteError(f"the invite is for another swarm than the one that {self} belongs to: use another home")

    def own_swarm(self) -> tuple[Invite, Ed25519PrivateKey]:
        """Found a swarm, in a home that is locked and has no invite. A root key that a crash left is used."""
        if self.position("reserved") != NOTHING:
            raise HomeError(f"{self / 'invite'} is missing: put back any copy of this swarm's invite")
        key = self.root_key() or self._new_key("root.key")
        invite = Invite(public_key_of(key), secrets.token_bytes(32))
        self.save_invite(invite)
        return invite, key

    def made_its_swarm(self) -> bool:
        """Whether the swarm was founded here. The root key may since have granted another key and gone offline."""
        return (self / "root.key").exists() or self.position("granted") != NOTHING

    def cannot_publish(self) -> HomeError:
        return HomeError(
            f"{self} has no key to publish to its swarm, as root.key or trainer.key: "
            "give the key, or use the trainer's home or a new one"
        )

    def addresses(self) -> list[Address]:
        """Return the addresses that the invite was told to carry."""
        return self._read("addresses", _parse_addresses) or []

    def peers(self) -> list[Address]:
        """Return the addresses of the last run's neighbours."""
        return self._read_hint("peers", _parse_addresses) or []

    def save_addresses(self, name: Literal["addresses", "peers"], addresses: Iterable[Address]) -> None:
        self._write(name, "\n".join(map(str, addresses)))

    def port(self) -> int | None:
        return self._read_hint("port", lambda text: parse_dialable(f"localhost:{text}").port)

    def save_port(self, port: int) -> None:
        self._write("port", str(port))

    def retention(self) -> Retention | None:
        """Return the stored retention, or None if there is none or it is damaged."""
        return self._read_hint("keep_versions", Retention.parse)

    def save_retention(self, retention: Retention) -> None:
        """Store a retention. If that fails, none is left: the old one might remove versions that this one keeps."""
        (self / "keep_versions").unlink(missing_ok=True)
        self._write("keep_versions", str(retention))

    @property
    def has_share(self) -> bool:
        return (self / "share").is_file()

    def share(self) -> StoredShare:
        """Return the share that the home's files hold. If that file is damaged, they are taken to hold everything."""
        try:
            return unpack((self / "share").read_bytes(), StoredShare, "it")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, FormatError):
            return StoredShare()

    def save_share(self, stored: StoredShare) -> None:
        self.raise_format()
        write_whole(self / "share", pack(stored))

    def owner_home(self, number: int) -> "Home":
        """Return the folder of one of the trainer's owners."""
        return Home(self.path / _OWNERS / str(number))

    def owner_homes(self) -> list["Home"]:
        """Return those of all the owners that a trainer has had, as far as they are on this disk."""
        numbers = [int(path.name) for path in self.path.glob(f"{_OWNERS}/*") if re.fullmatch("[0-9]{1,9}", path.name)]
        return list(map(self.owner_home, sorted(numbers)))

    @property
    def is_owners(self) -> bool:
        share = self.share().share
        return share is not None and share.globs is None

    def trainers_home(self) -> "Home":
        """Return the home that this owner's folder is in."""
        return Home(self.path.parents[1])

    def position(self, name: str) -> Position:
        """Return the later of a saved position and its copy.

        'reserved' is the last position that the trainer handed out, and 'floor' is one that the node once held.
        """
        copy = self._read_hint(f"{name}.copy", _parse_checked_position)
        try:
            return max(self._read(name, _parse_checked_position) or NOTHING, copy or NOTHING)
        except HomeError as error:
            if copy is None:
                raise HomeError(f"{error}. Remove it; a trainer then needs a takeover to go on") from error
            logger.warning("%s; its copy is used", error)
            return copy

    def damaged_copies(self, name: str) -> list[Path]:
        """List those of a position's two files that are damaged."""
        present = [file for file in (name, f"{name}.copy") if (self / file).exists()]
        return [self / file for file in present if self._read_hint(file, _parse_checked_position) is None]

    def save_position(self, name: str, position: Position) -> None:
        self._write(name, _checked_position(position))
        self.copy_position(name, position)

    def copy_position(self, name: str, position: Position) -> None:
        """Write a position's copy, in case its file is damaged or removed. A crash needs none, so it is not synced."""
        line = f"{_checked_position(position):{_POSITION_BYTES - 1}}\n"
        with suppress(OSError):
            file = RawFile.open(self / f"{name}.copy", os.O_WRONLY | os.O_CREAT)
            if file.size > _POSITION_BYTES:
                os.ftruncate(file.descriptor, _POSITION_BYTES)
            file.write(0, line.encode())

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def _read(self, name: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(decode_text((self / name).read_bytes()).strip())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise HomeError(f"{self / name} cannot be read: {error.strerror}") from error
        except (ValueError, TypeError, Error) as error:
            raise HomeError(f"{self / name} is damaged: {error}") from error

    def _read_hint(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Read a file that the node can do without. One that is damaged counts as absent."""
        try:
            return self._read(name, parse)
        except HomeError:
            return None

    def _write(self, name: str, text: str) -> None:
        """Write a file durably. One that is already right is only synced, so that a node can start on a full disk."""
        path = self / name
        if self._read_hint(name, str) == text and not path.stat().st_mode & 0o077:
            RawFile.open(path).sync()
            sync_folder(self.path)
        else:
            write_whole(path, f"{text}\n".encode())

    def _new_key(self, name: str) -> Ed25519PrivateKey:
        key = Ed25519PrivateKey.generate()
        self._write(name, encode_checked_key(key))
        return key
