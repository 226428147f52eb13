"""Which files of a checkpoint's folder travel beside the weights, and keeping secrets out of them."""

import os
import re
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from p2psync.checkpoint.file_access import parse_json, read_whole, reading
from p2psync.checkpoint.file_names import (
    SECRET_NAME,
    is_training_state,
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
# In code that a model imports, a key is mostly attention's: key_value_cache.py, but api_keys.py.
_SECRET_MODULE = re.compile(r"(?<![a-z])(invite|secrets?|credentials?|passwords?|keys?(?=\.py))(?![a-z])")
_SECRETS = {
    "an invite": re.compile(rb"p2psync[0-9]+_[a-z2-7]{40}"),
    "a private key": re.compile(rb"PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{40}"),
    "a Hugging Face token": re.compile(rb"hf_[A-Za-z]{34}(?![A-Za-z0-9_])"),
}
_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{([^{}]*)\}')
_AUTO_CLASS = re.compile(rb'(?:"|--)(\w+)\.\w+"')
_LOCAL_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.(?:(\w+)|[ \t]+import[ \t]+(\([^()]*|.*))", re.MULTILINE)


def is_side_file(name: str) -> bool:
    """Whether a file travels by its name alone. Code travels only if something that travels names it."""
    return any(fnmatchcase(name, pattern) for pattern in SIDE_FILES) and not is_training_state(name)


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
    secret = _SECRET_MODULE if name.endswith(".py") else SECRET_NAME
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
    content = read_whole(path, MAX_SIDE_FILE_BYTES)
    for kind, pattern in _SECRETS.items():
        if pattern.search(content):
            raise CheckpointError(f"{path} holds {kind}, and would go to every node: take that out")
    if path.name.endswith(".json"):
        parse_json(path, content)
    return content


def _modules_used_by(name: str, content: bytes) -> list[bytes]:
    """List the modules that a config names, or that such code imports. Training scripts are not among them."""
    if name.endswith(".py"):
        return [word for found in _LOCAL_IMPORT.findall(content) for word in re.findall(rb"\w+", b" ".join(found))]
    maps = _AUTO_MAP.findall(content) if name.endswith("config.json") else []
    return [module for classes in maps for module in _AUTO_CLASS.findall(classes)]


def write_side_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files into a folder, since Transformers reads a config or a tokenizer only from disk."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
