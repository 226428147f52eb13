"""Writes vectors.json beside this file."""

import json
from pathlib import Path

import msgspec
import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import p2psync
from p2psync.codec import dense, sparse
from p2psync.codec.changes import find_change
from p2psync.codec.dtypes import Array, layout_of
from p2psync.codec.frames import Codec, Frame, encode_table
from p2psync.codec.manifest import Manifest, hash_segment
from p2psync.codec.table import FILE, Entry, Table
from p2psync.ipc import payloads
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.addresses import parse_address
from p2psync.protocol.call_records import Answer, Call
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.protocol.exchanges import Exchange, News, Task
from p2psync.protocol.invite import Invite
from p2psync.protocol.offers import Offer
from p2psync.protocol.parts import PartCutter, PartSigner
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Delta, Prompt, Reply, Request, Rollout, Sampling
from p2psync.store.indexed_parts import FrameChunker, hash_parts, table_part

ROOT_SEED = bytes(range(32))
NODE_SEED = bytes(range(32, 64))
OBSERVED = "/ip4/198.51.100.1/tcp/40001"
SECRET = bytes(range(64, 96))


def as_bytes(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.uint8).numpy()


def segment_vectors() -> list[dict[str, str]]:
    generator = torch.Generator().manual_seed(0)
    old = torch.randn(700, generator=generator)
    drift = torch.randn(700, generator=generator)
    mostly_ones = torch.arange(700) % 50 == 0
    cases = {
        "BF16": (old.bfloat16(), (old + 0.003 * drift).bfloat16()),
        "F16": (old.half(), torch.where(mostly_ones, -old, old).half()),
        "F32": (old[:70], torch.where(mostly_ones, drift, old + 1e-6)[:70]),
        "F8_E4M3": (old.to(torch.float8_e4m3fn), (old + 0.01 * drift).to(torch.float8_e4m3fn)),
        "F8_E5M2": (old.to(torch.float8_e5m2), (old + 0.01 * drift).to(torch.float8_e5m2)),
        "I8": ((9 * old).char(), (9 * old).char() + 1 + 40 * mostly_ones.char()),
    }
    vectors = []
    for dtype, pair in cases.items():
        (before, after), layout = map(as_bytes, pair), layout_of(dtype)
        positions, values = find_change(before, after, layout)
        payloads = {"sparse": sparse.encode(before, positions, values, layout), "dense": dense.encode(after, layout)}
        hexed = {
            name: data.hex() for name, data in {"old": before.tobytes(), "new": after.tobytes(), **payloads}.items()
        }
        vectors.append({"dtype": dtype, **hexed})
    return vectors


def patch_file_vector() -> dict[str, object]:
    old = {"b": torch.linspace(0, 1, 100).bfloat16(), "gone": torch.ones(2, dtype=torch.uint8)}
    new = {"b": old["b"].clone(), "a": torch.arange(3, dtype=torch.uint8)}
    new["b"][17] *= 1.01
    hexed = ({name: as_bytes(tensor).tobytes().hex() for name, tensor in state.items()} for state in (old, new))
    return dict(zip(("old", "new"), hexed, strict=True)) | {"patch": p2psync.diff(old, new).hex()}


def payload_vectors() -> dict[str, str]:
    """The msgpack in the payloads of calls and answers, before it is compressed."""
    first = Position(0, 0, 1)
    last = Position(0, 0, 2)
    plain = Request([Prompt(7, [1, 2])], Sampling(n=2, max_tokens=3))
    later = Request([Prompt(7, text="a")], Sampling(stop=("b",), min_p=0.5), may_share_batch=True)
    delta = Delta(0, [3], [-0.5], "c", first, prompt_ids=[1])
    reply = Reply([Rollout([1], [3, 4], [-0.5, -1.0], "c", "stop", first, last_position=last)])
    exchange = Exchange(bytes(range(16)), 1, 1, [Task(5, payloads.for_bundling(later), True)], [4])
    news = News(1, [(5, delta)], [(5, payloads.for_bundling(reply))])
    examples = {"request": plain, "exchange": exchange, "news": news}
    return {name: msgspec.msgpack.encode(example).hex() for name, example in examples.items()}


