"""Which files of a checkpoint's folder hold its weights: one file, or the shards that an index names."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from p2psync.checkpoint.dcp_metadata import dcp_weights
from p2psync.checkpoint.file_access import parse_json, read_whole, reading
from p2psync.checkpoint.file_names import (
    DCP_METADATA,
    TORCH_SUFFIXES,
    indexed_name,
    is_dcp_file,
    is_piece_of_something_else,
    is_provisional,
    is_shard,
    may_hold_weights,
    shard_count,
    unsharded,
)
from p2psync.checkpoint.trainer_layouts import is_dcp, model_folder
from p2psync.errors import CheckpointError

_MAX_INDEX_BYTES = 200_000_000
_WEIGHT_NAMES = (
    *("model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "adapter_model.bin", "pytorch_model_fsdp.bin"),
)
_FULL_MODEL_NAMES = ("model.safetensors", "pytorch_model.bin")


def weight_files(path: Path) -> dict[Path, list[str]]:
    """Find the files that hold tensors, each with the tensors that an index promises. Safetensors are preferred."""
    if not os.path.lexists(path):
        raise CheckpointError(f"there is no checkpoint at {path}")
    if not os.path.isdir(path):
        if is_shard(path.name):
            raise CheckpointError(f"{path} is one shard of a model: name the folder that has them all, and their index")
        if is_dcp_file(path.name):
            raise CheckpointError(f"{path} is one file of a torch.distributed.checkpoint: name its folder")
        return {path: []}
    path = model_folder(path)
    if is_dcp(path):
        data = {chunk.file for tensor in dcp_weights(path).values() for chunk in tensor.chunks}
        return {path / name: [] for name in [DCP_METADATA, *sorted(data)]}
    with reading(path):
        names = sorted(os.listdir(path))
    has_adapter = "adapter_config.json" in names
    for name in names:
        if has_adapter and (indexed_name(name) or name) in _FULL_MODEL_NAMES:
            raise CheckpointError(
                f"{path} is ambiguous: it has both a model ({name}) and an adapter's adapter_config.json."
                " Give each a folder of its own"
            )
    indexes = _indexes(names)
    usual = next((name for name in _WEIGHT_NAMES if name in names or name in indexes), None)
    name = usual or _only_weights(path, list(filter(may_hold_weights, names)), list(indexes))
    if name not in names:
        return _shards(path / indexes[name])
    # Saving into a used folder leaves the old layout behind, and a loader would take the stale one silently.
    shards = [each for each in names if unsharded(each) == name != each]
    if shards and name in indexes:
        raise CheckpointError(f"{path} has both {name} and shards with an index, like {shards[0]}: remove the older")
    return {path / name: []}


def _indexes(names: list[str]) -> dict[str, str]:
    """Map the name that a model would have as one file to its index. A plain one wins over a variant like fp16."""
    indexes: dict[str, str] = {}
    for name in sorted(names, key=len):
        if (whole := indexed_name(name)) and may_hold_weights(whole):
            indexes.setdefault(whole, name)
    return indexes


def _only_weights(folder: Path, names: list[str], indexed: list[str]) -> str:
    """Name the one model in a folder that has none under a usual name."""
    indexed = [name for name in indexed if name.endswith(".safetensors")] or indexed
    if len(indexed) > 1:
        raise CheckpointError(
            f"{folder} is ambiguous: it has an index for both {indexed[0]} and {indexed[1]}."
            " Give each a folder of its own"
        )
    if indexed:
        return indexed[0]
    for name in names:
        if is_shard(name):
            count = sum(shard_count(each) == shard_count(name) and unsharded(each) == unsharded(name) for each in names)
            held = "one" if count == 1 else count
            raise CheckpointError(f"{folder} is incomplete: it has {held} of {shard_count(name)} shards, and no index")
        is_left_out = name.endswith(TORCH_SUFFIXES) and is_piece_of_something_else(name)
        if is_provisional(name, folder.name) and not is_left_out:
            raise CheckpointError(
                f"{folder} is incomplete: {name} is named like a shard or a temporary file, and there is no index."
                " If it is the whole model, rename it or name that file"
            )
    loose = [name for name in names if name.endswith(".safetensors")]
    loose = loose or [name for name in names if Path(name).stem == "model"]
    if len(loose) != 1:
        found = f"{len(loose)} files of weights and no index that ties them together" if loose else "no weights"
        hint = f". If {names[0]} holds them, name that file" if names and not loose else ""
        if folder.name == "huggingface" and not names:
            hint = ". verl saves them there if hf_model is among actor_rollout_ref.actor.checkpoint.save_contents"
        raise CheckpointError(f"{folder} is not a checkpoint: it has {found}{hint}")
    return loose[0]


def _shards(index: Path) -> dict[Path, list[str]]:
    """Read an index, and return each shard with the tensors that it should hold."""
    document = parse_json(index, read_whole(index, _MAX_INDEX_BYTES))
    places = document.get("weight_map") if isinstance(document, Mapping) else None
    if not (places and isinstance(places, Mapping) and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError(f"{index} is damaged: it has no 'weight_map' from tensors to shards")
    notes = document.get("metadata") if isinstance(document, Mapping) else None
    if isinstance(notes, Mapping) and "base_version" in notes:
        raise CheckpointError(
            f"{index.parent} holds slime's differences, and no weights: use --update-weight-mode full"
        )
    promised: dict[str, list[str]] = {}
    for tensor, name in places.items():
        promised.setdefault(name, []).append(tensor)
    shards: dict[Path, list[str]] = {}
    for name in sorted(promised):
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{index} names the shard {name!r}, which is outside its folder")
        if not os.path.lexists(index.parent / name):
            raise CheckpointError(f"the shard {name!r} is missing from {index.parent}: {index.name} names it")
        shards.setdefault(index.parent / name, []).extend(promised[name])
    return shards
