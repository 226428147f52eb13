"""Reading a checkpoint's files, with errors that name the file and the cure."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from p2psync.errors import CheckpointError

_LFS_START = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `CheckpointError` that names the file."""
    try:
        yield
    except OSError as error:
        path = Path(error.filename) if isinstance(error.filename, str) else path
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            raise CheckpointError(
                f"{path} is a link to {os.readlink(path)}, which is missing: download it again, or copy with 'cp -L'"
            ) from error
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_START):
        raise CheckpointError(f"{path} is a git-lfs pointer, not the file itself: run 'git lfs pull' there")


def is_lfs_pointer(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(len(_LFS_START)) == _LFS_START


def read_whole(path: Path, most: int) -> bytes:
    with reading(path):
        if path.stat().st_size > most or not path.is_file():
            raise CheckpointError(f"{path} must be an ordinary file of at most {most:,} bytes")
        content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    return content


def parse_json(path: Path, content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated, or is not valid JSON: {error}") from error
