"""Keeping a version on disk without a copy, as hard links to the files that rebuild it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.store.disk.patch_log import patch_path
from p2psync.store.disk.snapshot import base_path, pack_numbers, pack_path
from p2psync.store.home.home import Home


def link_version(home: Home, base: Position, patches: Iterable[Seal], folder: Path) -> None:
    """Link the home's packs, this base and these patches into `folder`, where a `HomeReader` can read them.

    It syncs nothing, and passes over a file that is gone: that is damage or a race with a compaction, and callers find
    those by other means.
    """
    snapshot = home / "snapshot"
    files = [pack_path(snapshot, number) for number in pack_numbers(snapshot)]
    if base != NOTHING:
        files.append(base_path(snapshot, base))
    files.extend(patch_path(home / "log", seal.position) for seal in patches)
    for path in files:
        with suppress(FileNotFoundError):
            os.link(path, folder / path.name)
