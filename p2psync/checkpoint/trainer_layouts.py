"""Where in a step's folder each trainer saves its model, and which step a folder's name stands for."""

import os
import re
from pathlib import Path

from p2psync.checkpoint.file_names import is_dcp_file

_VERL_FOLDERS = ("actor/huggingface", "huggingface")
_DCP_FOLDERS = ("pytorch_model_fsdp_0", "trainer", "model")  # of Accelerate, of prime-rl, and of slime under FSDP
_WHOLE_MODEL = re.compile(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin(\.index\.json)?")
_ONE_TORCH_FILE = re.compile(r"(?!.*rank)(?!data\.pt).*\.(pt|pth|bin|ckpt)")  # verl's are shards, and its data loader
_STEP = re.compile(r"(?:^|(?<![a-z])(?:checkpoint|ckpt|step|iter|iteration|weight_v)[-_=]?)([0-9]{1,15})(?:\.[a-z]+)?$")


def model_folder(path: Path) -> Path:
    """Returns the folder inside `path` that has the model, or `path` itself."""
    if _has_a_whole_model(path) or is_dcp(path):
        return path
    inner = [path / name for name in _VERL_FOLDERS if os.path.isdir(path / name)]
    inner += [path / name for name in _DCP_FOLDERS if is_dcp(path / name)]
    with_weights = [folder for folder in inner if _has_a_whole_model(folder) or is_dcp(folder)]
    if with_weights or any(map(_ONE_TORCH_FILE.fullmatch, _names_in(path))):
        return with_weights[0] if with_weights else path
    return inner[0] if inner else path


def is_dcp(folder: Path) -> bool:
    """Whether torch.distributed.checkpoint has saved the folder's model, or has begun to."""
    return any(map(is_dcp_file, _names_in(folder))) and not _has_a_whole_model(folder)


def step_of(path: Path) -> int | None:
    """Returns the training step in a name like checkpoint-25 or global_step_25, also from a model's folder in one."""
    parts = Path(os.path.abspath(path)).parts
    for inner in (*_VERL_FOLDERS, "actor", *_DCP_FOLDERS):
        tail = tuple(inner.split("/"))
        if parts[-len(tail) :] == tail:
            parts = parts[: -len(tail)]
            break
    found = _STEP.search(parts[-1].lower())
    return None if found is None else int(found[1])


def _has_a_whole_model(folder: Path) -> bool:
    return any(map(_WHOLE_MODEL.fullmatch, _names_in(folder)))


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # whoever reads it next says why
        return []
