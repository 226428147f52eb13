"""Where the node of a home listens for its clients."""

import os
import stat
from pathlib import Path

from blake3 import blake3

from p2psync import errors
from p2psync.store.home.home import Home

_MAX_SOCKET_PATH = 100  # macOS allows 104 bytes, Linux 108


def socket_path(home: Home) -> Path:
    """Return the path of the node's socket, in a folder that only this user can enter, and make that folder.

    It is inside the home, unless that path is too long for a socket.
    """
    path = home / "run" / "node.sock"
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        # Not $TMPDIR: every process of this user must arrive at the same place.
        path = Path(f"/tmp/p2psync-{os.getuid()}", blake3(os.fsencode(home.path)).hexdigest(12))
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        found = path.parent.lstat()
    except OSError as error:
        raise errors.HomeError(f"{path.parent} cannot be used: {error.strerror}") from error
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise errors.HomeError(f"{path.parent} is not a folder of this user's")
    if found.st_mode & 0o077:
        path.parent.chmod(0o700)
    return path
