"""Finding a checkpoint by path or hub id, and opening it whatever its format."""

import os
import re
import warnings
from pathlib import Path

from p2psync.checkpoint.file_names import DCP_METADATA, TORCH_SUFFIXES, is_dcp_file
from p2psync.checkpoint.reader import Checkpoint, CheckpointShard, WeightFile, open_safetensors
from p2psync.checkpoint.rival_weights import check_other_weights
from p2psync.checkpoint.side_files import SIDE_FILES
from p2psync.checkpoint.trainer_layouts import model_folder
from p2psync.checkpoint.weight_files import weight_files
from p2psync.codec.table import Source
from p2psync.errors import CheckpointError
from p2psync.system.holes import has_hole
from p2psync.system.open_writers import refuse_open_writers

PathLike = str | os.PathLike[str]

_INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"  # Transformers' Trainer, when it saves on a signal
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


def locate(checkpoint: PathLike) -> Path:
    """Return a path that exists. OWNER/NAME is a hub id, and is downloaded, unless OWNER is a folder here."""
    text = os.fspath(checkpoint)
    path = Path(os.path.expanduser(text))
    is_hub_id = _HUB_ID.fullmatch(text) and path.suffix not in (".safetensors", *TORCH_SUFFIXES)
    if is_hub_id and not os.path.exists(path.parent):
        return _download(text)
    if not text or not os.path.lexists(path):
        raise CheckpointError(f"there is no checkpoint at {text or repr(text)}")
    return path


def needs_torch(path: Path) -> bool:
    return any(file.suffix in TORCH_SUFFIXES or file.name == DCP_METADATA for file in weight_files(path))


def open_checkpoint(checkpoint: PathLike) -> Source:
    """Open a checkpoint. Refuse one that is certainly unfinished, or whose folder has a second save that differs."""
    path = locate(checkpoint)
    files = weight_files(path)
    refuse_open_writers(files)
    file_with_hole = next(filter(has_hole, files), None)  # before anything is read, which may hide a hole
    opened = Checkpoint(path, _open_shard)
    if path.is_dir():
        folder = model_folder(path)
        refuse_open_writers(place / name for name in opened.table.files for place in {path, folder})
        if (path / _INCOMPLETE_MARKER).exists():
            raise CheckpointError(f"{path} is not finished: its trainer has left {_INCOMPLETE_MARKER} in it")
        check_other_weights(folder, opened, _open_shard)
    if file_with_hole is not None:
        meaning = "it is unfinished, unless its file system stores zeros so"
        warnings.warn(f"{file_with_hole} has holes, which read as zeros: {meaning}", stacklevel=2)
    return opened


def _open_shard(file: WeightFile) -> CheckpointShard:
    if file.path.name == DCP_METADATA:
        from p2psync.tensors.dcp_files import open_dcp

        return open_dcp(file)
    if is_dcp_file(file.path.name):
        return CheckpointShard([], {})  # its tensors came with the metadata
    if file.path.suffix not in TORCH_SUFFIXES:
        return open_safetensors(file)
    from p2psync.tensors.torch_files import open_torch  # torch takes seconds to import

    return open_torch(file)


def _download(repository: str) -> Path:
    import huggingface_hub

    def fetch(*weights: str) -> Path:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=[*weights, *SIDE_FILES, "*.py"]))

    try:
        folder = fetch("model*.safetensors*", "adapter_model.safetensors", "diffusion_pytorch_model*.safetensors*")
        if any(folder.glob("*.safetensors")):
            return folder
        return fetch("pytorch_model*.bin*", "adapter_model.bin")
    except Exception as error:  # the hub's client has no common base for its errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(f"there is no checkpoint at {repository}, here or on the hub ({cause})") from error
