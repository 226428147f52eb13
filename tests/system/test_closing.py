"""Closing files in the background."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from p2psync.system.closing import close_in_background
from p2psync.system.files import RawFile
from tests.support.processes import PATIENCE


def test_only_a_thread_that_asks_has_its_files_closed_by_another(tmp_path, monkeypatch):
    closers = {}
    real_close = os.close

    def close(descriptor):
        closers.pop(descriptor, SimpleQueue()).put(threading.current_thread())
        real_close(descriptor)

    def is_closed_by_its_own_thread():
        file = RawFile.create(tmp_path / "file")
        closer = closers.setdefault(file.descriptor, SimpleQueue())
        del file
        return closer.get(timeout=PATIENCE) is threading.current_thread()

    monkeypatch.setattr(os, "close", close)
    with ThreadPoolExecutor(1, initializer=close_in_background) as loop:
        assert not loop.submit(is_closed_by_its_own_thread).result()
        assert is_closed_by_its_own_thread()
