"""Tables, manifests, frames and patches that are made to cost much, or to write where they should not."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zstandard
from blake3 import blake3
from msgpack import packb
from safetensors.torch import save_file

import p2psync
from p2psync.codec.frames import HEADER
from p2psync.codec.limits import MAX_NAMES, MAX_SEGMENTS
from p2psync.codec.patchfile import MAGIC
from tests.support.processes import LOOPBACK, free_port, read_until

pytestmark = pytest.mark.faults

MANY = 60_000_000


def table(*entries, ties=()):
    return zstandard.compress(packb([entries, ties]))


def array_of(count, item):
    return b"\xdd" + count.to_bytes(4) + item * count


def zeros(size, is_stated=True):
    compressor = zstandard.ZstdCompressor().compressobj(size if is_stated else -1)
    return b"".join(compressor.compress(bytes(1 << 20)) for _ in range(size >> 20)) + compressor.flush()


def block(data):
    return struct.pack("<I", len(data)) + data


def patch(new, old=b"", rest=b""):
    body = MAGIC + b"\1" + block(new) + block(old) + rest + bytes(32)
    return body + blake3(body).digest()


def dense_frame(plane):
    payload = b"\1" + block(plane)
    return HEADER.pack(0, 0, len(payload), bytes(32)) + payload


def test_bombs_are_refused_in_little_memory(tmp_path):
    huge = table(["w", "U8", [MAX_SEGMENTS << 20]])
    gigabyte = zeros(1 << 30)
    row = packb(["w", "U8", [1] * 50])
    nested = (b"\xdd" + (1 << 20).to_bytes(4)) * 500 + bytes(1 << 20)
    tables = {
        "zeros": (gigabyte, "impossible size"),
        "unstated": (zeros(1 << 28, is_stated=False), "impossible size"),
        "empty arrays": (zstandard.compress(b"\x92" + array_of(MANY, b"\x90") + b"\x90"), "malformed"),
        "one row": (zstandard.compress(b"\x92" + array_of(MAX_NAMES, row) + b"\x90"), "repeated"),
        "one tie": (zstandard.compress(b"\x92\x90" + array_of(MAX_NAMES, packb(["a", "b"]))), "repeated"),
        "long shape": (zstandard.compress(b"\x92\x91\x93\xa1w\xa2U8" + array_of(MANY, b"\1") + b"\x90"), "malformed"),
        "long name": (table(["w" * MANY, "U8", [1]]), "malformed"),
        "nested claims": (zstandard.compress(nested), "not valid msgpack"),
        "deep": (zstandard.compress(b"\x93\x90\x90" + b"\x91" * MANY + b"\0"), "not valid msgpack"),
        "too many segments": (table(["w", "U8", [(MAX_SEGMENTS << 20) + 1]]), "segments of 1 MiB"),
        "empty but huge": (table(["w", "U8", [0, 1 << 62, 1 << 62]]), "impossible shape"),
        "large side file": (table(["a.json", "FILE", [1 << 31]]), "side files"),
        "many side files": (table(*([f"{number:03}", "FILE", [0]] for number in range(201))), "side files"),
    }
    cases = {
        "huge.table": (huge, "accepted: 2,199,022,206,976"),
        "huge.manifest": (packb([huge, b""]), "does not match"),
        "huge.patch": (patch(huge, table()), "cut short"),
        "huge and unchanged.patch": (patch(huge), "accepted"),
        "empty arrays.manifest": (array_of(MANY // 6, b"\x90"), "malformed"),
        "nested claims.manifest": (nested, "not valid msgpack"),
        "nested claims.message": (nested, "not valid msgpack"),
        "zeros.frame": (dense_frame(gigabyte), "impossible size"),
        "unstated.frame": (dense_frame(zeros(1 << 28, is_stated=False)), "impossible size"),
        "long.frame": (HEADER.pack(0, 0, 2**32 - 1, bytes(32)), "longer than any segment"),
    }
    for name, (data, outcome) in tables.items():
        forms = {"table": data, "manifest": packb([data, b""]), "patch": patch(data)}
        cases |= {f"{name}.{kind}": (content, outcome) for kind, content in forms.items()}
    for name, (data, _) in cases.items():
        (tmp_path / name).write_bytes(data)
    program = [sys.executable, "-m", "tests.faults.bombs", tmp_path]
    outcomes = json.loads(subprocess.check_output(program, cwd=Path(__file__).parents[2]).splitlines()[-1])
    assert {name: outcomes[name] for name, (_, outcome) in cases.items() if outcome not in outcomes[name]} == {}


def test_apply_writes_nothing_for_a_crafted_patch(nodes, tmp_path):
    save_file({"w": torch.zeros(1)}, tmp_path / "old.safetensors")
    old = ["w", "F32", [1]]
    many_names = [[f"{number:05}", "x"] for number in range(20_000)]
    for new, message in [
        (table(old, ["../escaped", "FILE", [0]]), "cannot be a side file"),
        (table(old, ["x", "U8", [1 << 40]], ties=many_names), "cut short"),
    ]:
        (tmp_path / "crafted").write_bytes(patch(new, table(old)))
        assert message in nodes.fails("apply", "old.safetensors", "crafted", "-o", "out")
    (tmp_path / "crafted").write_bytes(patch(table(["x", "U8", [1 << 40]], ties=many_names)))
    assert "the disk has" in nodes.fails("apply", "old.safetensors", "crafted", "-o", "out")
    assert sorted(os.listdir(tmp_path)) == ["crafted", "old.safetensors"]


@pytest.mark.parametrize("settings", [{}, {"FORCE_COLOR": "1", "TERM": "xterm"}, {"PYTHONIOENCODING": "ascii"}])
def test_names_from_a_patch_stay_text(nodes, tmp_path, settings):
    name = "\x1b]0;x\x07[/b]\n\x9b\u202e:smile:"
    shown = r"\x1b]0;x\x07[/b]\n\x9b\u202e:smile:"
    save_file({"w": torch.zeros(1)}, tmp_path / "old.safetensors")
    (tmp_path / "patch").write_bytes(p2psync.diff({name: torch.zeros(1)}, {name: torch.ones(1), "é": torch.ones(1)}))
    env = os.environ | {"COLUMNS": "200"} | settings
    assert shown in nodes.run("inspect", "patch", env=env)[0]
    if not settings:
        assert shown in nodes.fails("apply", "old.safetensors", "patch", "-o", "out")
        as_json = nodes.run("inspect", "patch", "--json")[0]
        assert as_json.strip().isprintable() and name in [row["name"] for row in json.loads(as_json)["touched"]]


def test_one_peer_list_serves_every_node_though_it_names_each(nodes, tmp_path):
    save_file({"w": torch.ones(3)}, tmp_path / "model.safetensors")
    trainer, worker = (f"127.0.0.1:{free_port()}" for _ in range(2))
    listed = f'# all\r\n{worker}, "{LOOPBACK[:-1]}{trainer.split(":")[1]}"\r\n\r\n{worker}\r\n'
    (tmp_path / "peers").write_text(listed, "utf-16")
    publishing = nodes.start("publish", "model.safetensors", "--home", "a", "--listen", trainer, "--peers", "peers")
    read_until(publishing, "Serving until stopped")
    joining = nodes.start("join", "a/invite", "--home", "b", "--listen", worker, "--peers", "peers")
    read_until(joining, "Verified version 1")
    statuses = [json.loads(nodes.run("status", "--home", home, "--json")[0]) for home in "ab"]
    assert [[peer["id"] for peer in status["peers"]] for status in statuses] == [[it["id"]] for it in statuses[::-1]]
    assert [status["problem"] for status in statuses] == [None, None]
