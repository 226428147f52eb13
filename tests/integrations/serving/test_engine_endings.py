"""Why an engine has ended, what it is given to load, and which later versions need it started again."""

import json
import socket
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from p2psync.codec.table import FILE, Entry, Table
from p2psync.errors import EngineError, NotReadyError, UsageError
from p2psync.integrations.serving.engine_folder import engine_folder, write_model
from p2psync.integrations.serving.engine_process import EngineProcess
from p2psync.integrations.serving.startup_files import StartupFiles

pytestmark = pytest.mark.integrations

PATIENCE = 60
WORKER_FAILS = """
print("WARNING 01-02 03:04:05 [plugins.py:1] ImportError: an optional package is missing")
print("\\x1b[0;36m(Core pid=7)\\x1b[0;0m ERROR 01-02 03:04:05 [core.py:9] KeyError: 'layers.0.w'", flush=True)
raise RuntimeError("Engine core initialization failed. See root cause above.")
"""
CHECKS_FLAGS = "def check_flags(): raise TypeError('--a requires --b')\ncheck_flags()"
VALIDATES = "import pydantic, typing; pydantic.TypeAdapter(typing.Annotated[str, pydantic.AfterValidator(int)])"


def ending_of(program, *words, **options):
    child = EngineProcess("Engine", [sys.executable, "-c", program, *words], {}, **options)
    with closing(SimpleNamespace(close=child.stop)), pytest.raises((EngineError, UsageError)) as caught:
        child.check(PATIENCE)
    return caught.value


def test_the_cause_in_a_worker_comes_first_and_the_output_is_passed_on(capfd):
    error = ending_of(WORKER_FAILS)
    assert (type(error), str(error)) == (EngineError, "KeyError: 'layers.0.w' (Engine has exited with status 1)")
    output = capfd.readouterr()
    assert "layers.0.w" in output.out and "See root cause above" in output.err


def test_the_cause_of_a_failed_validation_is_on_its_second_line():
    assert "invalid literal" in str(ending_of(VALIDATES + ".validate_python('x')"))


def test_an_unknown_flag_is_a_fault_in_the_command():
    error = ending_of("import argparse; argparse.ArgumentParser('engine serve').parse_args()", "--wrong")
    assert (type(error), str(error)) == (UsageError, "Engine refuses its command: unrecognized arguments: --wrong")
    assert type(ending_of("raise SystemExit(2)")) is EngineError


def test_a_taken_port_is_a_fault_in_the_command():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = ending_of(f"import socket; socket.socket().bind({taken.getsockname()})")
    assert type(error) is UsageError and "Address already in use" in str(error)


def test_an_end_in_a_check_of_the_command_is_a_fault_in_it():
    assert type(ending_of(CHECKS_FLAGS, command_checks=["check_flags"])) is UsageError
    assert type(ending_of(CHECKS_FLAGS, command_checks=["check_other"])) is EngineError


def test_damage_in_the_nodes_memory_is_not_written_for_an_engine(nodes):
    publisher = nodes.publisher()
    weight = torch.arange(600_001, dtype=torch.float32)
    publisher.wait(publisher.publish({"w": weight, "empty": torch.ones(0)}), nodes=0)
    home = publisher._session.home
    with publisher._session.lease() as lease:
        assert torch.equal(load_file(write_model(home, lease) / "model.safetensors")["w"], weight)
        lease.weights.file.write(2_000_000, b"damage")
        with pytest.raises(NotReadyError, match="'w' is damaged"):
            write_model(home, lease)
    assert not list(engine_folder(home).iterdir())


FIRST = {
    "config.json": {"rope_theta": 1, "eos_token_id": 2, "text_config": {"use_cache": True}},
    "generation_config.json": {"eos_token_id": [2], "transformers_version": "5"},
    "tokenizer.json": {"padding": None, "model": {"vocab": {"padding": 0}}},
    "chat_template.jinja": "a",
}


def lease_with(changes):
    contents = {name: json.dumps(value).encode() for name, value in (FIRST | changes).items() if value is not None}
    table = Table(Entry(name, FILE, (len(content),)) for name, content in contents.items())
    return SimpleNamespace(weights=SimpleNamespace(table=table, read_whole=lambda e: memoryview(contents[e.name])))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"config.json": FIRST["config.json"] | {"text_config": {"use_cache": False}, "_name_or_path": "a"}}, None),
        ({"generation_config.json": {"eos_token_id": [2], "transformers_version": "6"}}, None),
        ({"tokenizer.json": FIRST["tokenizer.json"] | {"padding": {"direction": "Left"}}}, None),
        ({"trainer_state.json": {"step": 2}, "notes.txt": "b"}, None),
        ({"tokenizer.json": None, "chat_template.jinja": None}, None),
        ({"config.json": FIRST["config.json"] | {"eos_token_id": 3}}, "'eos_token_id' in config.json is 3, not 2"),
        ({"generation_config.json": {"eos_token_id": [2, 3]}}, "generation_config.json is [2, 3], not [2]"),
        ({"generation_config.json": None}, "generation_config.json is gone"),
        ({"generation_config.json": []}, "not a JSON object"),
        ({"tokenizer.json": {"model": {"vocab": {"padding": 1}}}}, "'model' in tokenizer.json has changed"),
        ({"chat_template.jinja": "b"}, "chat_template.jinja has changed"),
        ({"chat_template.jinja": None}, "chat_template.jinja is gone"),
        ({"modeling_mine.py": "b"}, "modeling_mine.py is new"),
    ],
)
def test_only_a_change_that_an_engine_would_read_needs_a_restart(changes, expected):
    change = StartupFiles(lease_with({})).find_change(lease_with(changes))
    assert change is None if expected is None else expected in change