def swarm_vectors() -> dict[str, object]:
    root_key, node_key = map(Ed25519PrivateKey.from_private_bytes, (ROOT_SEED, NODE_SEED))
    invite = Invite(records.public_key_of(root_key), SECRET, 0, (parse_address("192.0.2.1:4001"),))
    table = Table([Entry("config.json", FILE, (2,)), Entry("w", "BF16", (2, 2))], {"tied": "w"})
    contents = [np.arange(8, dtype=np.uint8), np.frombuffer(b"{}", np.uint8)]
    manifest = Manifest(table, list(map(hash_segment, contents)))
    frames = []
    for index, content in enumerate(contents):
        payload = dense.encode(content, table.segments[index].layout)
        frames.append(Frame(index, Codec.DENSE, manifest.hashes[index], payload).encode())
    body = encode_table(table) + b"".join(frames)
    attempt = bytes(range(16))
    first = Position(0, 0, 1)
    cutter = PartCutter(records.Header(invite.swarm, attempt, first, NOTHING, b"", table.size), root_key, 1 << 14)
    cutter.add(body)
    cutter.flush()
    seal = cutter.seal(manifest.root, None, 6, step=7)
    grant = records.sign(records.Grant(b"", invite.swarm, 1, records.public_key_of(node_key)), root_key)
    header = records.Header(invite.swarm, attempt[::-1], Position(1, 0, 1), first, seal.root, table.size, grant.raw)
    successor = PartCutter(header, node_key, 1 << 14)
    successor.add(encode_table(None))
    successor.flush()
    handover = successor.seal(seal.root, seal, 0, step=7)
    vitals = Vitals("gpu-7", 2000, 3000, Condition(Reason.FETCHING_PATCH, 10, 40))
    report = records.Report(
        b"", invite.swarm, records.public_key_of(node_key), 5, first, 10**6, vitals=vitals, held_mark=seal.mark
    )
    report = records.sign(msgspec.structs.replace(report, offer=Offer(19, 64, 4096)), node_key)
    call = records.sign(Call(b"", invite.swarm, attempt, report.key, 0, 1, b"ask", 5, 0, 0, b""), root_key)
    answer = records.sign(Answer(b"", invite.swarm, attempt, report.key, 0, 1, b"tell"), node_key)
    sender = records.peer_id_of(report.key)
    receiver = records.peer_id_of(invite.root_key)
    signer = PartSigner(
        records.IndexedHeader(**msgspec.structs.asdict(cutter.parts[0].header), table=table.digest), root_key
    )
    chunker = FrameChunker(table, 1 << 14)
    for frame in frames:
        chunker.add(frame)
    encoded = chunker.flush()
    unsigned = [table_part(encode_table(table)), encoded, *hash_parts(encoded.hashes)]
    indexed_parts = [signer.sign_plan(part.plan) for part in unsigned]
    indexed_seal = signer.seal(manifest.root, None, 6, step=7)
    examples = [
        messages.Status(first, first, first, NOTHING, first, True, 1, True, NOTHING, 10**6, 12, seal.digest[:8]),
        messages.Peers(
            ["/ip4/0.0.0.0/tcp/4001"], [messages.PeerRecord(receiver, ["/ip4/192.0.2.1/tcp/4001"], 3, 10**6)]
        ),
        messages.Records([cutter.parts[0].raw, seal.raw]),
        messages.GetSeals(first),
        messages.GetParts(attempt, 0),
        messages.Have.of(attempt, 0b1000000101000),
        messages.Get(attempt, [3, 12], 40, 2),
        messages.Chunk(attempt, 0, body),
        messages.Refusal(attempt, 3, "busy"),
        messages.GetManifest(False),
        messages.ManifestData(seal.raw, manifest.encode()),
        messages.Got(table.digest, 1),
        messages.SegmentData(table.digest, 1, first, payload),
        messages.Reports([report.raw]),
        messages.Pushing(attempt, [0]),
        messages.Ping(1_000_000),
        messages.Pong(1_000_000, 7_040_000),
        messages.Widen(5),
        messages.CallData(call.raw),
        messages.AnswerData(answer.raw),
        messages.Outdated(report.raw),
        messages.Profile(2, True, True, sender[-8:], True, False),
        messages.Introduce(receiver),
        messages.Introduction(receiver, OBSERVED, "/ip4/198.51.100.2/tcp/40002"),
        messages.NoIntroduction(receiver, True),
        messages.PunchMore(OBSERVED, [10001, 10002]),
        messages.Holdings(table.digest, b"\3", b"\2"),
        messages.GetHoldings(),
        messages.Poll(attempt, indexed_seal.raw),
        messages.Encoded(attempt, 0, encoded.plan, encoded.hashes),
        messages.Signed(0, indexed_parts[1].raw),
        messages.Prepared(attempt),
        messages.Abort(attempt, "the disk is full"),
    ]
    return {
        "root_seed": ROOT_SEED.hex(),
        "node_seed": NODE_SEED.hex(),
        "secret": SECRET.hex(),
        "swarm_id": invite.swarm.hex(),
        "invite": invite.encode(),
        "hello": {
            "from": sender,
            "to": receiver,
            "bytes": handshake.make_hello(invite, sender, receiver, b"boot", OBSERVED).hex(),
        },
        "table": table.encoded.hex(),
        "segments": [content.tobytes().hex() for content in contents],
        "root": manifest.root.hex(),
        "body": body.hex(),
        "part": cutter.parts[0].raw.hex(),
        "seal": seal.raw.hex(),
        "grant": grant.raw.hex(),
        "handover": handover.raw.hex(),
        "call": call.raw.hex(),
        "answer": answer.raw.hex(),
        "report": report.raw.hex(),
        "indexed": {
            "body": b"".join(part.data for part in unsigned).hex(),
            "parts": [part.raw.hex() for part in indexed_parts],
            "seal": indexed_seal.raw.hex(),
        },
        "messages": {type(message).__name__: messages.encode_message(message).hex() for message in examples},
    }


if __name__ == "__main__":
    vectors = {"segments": segment_vectors(), "patch_file": patch_file_vector(), "swarm": swarm_vectors()}
    vectors["payloads"] = payload_vectors()
    Path(__file__).with_name("vectors.json").write_text(json.dumps(vectors, indent=1) + "\n")
