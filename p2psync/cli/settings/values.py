"""Every setting's name, and the check of a value that comes from a variable or from the settings file."""

import os
import re
from pathlib import Path
from typing import Any, get_args

from p2psync.codec.choice import CodecSetting
from p2psync.errors import Error, UsageError
from p2psync.options.checks import PARSERS
from p2psync.options.node_settings import FLAGS, NONE
from p2psync.options.peer_lists import split_addresses
from p2psync.options.toml_files import Parser, flag, of_type, one_of, text, whole
from p2psync.tensors.quantising.formats import QuantizeName

_SECRETS = ("invite", "api_key", "mirror")

_address_texts = of_type(str | list[str], 'addresses in quotes, like ["192.0.2.1:4001"]')
_glob_texts = of_type(str | list[str], 'globs in quotes, like ["*.gate.weight"]')


def _node_option(name: str) -> Parser:
    """The value stays as it was typed, like a flag's. It is checked now so that an error can say where it is from."""

    def parse_one(value: object) -> str:
        if not (value == NONE and FLAGS[name].takes_none):
            PARSERS[name](str(value))
        return str(value)

    def parse_many(value: object) -> list[str]:
        return list(map(parse_one, split_addresses(_address_texts(value)))) or [NONE]

    return parse_many if FLAGS[name].is_repeatable else parse_one


def _path(value: object) -> Path:
    if not text(value) or "\0" in text(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(text(value)))


def _globs(value: object) -> list[str]:
    """One text, as in a variable, has commas or spaces between them, outside any brackets."""
    globs: str | list[str] = _glob_texts(value)
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", globs) if isinstance(globs, str) else globs


SETTINGS: dict[str, Parser] = {
    "home": _path,
    "invite": text,
    **{name: _node_option(name) for name in FLAGS},
    "peer": _node_option("peers"),
    "peers": _path,
    "mirror": text,  # checked by the commands that use it, since that may need an extra to be installed
    "keep_versions": lambda value: value if value == "default" else whole(1, 1_000_000)(value),
    "weights_on_disk": flag,
    "base": text,
    "only": _globs,
    "out": _path,
    "watch": _path,
    "dtype": text,
    "keep_dtype": _globs,
    "quantize": one_of(get_args(QuantizeName)),
    "files": _path,
    "codec": one_of(get_args(CodecSetting)),
    "key": _path,
    "no_weights": flag,
    "rollouts": flag,
    "http": text,
    "api_key": text,
    "no_api_key": flag,
    "device": text,
    "max_lag": whole(0, 1_000_000),
}


def parse_setting(name: str, value: object, source: str) -> Any:
    """Returns the value as a flag would give it. An error names the source, and quotes no secret."""
    try:
        return SETTINGS[name](value)
    except Error as error:
        raise UsageError(f"{source}: {error}") from error
    except ValueError as allowed:
        quoted = "" if name in _SECRETS else f"; {value!r} is not"
        raise UsageError(f"{source} must be {allowed}{quoted}") from None
