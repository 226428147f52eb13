"""A look at the base model that an adapter names, to see whether the trainer still holds the same."""

import json
from pathlib import Path

import torch
from transformers.utils import cached_file

from p2psync.checkpoint.reader import WeightFile, open_safetensors
from p2psync.errors import CheckpointError
from p2psync.tensors import views
from p2psync.tensors.capturing.items import HostItem

_ROUNDING = 2**-8  # the most that a cast to bf16 or fp16 moves a matrix, as a share of its norm


def differs_from_stored(base: str, revision: str | None, name: str, weight: torch.Tensor) -> bool:
    """Whether `weight` is further from the base's tensor of that name than a cast would take it.

    False if this host lacks that tensor, in a folder or in the hub's cache. Nothing is downloaded.
    """
    stored = _stored_tensor(base, revision, name)
    if stored is None or stored.shape != weight.shape or stored.element_size() < 2:
        return False
    stored = stored.float()
    return bool((weight.float().cpu() - stored).norm() > _ROUNDING * stored.norm())


def _stored_tensor(base: str, revision: str | None, name: str) -> torch.Tensor | None:
    def find(file: str) -> str | None:
        options = {"revision": revision, "local_files_only": True, "_raise_exceptions_for_missing_entries": False}
        path: str | None = cached_file(base, file, **options, _raise_exceptions_for_connection_errors=False)
        return path

    try:
        path = find("model.safetensors")
        if path is None and (index := find("model.safetensors.index.json")):
            path = find(json.loads(Path(index).read_bytes())["weight_map"][name])
        if path is None:
            return None
        for entry, read in open_safetensors(WeightFile(Path(path))).tensors:
            if entry.name == name:
                tensor = views.empty_for(entry)
                HostItem(entry, read).read_into(views.bytes_of(tensor))
                return tensor
    except (OSError, ValueError, KeyError, CheckpointError):
        pass
    return None
