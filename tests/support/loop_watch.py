"""Runs inside a node's process: records what its network loop must not do, and stalls its disk on demand.

A test installs it from `sitecustomize`, so it imports nothing of p2psync.
"""

import functools
import os
import stat
import sys
import threading
import time
import traceback

_FILE_EVENTS = {"open", "mmap.__new__", "os.scandir", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.link"}
_PATH_CALLS = ["stat", "lstat", "statvfs"]
_DESCRIPTOR_CALLS = ["read", "write", "pread", "pwrite", "fstat", "fsync", "ftruncate", "close"]


class _Watch:
    """Keeps its notes, and takes its orders, in files beside the node's home."""

    def __init__(self, home):
        self._exists = functools.partial(os.access, mode=os.F_OK)
        self._fstat = os.fstat
        self._write = os.write
        self._home = home
        self._notes = os.open(f"{home}.notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._own = threading.local()
        self._is_serving = False

    def note_if_on_loop(self, what):
        if not self._is_serving or threading.current_thread() is not threading.main_thread():
            return
        if getattr(self._own, "is_noting", False):
            return
        self._own.is_noting = True
        frames = [frame for frame, _ in traceback.walk_stack(None) if "/p2psync/" in frame.f_code.co_filename]
        places = " < ".join(frame.f_code.co_qualname for frame in frames[:4])
        self._write(self._notes, f"{what}: {places}\n".encode())
        self._own.is_noting = False

    def touch_disk(self, what):
        self.note_if_on_loop(what)
        while self._is_serving and self._exists(f"{self._home}.stall"):
            time.sleep(0.02)

    def audit(self, event, arguments):
        if event == "open" and arguments[:2] == (self.reply_to, "w"):
            self.reply_to = None  # the node tells its starter that it serves
            self._is_serving = True
        elif event in _FILE_EVENTS:
            self.touch_disk(f"{event} {arguments[0]}")

    def wrap_path_call(self, name):
        real = getattr(os, name)

        def wrapped(*arguments, **options):
            self.touch_disk(name)
            return real(*arguments, **options)

        setattr(os, name, wrapped)

    def wrap_descriptor_call(self, name):
        real = getattr(os, name)

        def wrapped(descriptor, *arguments):
            mode = self._fstat(descriptor).st_mode
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
                self.touch_disk(name)
            return real(descriptor, *arguments)

        setattr(os, name, wrapped)

    def wrap_lock(self, name):
        """Notes any taking of one of p2psync's own locks, since whether it is contended is a matter of luck."""
        real = getattr(threading, name)
        watch = self

        class WatchedLock:
            def __init__(self):
                self._lock = real()

            def __enter__(self):
                watch.note_if_on_loop(name)
                return self._lock.__enter__()

            def __exit__(self, *error):
                return self._lock.__exit__(*error)

        class Maker(type):
            def __call__(cls):
                is_own = sys._getframe(1).f_globals["__name__"].startswith("p2psync.store")
                return WatchedLock() if is_own else real()

        setattr(threading, name, Maker(name, (), {}))

    def wrap_log(self):
        """A buffered file's writes pass no hook."""
        import logging

        real = logging.FileHandler.emit

        def emit(handler, record):
            self.touch_disk("log")
            real(handler, record)

        logging.FileHandler.emit = emit

    def start(self):
        real_dup = os.dup

        def first_dup(descriptor):  # of stdout, which the node keeps for its reply
            os.dup = real_dup
            self.reply_to = real_dup(descriptor)
            return self.reply_to

        self.reply_to = None
        os.dup = first_dup
        sys.addaudithook(self.audit)
        for name in _PATH_CALLS:
            self.wrap_path_call(name)
        for name in _DESCRIPTOR_CALLS:
            self.wrap_descriptor_call(name)
        self.wrap_lock("Lock")
        self.wrap_lock("RLock")
        self.wrap_log()


if "p2psync.node.main" in " ".join(sys.orig_argv):
    _Watch(sys.orig_argv[-1]).start()
