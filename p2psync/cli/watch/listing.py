"""What a training folder holds, from names, sizes and times alone."""

import os
import re
from contextlib import suppress
from pathlib import Path

from p2psync.checkpoint.file_names import UNFINISHED, indexed_name, is_dcp_file, is_shard, may_hold_weights
from p2psync.checkpoint.side_files import is_side_file
from p2psync.checkpoint.trainer_layouts import model_folder
from p2psync.cli.ui.ordering import natural_order
from p2psync.codec.table import TEMPLATES

Stamp = list[tuple[bytes, int, int]]  # each file's name, size and time in nanoseconds


def possible_checkpoints(folder: Path) -> list[Path]:
    """Lists the folders and the files of weights, in order."""
    try:
        paths = [path for path in folder.iterdir() if os.path.isdir(path) or may_hold_weights(path.name)]
    except FileNotFoundError:
        return []
    return sorted(paths, key=lambda path: natural_order(path.name))


def numbered_in(folder: Path) -> list[Path]:
    return list(filter(has_number, possible_checkpoints(folder)))


def has_number(path: Path) -> bool:
    """A checkpoint needs one, as a trainer also writes folders like `runs`."""
    return re.search("[0-9]", path.name) is not None


def inner_checkpoint(path: Path) -> Path | None:
    """Returns a numbered checkpoint that lies inside a folder, as in a trainer's folder `broadcasts`."""
    with suppress(OSError):
        last = numbered_in(path)[-1:]
        return next((inner for inner in last if weights_in(stamp_of(inner))), None)
    return None


def why_ignored(path: Path) -> str | None:
    if UNFINISHED.search(path.name):
        return "its name marks it as unfinished"
    if is_shard(path.name) and not os.path.isdir(path):
        return "it is one shard of a model. Save each model in a folder with a number in its name"
    target = Path(os.path.realpath(path))
    is_beside = target != path and target.parent == path.parent
    if is_beside and re.search("[0-9]", target.name) and not UNFINISHED.search(target.name):
        return f"it is a link to {target.name}"
    if not has_number(path):
        return "its name has no number to put it in order by. Publish it by name"
    return None


def stamp_of(path: Path) -> Stamp:
    """Lists a checkpoint's files, so that any change to them shows."""
    files: dict[str, Path] = {}
    with suppress(OSError):
        files |= {file.name: file for file in (path.iterdir() if path.is_dir() else [path])}
        if (inner := model_folder(path)) != path:
            files = {name: file for name, file in files.items() if not may_hold_weights(name)}
            files |= {file.name: file for file in inner.iterdir()}
        if TEMPLATES in files:
            files |= {f"{TEMPLATES}/{file.name}": file for file in files[TEMPLATES].iterdir()}
    stamp = []
    for name, file in sorted(files.items()):
        with suppress(OSError):  # one broken link must not hide that the rest is changing
            found = file.stat()
            stamp.append((os.fsencode(name), found.st_size, found.st_mtime_ns))
    return stamp


def weights_in(stamp: Stamp) -> Stamp:
    """The files of weights, and their indexes."""
    return [file for file in stamp if _is_weights_or_index(os.fsdecode(file[0]))]


def _is_weights_or_index(name: str) -> bool:
    return may_hold_weights(indexed_name(name) or name) or is_dcp_file(name)


def side_files_in(stamp: Stamp) -> Stamp:
    """The side files, and all code, since only the other files tell which of it travels."""
    return [file for file in stamp if is_side_file(os.fsdecode(file[0])) or file[0].endswith(b".py")]


def saved_at(stamp: Stamp) -> int:
    return max((when for *_, when in stamp), default=0)


def index_saved_at(stamp: Stamp) -> int | None:
    return max((when for name, _, when in stamp if indexed_name(os.fsdecode(name))), default=None)


def inode_of(path: Path) -> int:
    """0 if it is gone."""
    with suppress(OSError):
        return path.stat().st_ino % 2**63
    return 0
