"""protocol/vectors.json, read by p2psync and by the specification alone."""

import base64
import hmac
import io
import json
import re
import struct
from pathlib import Path
from typing import get_args

import msgpack
import numpy as np
import pytest
import torch
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import p2psync
from p2psync.codec import dense, sparse
from p2psync.codec.dtypes import layout_of
from p2psync.codec.manifest import Manifest
from p2psync.ipc import payloads
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.call_records import open_answer, open_call
from p2psync.protocol.exchanges import Exchange, News, Task
from p2psync.protocol.invite import Invite
from p2psync.protocol.rollouts import Delta, Reply, Request, Sampling
from tests.support import spec_reader
from tests.support.spec_reader import digest

FOLDER = Path(__file__).parents[2] / "protocol"
VECTORS = json.loads((FOLDER / "vectors.json").read_text())
SWARM = VECTORS["swarm"]
unhex = bytes.fromhex
ROOT_KEY, NODE_KEY = (Ed25519PrivateKey.from_private_bytes(unhex(SWARM[name])) for name in ("root_seed", "node_seed"))
ROOT = ROOT_KEY.public_key().public_bytes_raw()


@pytest.mark.parametrize("vector", VECTORS["segments"], ids=lambda vector: vector["dtype"])
def test_segments(vector):
    old = unhex(vector["old"])
    new = unhex(vector["new"])
    dtype = vector["dtype"]
    assert spec_reader.read_sparse(spec_reader.Bits(unhex(vector["sparse"])), old, dtype) == new
    assert spec_reader.read_dense(unhex(vector["dense"])) == new
    array = np.frombuffer(old, np.uint8)
    assert sparse.decode(array, unhex(vector["sparse"]), layout_of(dtype))[1].tobytes() == new
    assert dense.decode(unhex(vector["dense"]), len(new)).tobytes() == new


def test_the_segments_use_every_form_of_list():
    forms = set()
    for vector in VECTORS["segments"]:
        spec_reader.read_sparse(
            stream := spec_reader.Bits(unhex(vector["sparse"])), unhex(vector["old"]), vector["dtype"]
        )
        forms |= stream.forms
    assert forms == {"zeros", "rice", "runs", "escape"}


def test_patch_file():
    vector = VECTORS["patch_file"]
    old, new = ({name: unhex(text) for name, text in vector[side].items()} for side in ("old", "new"))
    stream = io.BytesIO(patch := unhex(vector["patch"]))
    assert (stream.read(15), patch[-32:]) == (b"P2PSYNC-PATCH\n\x01", digest(patch[:-32]))
    table = spec_reader.read_table_block(stream)
    _ = spec_reader.read_table_block(stream)
    assert spec_reader.read_frames(stream, len(patch) - 64, table, old) == (new, patch[-64:-32])

    state = {name: torch.tensor(list(data), dtype=torch.uint8) for name, data in old.items()}
    state["b"] = state["b"].view(torch.bfloat16)
    p2psync.apply(state, patch)
    assert {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in state.items()} == new


def test_invite_and_hello():
    swarm = digest(b"p2psync swarm\0" + ROOT)
    secret = unhex(SWARM["secret"])
    hello = SWARM["hello"]
    fields = msgpack.packb([ROOT, secret, 0, ["/ip4/192.0.2.1/tcp/4001"]])
    text = "p2psync1_" + base64.b32encode(fields + digest(fields)[:4]).decode().lower().rstrip("=")
    subkey = hmac.digest(hmac.digest(swarm, secret, "sha256"), b"p2psync handshake\x01", "sha256")  # RFC 5869
    proof = hmac.digest(subkey, f"{hello['from']} {hello['to']}".encode(), "sha256")
    assert (swarm.hex(), text) == (SWARM["swarm_id"], SWARM["invite"])
    observed = "/ip4/198.51.100.1/tcp/40001"
    assert msgpack.packb([[1, 2], ["punch", "sites", "pass-on"], proof, b"boot", observed]).hex() == hello["bytes"]

    invite = Invite.decode(text)
    assert invite.encode() == text
    assert handshake.make_hello(invite, hello["from"], hello["to"], b"boot", observed).hex() == hello["bytes"]
    of_first_release = handshake.check_hello(msgpack.packb([[1], [], proof, b""]), invite, hello["from"], hello["to"])
    assert (of_first_release.features, of_first_release.observed) == ((), "")
    with pytest.raises(p2psync.InviteError, match="upgrade p2psync on this node"):
        handshake.check_hello(msgpack.packb([[3], [], proof, b""]), invite, hello["from"], hello["to"])
    with pytest.raises(p2psync.InviteError, match="upgrade p2psync on that node"):
        handshake.check_hello(msgpack.packb([[1], [], proof, b""]), invite, hello["from"], hello["to"], formats=(2,))


