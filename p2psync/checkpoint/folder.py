"""Which files of a checkpoint's folder hold its weights, and which travel beside them."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from p2psync.checkpoint.file_names import (
    indexed_name,
    is_piece_of_something_else,
    is_provisional,
    shard_count,
    unsharded,
)
from p2psync.codec.limits import MAX_SIDE_FILE_BYTES, MAX_SIDE_FILES
from p2psync.codec.table import FILE, TEMPLATES, Entry, Table
from p2psync.errors import CheckpointError, FormatError

# Named one by one: a training folder also holds logs, optimizer state and scripts that should not travel.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "params.json",
    "adapter_config.json",
    "*processor_config.json",
    "*quant*config.json",
    "tokenizer*.json",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "normalizer.json",
    "bpe.codes",
    "*.spm",
    "*token*.model.v[0-9]*",
    "*token*.model",
    "*piece*.model",
    "*spm*.model",
    "*bpe*.model",
    "vocab*.model",
    "*.tiktoken",
    "chat_template.json",
    "chat_template.jinja",
    f"{TEMPLATES}/*.jinja",
)

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
WEIGHT_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)

_MAX_INDEX_BYTES = 200_000_000
_LFS_START = b"version https://git-lfs"
_WEIGHT_NAMES = (
    *("model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "adapter_model.bin", "pytorch_model_fsdp.bin"),
)
_FULL_MODEL_NAMES = ("model.safetensors", "pytorch_model.bin")
_STATE_NAME = re.compile(
    r"(?<![a-z])(optim|optimi[sz]ers?|scheduler|scaler|sampler|rng|random_states?|training_args|trainer_state)(?![a-z])"
)
_SECRET_NAME = re.compile(r"^\.|(?<![a-z])(invite|secrets?|credentials?|passwords?|keys?)(?![a-z])")
# In code that a model imports, a key is mostly attention's: key_value_cache.py, but api_keys.py.
_SECRET_MODULE = re.compile(r"(?<![a-z])(invite|secrets?|credentials?|passwords?|keys?(?=\.py))(?![a-z])")
_SECRETS = {
    "an invite": re.compile(rb"p2psync[0-9]+_[a-z2-7]{40}"),
    "a private key": re.compile(rb"PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{40}"),
    "a Hugging Face token": re.compile(rb"hf_[A-Za-z]{34}[\"']"),
}
_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{([^{}]*)\}')
_AUTO_CLASS = re.compile(rb'(?:"|--)(\w+)\.\w+"')
_LOCAL_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.(?:(\w+)|[ \t]+import[ \t]+(\([^()]*|.*))", re.MULTILINE)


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


def may_hold_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not (
        _STATE_NAME.search(name.lower()) or _SECRET_NAME.search(name.lower())
    )


def is_shard(name: str) -> bool:
    return (shard_count(name) or 1) > 1


def is_training_state(name: str) -> bool:
    return _STATE_NAME.search(name.lower()) is not None


def is_side_file(name: str) -> bool:
    """Whether a file travels by its name alone. Code travels only if something that travels names it."""
    return any(fnmatchcase(name, pattern) for pattern in SIDE_FILES) and not is_training_state(name)


def weight_files(path: Path) -> dict[Path, list[str]]:
    """Find the files that hold tensors, each with the tensors that an index promises. Safetensors are preferred."""
    if not os.path.lexists(path):
        raise CheckpointError(f"there is no checkpoint at {path}")
    if not os.path.isdir(path):
        if is_shard(path.name):
            raise CheckpointError(f"{path} is one shard of a model: name the folder that has them all, and their index")
        return {path: []}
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


def side_files(folder: Path) -> dict[str, bytes]:
    """Read the side files that travel, by name. Too many, or too large together, are refused before they are read."""
    with reading(folder):
        paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*.jinja")]
        names = {it.relative_to(folder).as_posix() for it in paths if not (it.name.startswith(".") or it.is_dir())}
    wanted = set(filter(is_side_file, names))
    files: dict[str, bytes] = {}
    left_out: dict[str, str] = {}
    while wanted:  # the configs, then the code that they name, then what that imports
        for package in (name.removesuffix(".py") for name in wanted - names):
            if os.path.isdir(folder / package):
                left_out[package] = "the model's code imports it, but packages do not travel"
        for name in wanted & names:
            if reason := _why_left_out(name):
                left_out[name] = reason
        taken = sorted((wanted & names) - left_out.keys())
        _check_sizes(folder, [*files, *taken])
        files |= {name: _read_side_file(folder / name) for name in taken}
        modules = (module for name in taken for module in _modules_used_by(name, files[name]))
        wanted = {f"{module.decode()}.py" for module in modules} - files.keys()
    for name, reason in sorted(left_out.items()):
        warnings.warn(f"{folder / name} is left out: {reason}", stacklevel=2)
    return files


def _why_left_out(name: str) -> str | None:
    secret = _SECRET_MODULE if name.endswith(".py") else _SECRET_NAME
    if secret.search(name.lower()):
        return "its name suggests a secret. Rename it if it holds none"
    try:
        Table([Entry(name, FILE, (0,))])
    except FormatError:  # a stray, like the "tokenizer (1).json" of a second download
        return "a side file's name has only letters, digits and _.+-. Rename it if it is needed"
    return None


def _check_sizes(folder: Path, names: list[str]) -> None:
    limit = f"there may be {MAX_SIDE_FILES} side files, of {MAX_SIDE_FILE_BYTES >> 30} GiB in all"
    if len(names) > MAX_SIDE_FILES:
        raise CheckpointError(f"{folder} has {len(names):,} side files, and {limit}: move out those not needed")
    with reading(folder):
        sizes = {name: (folder / name).stat().st_size for name in names}
    if (total := sum(sizes.values())) > MAX_SIDE_FILE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise CheckpointError(
            f"{folder} has {total:,} bytes of side files, and {limit}: move some out. The largest is {largest}"
        )


def _read_side_file(path: Path) -> bytes:
    content = _read_whole(path, MAX_SIDE_FILE_BYTES)
    for kind, pattern in _SECRETS.items():
        if pattern.search(content):
            raise CheckpointError(f"{path} holds {kind}, and would go to every node: take that out")
    if path.name.endswith(".json"):
        _parse_json(path, content)
    return content


def _modules_used_by(name: str, content: bytes) -> list[bytes]:
    """List the modules that a config names, or that such code imports. Training scripts are not among them."""
    if name.endswith(".py"):
        return [word for found in _LOCAL_IMPORT.findall(content) for word in re.findall(rb"\w+", b" ".join(found))]
    maps = _AUTO_MAP.findall(content) if name.endswith("config.json") else []
    return [module for classes in maps for module in _AUTO_CLASS.findall(classes)]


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
        raise CheckpointError(f"{folder} is not a checkpoint: it has {found}{hint}")
    return loose[0]


def _read_whole(path: Path, most: int) -> bytes:
    with reading(path):
        if path.stat().st_size > most or not path.is_file():
            raise CheckpointError(f"{path} must be an ordinary file of at most {most:,} bytes")
        content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    return content


def _parse_json(path: Path, content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated, or is not valid JSON: {error}") from error


def _shards(index: Path) -> dict[Path, list[str]]:
    """Read an index, and return each shard with the tensors that it should hold."""
    document = _parse_json(index, _read_whole(index, _MAX_INDEX_BYTES))
    places = document.get("weight_map") if isinstance(document, Mapping) else None
    if not (places and isinstance(places, Mapping) and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError(f"{index} is damaged: it has no 'weight_map' from tensors to shards")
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
