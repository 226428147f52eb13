"""Finding a checkpoint by path or hub id, and opening it whatever its format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2psync.codec.table import Source
from p2psync.errors import CheckpointError
from p2psync.store.checkpoint import (
    SIDE_FILES,
    TORCH_SUFFIXES,
    Checkpoint,
    file_entry,
    refuse_lfs_pointer,
    side_files,
    weight_files,
)

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


def locate(checkpoint: PathLike) -> Path:
    """A path that exists. OWNER/NAME is a hub id, and is downloaded, unless OWNER is a folder here."""
    text = os.fspath(checkpoint)
    path = Path(text).expanduser()
    is_hub_id = _HUB_ID.fullmatch(text) and path.suffix not in (".safetensors", *TORCH_SUFFIXES)
    if is_hub_id and not path.parent.exists():
        return _download(text)
    if not text or not path.exists():
        raise CheckpointError(f"there is no checkpoint at {text or repr(text)}")
    return path


def needs_torch(path: Path) -> bool:
    return weight_files(path)[0].suffix in TORCH_SUFFIXES


def open_checkpoint(checkpoint: PathLike) -> Source:
    path = locate(checkpoint)
    if not needs_torch(path):
        return Checkpoint(path)
    from p2psync.client.tensors import TensorSource

    state = {name: tensor for file in weight_files(path) for name, tensor in _load_torch(file).items()}
    files = side_files(path) if path.is_dir() else {}
    return TensorSource(state, {file_entry(name, content): content for name, content in files.items()})


def _load_torch(path: Path) -> Mapping[str, "torch.Tensor"]:
    import torch

    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    refuse_lfs_pointer(path, start)
    try:
        state: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except Exception as error:  # torch raises all kinds, with pages of advice to turn the safety off
        raise CheckpointError(f"{path} is truncated or damaged, or holds objects other than tensors") from error
    for wrapper in ("state_dict", "model", "model_state_dict"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise CheckpointError(f"{path} is not a state dict: it must map names to tensors")
    return state


def _download(repository: str) -> Path:
    import huggingface_hub

    def fetch(*weights: str) -> Path:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=[*weights, *SIDE_FILES, "*.py"]))

    try:
        folder = fetch("model*.safetensors*", "adapter_model.safetensors")
        return folder if any(folder.glob("*.safetensors")) else fetch("pytorch_model*.bin*", "adapter_model.bin")
    except Exception as error:  # the hub's client has no common base for its errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(f"there is no checkpoint at {repository}, here or on the hub ({cause})") from error