def test_a_signed_version():
    body = unhex(SWARM["body"])
    swarm = unhex(SWARM["swarm_id"])
    table = spec_reader.read_table_block(stream := io.BytesIO(body))
    contents, root = spec_reader.read_frames(stream, len(body), table, {})
    assert (table.hex(), root.hex()) == (SWARM["table"], SWARM["root"])
    assert [content.hex() for content in contents.values()] == SWARM["segments"]

    header = [swarm, bytes(range(16)), [0, 0, 1], [0, 0, 0], b"", 10, b""]
    successor = [swarm, bytes(range(16))[::-1], [1, 0, 1], [0, 0, 1], root, 10, unhex(SWARM["grant"])]
    node = NODE_KEY.public_key().public_bytes_raw()
    vitals = ["gpu-7", 2000, 3000, [5, 10, 40], ""]
    mark = digest(unhex(SWARM["seal"]))[:8]
    report = [swarm, node, 5, [0, 0, 1], 10**6, False, [0, 0, 0], 0, vitals, mark, b"", False, True]
    for name, key, fields in [
        ("part", ROOT_KEY, [header, 0, 0, len(body), 0, 2**14, digest(body)]),
        ("seal", ROOT_KEY, [header, root, 1, len(body), len(body), 6, 7, b""]),
        ("grant", ROOT_KEY, [swarm, 1, node]),
        ("handover", NODE_KEY, [successor, root, 1, 4, len(body) + 4, 0, 7, digest(unhex(SWARM["seal"]))]),
        ("report", NODE_KEY, [*report, [19, 64, 4096]]),
        ("call", ROOT_KEY, [swarm, bytes(range(16)), node, 0, 1, b"ask", 5, 0, 0, b""]),
        ("answer", NODE_KEY, [swarm, bytes(range(16)), node, 0, 1, b"tell"]),
    ]:
        kind = name.replace("handover", "seal")
        packed = msgpack.packb(fields)
        raw = msgpack.packb([1, kind, packed, key.sign(f"p2psync {kind} 1\0".encode() + packed)])
        assert raw.hex() == SWARM[name]
        open_ = {"grant": records.open_grant, "call": open_call, "answer": open_answer}.get(kind, records.open_record)
        opened = records.open_report(raw, swarm) if kind == "report" else open_(raw, ROOT)
        assert records.sign(opened, key).raw == raw

    manifest = messages.decode_message(unhex(SWARM["messages"]["ManifestData"])).manifest
    assert Manifest.decode(manifest, root).table.encoded == table


