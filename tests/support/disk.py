"""A disk that can lose power or fill up.

It records each change under a folder while the real calls go through, and can then tell what the folder might hold
after a crash at any of them. Data is safe once its file was synced, and a name once its folder was.
"""

import errno
import os
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest

_NEEDS_SPACE = {"create", "mkdir", "write", "sync", "rename", "link"}


class Killed(BaseException):
    """As after `kill -9`, no later call has any effect."""


class Inode:
    def __init__(self, is_folder):
        self.is_folder = is_folder


class Write(NamedTuple):
    offset: int
    data: bytes


class Operation(NamedTuple):
    kind: str
    label: str
    # By inode: a Write, a new size, or a folder's changed names. None for a sync.
    changes: dict


class Disk:
    def __init__(self, folder):
        """The folder must be empty."""
        self.folder = folder
        self.root = Inode(True)
        self.operations = []
        self.before = lambda kind, label: None  # may raise, and the operation then does not happen
        self.ignores_sync = lambda label: False
        self._inodes = {_identity(os.stat(folder)): self.root}
        self._labels = {self.root: ""}

    @contextmanager
    def recording(self):
        names = ("open", "pwrite", "ftruncate", "fsync", "replace", "rename", "link", "unlink", "rmdir", "mkdir")
        self._real = {name: getattr(os, name) for name in names}
        with pytest.MonkeyPatch.context() as patched, ExitStack() as self._held:
            for name in names:
                patched.setattr(os, name, getattr(self, f"_{name}"))
            patched.delattr("fcntl.F_FULLFSYNC", raising=False)
            yield self
        assert self.image(len(self.operations)) == read_image(self.folder), "a change went unrecorded"

    def kill_at(self, count):
        def before(kind, label):
            if len(self.operations) >= count:
                raise Killed

        self.before = before

    def fill_at(self, count, stays_full):
        """From that operation on, or for that one alone. A write gets half of its bytes in first."""

        def before(kind, label):
            if len(self.operations) >= count and kind in _NEEDS_SPACE:
                if not stays_full:
                    self.recover()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        self.before = before

    def recover(self):
        self.before = lambda kind, label: None

    def points_needing_space(self):
        return [count for count, operation in enumerate(self.operations) if operation.kind in _NEEDS_SPACE]

    def image(self, count, unsynced=lambda at, change: change):
        """Each path's bytes, or None for a folder. `unsynced` says what is left of a change that was not synced."""
        operations = self.operations[:count]
        synced_at = {inode: at for at, it in enumerate(operations) if it.kind == "sync" for inode in it.changes}
        history = {}
        for at, operation in enumerate(operations):
            for inode, change in operation.changes.items():
                left = change if change is None or at < synced_at.get(inode, -1) else unsynced(at, change)
                if left is not None:
                    history.setdefault(inode, []).append(left)
        return dict(_walk(self.root, "", history))

    def crashes(self, count):
        """Ways in which the folder may be found after this many operations, by name."""
        last = count - 1
        random = Random(count)

        def is_names(change):
            return isinstance(change, dict)

        def torn(rest):
            def tear(at, change):
                if at != last or not isinstance(change, Write):
                    return change
                half = len(change.data) // 2
                return Write(change.offset, change.data[:half] + rest * (len(change.data) - half))

            return tear

        ways = {
            "power cut": lambda at, change: None,
            "kill -9": lambda at, change: change,
            "last write cut short": torn(b""),
            "last write half zeros": torn(b"\0"),
            "names without data": lambda at, change: change if is_names(change) else None,
            "only the last change": lambda at, change: change if at == last else None,
            "some names": lambda at, change: change if not is_names(change) or random.random() < 0.5 else None,
            "some of everything": lambda at, change: change if random.random() < 0.5 else None,
        }
        return {name: self.image(count, unsynced) for name, unsynced in ways.items()}

    def _do(self, kind, label, changes, call):
        self.before(kind, label)
        result = call()
        self.operations.append(Operation(kind, label, changes))
        return result

    def _of(self, descriptor):
        return self._inodes.get(_identity(os.fstat(descriptor)))

    def _place(self, path, dir_fd=None):
        """The folder, if it is on this disk; the name in it; and a label for both."""
        parent, name = os.path.split(path)
        try:
            folder = self._inodes.get(_identity(os.stat(parent or ".", dir_fd=dir_fd)))
        except OSError:
            folder = None
        return folder, name, os.path.join(self._labels.get(folder, ""), name)

    def _make(self, kind, path, dir_fd, call):
        folder, name, label = self._place(path, dir_fd)
        if folder is None or os.access(path, os.F_OK, dir_fd=dir_fd):
            return call()
        inode = Inode(kind == "mkdir")
        result = self._do(kind, label, {folder: {name: inode}}, call)
        descriptor = self._real["open"](path, os.O_RDONLY, dir_fd=dir_fd)
        self._held.callback(os.close, descriptor)  # so that no other file gets its inode number
        self._inodes[_identity(os.fstat(descriptor))] = inode
        self._labels[inode] = label
        return result

    def _open(self, path, flags, mode=0o777, *, dir_fd=None):
        def call():
            return self._real["open"](path, flags & ~os.O_TRUNC, mode, dir_fd=dir_fd)

        descriptor = self._make("create", path, dir_fd, call) if flags & os.O_CREAT else call()
        if flags & os.O_TRUNC and os.fstat(descriptor).st_size:
            self._ftruncate(descriptor, 0)
        return descriptor

    def _mkdir(self, path, mode=0o777, *, dir_fd=None):
        self._make("mkdir", path, dir_fd, lambda: self._real["mkdir"](path, mode, dir_fd=dir_fd))

    def _pwrite(self, descriptor, data, offset):
        if (inode := self._of(descriptor)) is None:
            return self._real["pwrite"](descriptor, data, offset)
        data = bytes(data)
        label = self._labels[inode]
        try:
            self.before("write", label)
        except OSError:
            self._write(inode, descriptor, data[: len(data) // 2], offset)
            raise
        return self._write(inode, descriptor, data, offset)

    def _write(self, inode, descriptor, data, offset):
        written = self._real["pwrite"](descriptor, data, offset)
        self.operations.append(Operation("write", self._labels[inode], {inode: Write(offset, data[:written])}))
        return written

    def _ftruncate(self, descriptor, size):
        if (inode := self._of(descriptor)) is None:
            return self._real["ftruncate"](descriptor, size)
        return self._do(
            "truncate", self._labels[inode], {inode: size}, lambda: self._real["ftruncate"](descriptor, size)
        )

    def _fsync(self, descriptor):
        if (inode := self._of(descriptor)) is not None and not self.ignores_sync(self._labels[inode]):
            self._do("sync", self._labels[inode], {inode: None}, lambda: None)

    def _replace(self, source, target):
        (old_folder, old_name, _), (folder, name, label) = self._place(source), self._place(target)
        if folder is None:
            self._real["replace"](source, target)
            return
        inode = self._inodes[_identity(os.stat(source))]
        changes = {old_folder: {old_name: None}}
        changes.setdefault(folder, {})[name] = inode
        self._do("rename", label, changes, lambda: self._real["replace"](source, target))
        self._labels[inode] = label

    _rename = _replace

    def _link(self, source, target):
        folder, name, label = self._place(target)
        if folder is None:
            self._real["link"](source, target)
            return
        inode = self._inodes[_identity(os.stat(source))]
        self._do("link", label, {folder: {name: inode}}, lambda: self._real["link"](source, target))

    def _remove(self, kind, path, dir_fd):
        folder, name, label = self._place(path, dir_fd)
        if folder is None or not os.access(path, os.F_OK, dir_fd=dir_fd):
            self._real[kind](path, dir_fd=dir_fd)
            return
        with suppress(Killed):  # a finalizer could not pass it on, and the next call raises it again
            self._do(kind, label, {folder: {name: None}}, lambda: self._real[kind](path, dir_fd=dir_fd))

    def _unlink(self, path, *, dir_fd=None):
        self._remove("unlink", path, dir_fd)

    def _rmdir(self, path, *, dir_fd=None):
        self._remove("rmdir", path, dir_fd)


def _identity(status):
    return status.st_dev, status.st_ino


def _walk(folder, prefix, history):
    names = {}
    for change in history.get(folder, ()):
        names |= change
    for name, inode in names.items():
        if inode is not None and inode.is_folder:
            yield prefix + name, None
            yield from _walk(inode, f"{prefix}{name}/", history)
        elif inode is not None:
            yield prefix + name, _content(history.get(inode, ()))


def _content(changes):
    content = bytearray()
    for change in changes:
        if isinstance(change, Write):
            content.extend(bytes(max(change.offset - len(content), 0)))
            content[change.offset : change.offset + len(change.data)] = change.data
        else:
            content = content[:change].ljust(change, b"\0")
    return bytes(content)


def quick_folder():
    """In memory if possible: on ext4, each file that is written over waits for the disk, synced or not."""
    return tempfile.TemporaryDirectory(prefix="p2psync-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def read_image(folder):
    return {str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes() for path in folder.rglob("*")}


def write_image(image, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in sorted(image.items()):
        if content is None:
            Path(folder, name).mkdir()
        else:
            Path(folder, name).write_bytes(content)
