"""protocol/vectors.json, read by p2psync and by the specification alone."""

import base64
import hmac
import io
import json
import re
from pathlib import Path
from typing import get_args

import msgpack
import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import p2psync
from p2psync.codec import dense, sparse
from p2psync.codec.dtypes import layout_of
from p2psync.codec.manifest import Manifest
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.call_records import open_answer, open_call
from p2psync.protocol.invite import Invite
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
    assert msgpack.packb([[1], ["punch", "sites", "pass-on"], proof, b"boot", observed]).hex() == hello["bytes"]

    invite = Invite.decode(text)
    assert invite.encode() == text
    assert handshake.make_hello(invite, hello["from"], hello["to"], b"boot", observed).hex() == hello["bytes"]
    of_first_release = handshake.check_hello(msgpack.packb([[1], [], proof, b""]), invite, hello["from"], hello["to"])
    assert (of_first_release.features, of_first_release.observed) == ((), "")
    with pytest.raises(p2psync.InviteError, match="upgrade p2psync on this node"):
        handshake.check_hello(msgpack.packb([[2], [], proof, b""]), invite, hello["from"], hello["to"])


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
    for name, key, fields in [
        ("part", ROOT_KEY, [header, 0, 0, len(body), 0, 2**14, digest(body)]),
        ("seal", ROOT_KEY, [header, root, 1, len(body), len(body), 6, 7, b""]),
        ("grant", ROOT_KEY, [swarm, 1, node]),
        ("handover", NODE_KEY, [successor, root, 1, 4, len(body) + 4, 0, 7, digest(unhex(SWARM["seal"]))]),
        ("report", NODE_KEY, [swarm, node, 5, [0, 0, 1], 10**6, False, [0, 0, 0], 0, vitals, mark, b"", False, True]),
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


def test_a_report_may_end_before_its_cause():
    swarm = unhex(SWARM["swarm_id"])
    node = NODE_KEY.public_key().public_bytes_raw()
    packed = msgpack.packb([swarm, node, 5, [0, 0, 1], 0, False, [0, 0, 0], 0, ["gpu-7", 2000, 3000, [5, 10, 40]]])
    raw = msgpack.packb([1, "report", packed, NODE_KEY.sign(b"p2psync report 1\0" + packed)])
    vitals = records.open_report(raw, swarm).vitals
    assert (vitals.name, vitals.condition, vitals.cause) == ("gpu-7", (5, 10, 40), "")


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