def test_an_indexed_version():
    """By protocol/shares.md alone. It has the weights of the version of format 1."""
    vector = SWARM["indexed"]
    stream = io.BytesIO(unhex(SWARM["body"]))
    table = spec_reader.read_table_block(stream)
    table_block = unhex(SWARM["body"])[: stream.tell()]
    frames = stream.read()
    hash_list = b"".join(at.to_bytes(4, "little") + digest(unhex(it)) for at, it in enumerate(SWARM["segments"]))
    body = unhex(vector["body"])
    assert body == table_block + frames + hash_list

    header = [unhex(SWARM["swarm_id"]), bytes(range(16)), [0, 0, 1], [0, 0, 0], b"", 10, b"", digest(table)]
    first_frame = frames[: 41 + int.from_bytes(frames[5:9], "little")]
    parts = [[(table_block, 0)], [(first_frame, 0), (frames[len(first_frame) :], 1)], [(hash_list, 0)]]
    expected = []
    for kind, (first_chunk, chunks) in enumerate(zip([0, 1, 3], parts, strict=True)):
        data = b"".join(chunk for chunk, _ in chunks)
        rows = b"".join(struct.pack("<III", data.index(chunk) + len(chunk), at, at) for chunk, at in chunks)
        place = [kind, body.index(data), len(data), first_chunk, max(len(chunk) for chunk, _ in chunks)]
        expected.append(("part", [header, *place, b"".join(digest(chunk) for chunk, _ in chunks), kind, rows]))
    expected.append(("seal", [header, unhex(SWARM["root"]), 3, len(body), len(body), 6, 7, b""]))
    for (kind, fields), stored in zip(expected, [*vector["parts"], vector["seal"]], strict=True):
        packed = msgpack.packb(fields)
        raw = msgpack.packb([2, kind, packed, ROOT_KEY.sign(f"p2psync {kind} 2\0".encode() + packed)])
        assert raw.hex() == stored
        assert records.open_record(raw, ROOT).is_indexed


def test_a_report_may_end_before_its_cause():
    swarm = unhex(SWARM["swarm_id"])
    node = NODE_KEY.public_key().public_bytes_raw()
    packed = msgpack.packb([swarm, node, 5, [0, 0, 1], 0, False, [0, 0, 0], 0, ["gpu-7", 2000, 3000, [5, 10, 40]]])
    raw = msgpack.packb([1, "report", packed, NODE_KEY.sign(b"p2psync report 1\0" + packed)])
    vitals = records.open_report(raw, swarm).vitals
    assert (vitals.name, vitals.condition, vitals.cause) == ("gpu-7", (5, 10, 40), "")


def test_payloads():
    first = [0, 0, 1]
    later = {"prompts": [{"seed": 7, "text": "a"}], "sampling": {"stop": ["b"], "min_p": 0.5}, "may_share_batch": True}
    task = {"id": 5, "request": later, "is_streamed": True}
    delta = {"sample": 0, "completion_ids": [3], "logprobs": [-0.5], "text": "c", "position": first, "prompt_ids": [1]}
    rollout = {"prompt_ids": [1], "completion_ids": [3, 4], "logprobs": [-0.5, -1.0], "text": "c"}
    rollout |= {"finish_reason": "stop", "position": first, "last_position": [0, 0, 2]}
    for name, schema, fields in [
        ("request", Request, {"prompts": [{"seed": 7, "tokens": [1, 2]}], "sampling": {"n": 2, "max_tokens": 3}}),
        (
            "exchange",
            Exchange,
            {"session": bytes(range(16)), "number": 1, "answered": 1, "start": [task], "cancel": [4]},
        ),
        ("news", News, {"number": 1, "deltas": [[5, delta]], "replies": [[5, {"rollouts": [rollout]}]]}),
    ]:
        plain = unhex(VECTORS["payloads"][name])
        assert msgpack.unpackb(plain) == fields
        assert zstandard.decompress(payloads.encode(payloads.decode(zstandard.compress(plain), schema))) == plain


@pytest.mark.parametrize("schema", [Request, Sampling, Reply, Delta, Exchange, Task, News])
def test_every_field_of_a_payload_is_in_the_specification(schema):
    page = (FOLDER / "calls.md").read_text()
    assert [name for name in schema.__struct_fields__ if f"`{name}`" not in page] == []


def test_every_message_has_a_vector_and_a_row_in_the_specification():
    rows = dict(re.findall(r"^\| (\d+) \| (\w+) \|", (FOLDER / "swarm.md").read_text(), re.MULTILINE))
    assert list(rows.values()) == list(SWARM["messages"]) == [kind.__name__ for kind in get_args(messages.Message)]
    for tag, name in rows.items():
        data = unhex(SWARM["messages"][name])
        fields = msgpack.unpackb(data)
        message = messages.decode_message(data)
        assert (fields[0], type(message).__name__, messages.encode_message(message)) == (int(tag), name, data)
        assert messages.decode_message(msgpack.packb([*fields, "a later field"])) == message
    assert messages.decode_message(msgpack.packb([99, "a later kind"])) is None
