"""What programs may rely on, as one fact a line. `python -m tests.release.surface` adds new facts to the record."""

import ast
import inspect
import itertools
import json
import re
import shutil
import subprocess
import sys
import tomllib
import typing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from typer.main import get_command

import p2psync
from p2psync.cli.commands.swarm import Codec
from p2psync.cli.main import app
from p2psync.cli.settings.values import SETTINGS
from p2psync.integrations import gateway, peft, trl
from p2psync.ipc.reasons import NODE_REASONS
from p2psync.ipc.status import NodeStatus
from p2psync.options.node_settings import LogFormat, LogLevel
from p2psync.simulator.keys import DISTANCE_KEYS, GROUP_KEYS, RUN_KEYS
from p2psync.simulator.loading import shipped
from tests.release.freeze import FROZEN
from tests.support.manual import prose
from tests.support.processes import free_port, without_addresses

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("surface.txt")


def recorded():
    return set(RECORD.read_text().splitlines())


def current():
    return {*_python(), *_commands(get_command(app), "p2psync"), *_packaging(), *_machine_readable()}


def _python():
    for module in (p2psync, trl, gateway):
        for name in module.__all__:
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))
    yield from _object("p2psync.integrations.peft.publish", peft.publish)
    # verl is not installed here, so its engine's options are read from the source.
    source = ast.parse((ROOT / "p2psync/integrations/verl.py").read_text())
    engine = next(node for node in source.body if getattr(node, "name", "") == "SwarmCheckpointEngine")
    options = next(node for node in engine.body if getattr(node, "name", "") == "__init__").args
    yield from (f"verl option {option.arg}" for option in [*options.args[1:], *options.kwonlyargs])


def _object(name, value):
    if not inspect.isclass(value):
        yield from _signature(name, value)
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    else:
        fields = getattr(value, "_fields", getattr(value, "__struct_fields__", None))
        if fields is None:
            yield from _signature(name, value)
        else:
            places = range(len(fields)) if issubclass(value, tuple) else itertools.repeat("by name")
            yield from (f"{name} has field {field}, {place}" for field, place in zip(fields, places, strict=False))
        for owner in (base for base in value.__mro__ if base.__module__.startswith("p2psync")):
            for member, found in vars(owner).items():
                is_private = member.startswith("_") and member not in ("__enter__", "__exit__")
                if is_private or member.startswith("on_") or member == "catch_up":  # those are the Trainer's to call
                    continue
                if inspect.isfunction(found):
                    yield from _signature(f"{name}.{member}", found)
                elif isinstance(found, property):
                    yield f"{name}.{member} can be read"
                    yield from [f"{name}.{member} can be set"] * (found.fset is not None)


def _signature(name, function):
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    needed = [it.name for it in parameters if it.default is it.empty and not it.kind.name.startswith("VAR")]
    yield f"{name} needs ({', '.join(needed)})"
    for number, it in enumerate(parameters):
        place = f"at {number}" if it.kind is it.POSITIONAL_OR_KEYWORD else it.kind.name.lower()
        yield f"{name} takes {it.name} {place}" + ("" if it.default is it.empty else f" = {it.default!r}")


def _commands(command, name):
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")
    arguments = [it for it in command.params if not it.opts[0].startswith("-")]
    yield f"{name} needs ({', '.join(it.opts[0] for it in command.params if it.required)})"
    yield from (f"{name} takes argument {number}, {it.nargs} times" for number, it in enumerate(arguments))
    for it in command.params:
        if it not in arguments and not it.hidden:
            kind = "alone" if it.is_flag else "with values" if it.multiple else "with a value"
            yield from (f"{name} takes {flag} {kind}" for flag in [*it.opts, *it.secondary_opts])


def _packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"entry point {group} {name}" for group, points in project["entry-points"].items() for name in points)
    yield from (f"setting {name}" for name in SETTINGS)
    for name, kind in {"Codec": Codec, "LogFormat": LogFormat, "LogLevel": LogLevel}.items():
        yield from (f"choice {name} {choice}" for choice in typing.get_args(kind))


def _machine_readable():
    yield from _struct_fields("status --json: ", NodeStatus)
    with TemporaryDirectory() as folder:
        shutil.copytree(FROZEN / "1/follower", Path(folder, "home"), ignore=shutil.ignore_patterns("peers", "invite"))
        Path(folder, "home/invite").write_text(without_addresses((FROZEN / "1/follower/invite").read_text()))
        for words in [
            ["inspect", FROZEN / "1/2-to-3.patch"],
            ["profile", FROZEN / "1/version-1.safetensors", FROZEN / "1/version-2.safetensors"],
            ["simulate", "--nodes", 2, "--patch-mb", 1, "--compare"],
            ["export", "--list", "--home", "home"],
            ["doctor", "--home", "home", "--peer", f"127.0.0.1:{free_port()}"],
        ]:
            command = [sys.executable, "-m", "p2psync", *map(str, words), "--json"]
            printed = subprocess.run(command, cwd=folder, capture_output=True).stdout
            yield from _json_fields(f"{words[0]} --json: ", json.loads(printed))
    # Other tests hold these pages to what the nodes really serve and log.
    monitoring = prose("docs/monitoring.md")
    server = prose("docs/integrations/gateway.md").replace("`GET ", "`").replace("`POST ", "`")
    yield from (f"metric {name}" for name in re.findall(r"`(p2psync_[\w{},]+)`", monitoring))
    yield from (f"route {route}" for route in re.findall(r"`(/[a-z0-9/_]+)`", monitoring + server))
    yield from (f"reason {reason}" for reason in NODE_REASONS)
    yield from (f"scenario {name}" for name in shipped())
    yield from (f"scenario key {key}" for key in {*RUN_KEYS, *GROUP_KEYS, *DISTANCE_KEYS})


def _json_fields(prefix, value):
    if isinstance(value, list):
        yield from (fact for item in value for fact in _json_fields(prefix, item))
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from _json_fields(f"{prefix}{key}.", list(inner.values()) if key == "layers" else inner)


def _struct_fields(prefix, kind):
    for field in msgspec.structs.fields(kind):
        yield prefix + field.name
        for inner in (field.type, *typing.get_args(field.type)):
            if inspect.isclass(inner) and issubclass(inner, msgspec.Struct):
                yield from _struct_fields(f"{prefix}{field.name}.", inner)


if __name__ == "__main__":
    RECORD.touch()
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | current())))
