"""The parts of a file that nobody has written, as after `truncate` or `fallocate`.

They are evidence and no proof: a file system that compresses stores written zeros in the same way.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from p2psync.system.files import RawFile


def has_hole(path: Path) -> bool:
    """Whether a file has a hole. This quick look misses preallocated space that someone has read."""
    with suppress(OSError):
        file = RawFile.open(path, os.O_RDONLY | os.O_NONBLOCK)
        return os.lseek(file.descriptor, 0, os.SEEK_HOLE) < file.size
    return False


def are_zeros_unwritten(file: RawFile, start: int, size: int) -> bool:
    """Whether the pages of zeros that were just read in this range may never have been written."""
    found = os.fstat(file.descriptor)
    if found.st_blocks * 512 < found.st_size:  # all that NFS before 4.2 tells
        return True
    with suppress(OSError):
        if sys.platform == "linux":
            # Preallocated space counts as data while its zeros are in the page cache.
            os.posix_fadvise(file.descriptor, start, size, os.POSIX_FADV_DONTNEED)
        return os.lseek(file.descriptor, start, os.SEEK_HOLE) < min(start + size, found.st_size)
    return False
