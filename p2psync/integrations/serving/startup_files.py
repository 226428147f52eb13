"""The configs and tokenizer files that an engine reads only as it starts, and whether a change needs a restart."""

import json
import re
from fnmatch import fnmatchcase
from typing import Any

from p2psync.checkpoint.side_files import SIDE_FILES
from p2psync.errors import EngineError
from p2psync.ipc.lease import Lease
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG

GENERATION_CONFIG = "generation_config.json"

_CONFIGS = {CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG}
# A trainer changes these as it goes, and nothing that an engine answers depends on them.
_IGNORED_IN_CONFIGS = re.compile(r"_.*|transformers_version|use_cache|(torch_)?dtype|(bos|pad)_token_id")
_IGNORED_KEYS = {
    CONFIG: _IGNORED_IN_CONFIGS,
    GENERATION_CONFIG: _IGNORED_IN_CONFIGS,
    "tokenizer.json": re.compile("padding|truncation"),  # those of the tokenizer's last call
    "tokenizer_config.json": re.compile(
        "padding_side|pad_to_multiple_of|pad_token_type_id|max_length|stride|truncation_strategy"
        "|name_or_path|is_local|local_files_only"
    ),
}


def read_config(lease: Lease, name: str) -> dict[str, Any]:
    assert lease.weights is not None
    files = lease.weights.table.files
    what = f"version {lease.position.version}"
    if name not in files:
        raise EngineError(f"{what} has no {name}: publish a Transformers model, or give the publisher files=")
    try:
        config = json.loads(lease.weights.read_whole(files[name]).tobytes())
    except (ValueError, RecursionError) as error:
        raise EngineError(f"the {name} of {what} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise EngineError(f"the {name} of {what} is not a JSON object")
    return config


class StartupFiles:
    """The side files that an engine has read as it started, which it keeps to tell whether a version needs a restart.

    Files that no engine reads, like a trainer's notes, do not count. Nor does an adapter's config, which is read again
    with each adapter.
    """

    def __init__(self, lease: Lease) -> None:
        self._contents = _read_startup_files(lease)

    def find_change(self, lease: Lease) -> str | None:
        """Describes the first change in a later version that a running engine would miss. None if there is none."""
        later = _read_startup_files(lease)
        names = set(self._contents)
        if later.keys() <= _CONFIGS:  # a version with no tokenizer at all, as from a bare model, says nothing about it
            names &= _CONFIGS
        for name in sorted(names | later.keys()):
            if name not in later:
                return f"{name} is gone"
            if name not in self._contents:
                return f"{name} is new"
            if later[name] == self._contents[name]:
                continue
            if change := _compare(name, self._contents[name], later[name]):
                return change
        return None


def _read_startup_files(lease: Lease) -> dict[str, bytes]:
    assert lease.weights is not None
    return {
        name: lease.weights.read_whole(entry).tobytes()
        for name, entry in lease.weights.table.files.items()
        if name != ADAPTER_CONFIG and any(fnmatchcase(name, pattern) for pattern in (*SIDE_FILES, "*.py"))
    }


def _compare(name: str, before: bytes, now: bytes) -> str | None:
    if name not in _IGNORED_KEYS:
        return f"{name} has changed"
    try:
        old, new = (_without_ignored_keys(name, json.loads(content)) for content in (before, now))
    except (ValueError, RecursionError):
        return f"{name} is not valid JSON"
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return f"{name} is not a JSON object"
    key = next((key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)), None)
    if key is None:
        return None
    if name in _CONFIGS:
        return f"{key!r} in {name} is {new.get(key)!r:.60}, not {old.get(key)!r:.60}"
    return f"{key!r} in {name} has changed"


def _without_ignored_keys(name: str, value: Any) -> Any:
    """Drops the ignored keys: at any depth in a model's config, but only at the top in a tokenizer's files.

    A model's config holds those of its parts, while a key inside a tokenizer's file may be any token.
    """
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if not _IGNORED_KEYS[name].fullmatch(key)}
    if name != CONFIG:
        return kept
    return {key: _without_ignored_keys(name, item) for key, item in kept.items()}
