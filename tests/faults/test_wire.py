"""Real nodes on loopback, and members written here on stock py-libp2p that misuse their connection."""

import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import msgpack
import psutil
import pytest
import trio
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils import encode_varint_prefixed
from msgspec.structs import replace

from p2psync.codec.packing import pack
from p2psync.node.net import gossip
from p2psync.node.net.connection_manager import BULK_PROTOCOL
from p2psync.node.net.link import framed
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.invite import Invite
from p2psync.protocol.messages import encode_message
from p2psync.protocol.records import NOTHING
from tests.node.test_admission import HUNG_UP, Target, visiting
from tests.support.processes import PATIENCE, Nodes, eventually, without_addresses
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.faults

MIB = 1 << 20
MOST_GROWTH = 150 * MIB  # each bomb here would take at least a GiB


def array_of(count, item):
    return b"\xdd" + count.to_bytes(4, "big") + item * count


def zeros_packed(size):
    compressor = zstandard.ZstdCompressor(level=1).compressobj(size)
    return b"".join([*(compressor.compress(bytes(MIB)) for _ in range(size // MIB)), compressor.flush()])


class Watched:
    """A node's log and peak memory from now on."""

    def __init__(self, node, home):
        self._node = node
        self._log = home / "node.log"
        self._pid = node.status()["pid"]
        self._start = len(self._log.read_text())
        self._rss = psutil.Process(self._pid).memory_info().rss
        self._peak = self._peak_rss()

    def _peak_rss(self):
        with open(f"/proc/{self._pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    def logged(self):
        return self._log.read_text()[self._start :]

    def assert_logged(self, text):
        eventually(lambda: text in self.logged())

    def assert_bounded(self):
        assert self._node.status()["pid"] == self._pid
        assert self._peak_rss() < max(self._peak, self._rss) + MOST_GROWTH


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("target"))
    target = Target(nodes)
    target.home = nodes.folder / "worker"
    yield target
    nodes.close()


@pytest.fixture
def watched(target):
    yield (watched := Watched(target.node, target.home))
    watched.assert_bounded()
    target.assert_unmoved()


@asynccontextmanager
async def joined(node, invite, seconds=25):
    async with visiting(SimpleNamespace(node=node), seconds) as visitor:
        await visitor.greet(invite)
        visitor.bulk = await visitor.host.new_stream(visitor.node, [BULK_PROTOCOL])
        yield visitor


def send_until_dropped(target, data, stream="control"):
    async def visit():
        async with joined(target.node, target.invite) as visitor, trio.open_nursery() as nursery:
            nursery.start_soon(write, getattr(visitor, stream))
            await visitor.expect_hang_up()
            nursery.cancel_scope.cancel()

    async def write(stream):
        with suppress(*HUNG_UP):
            await write_all(stream, data)

    trio.run(visit)


async def write_all(stream, data):
    for at in range(0, len(data), 1 << 15):  # stock Noise takes no more than 64 KiB at once
        await stream.write(data[at : at + (1 << 15)])


@pytest.mark.parametrize(
    ("stream", "data", "reason"),
    [
        ("bulk", (100 * MIB).to_bytes(4, "big"), "over the limit of 2,097,152"),
        ("control", framed(b"\x93\x0f\x00" + b"\x91" * 5000 + b"\x00"), "too long or too deep"),
        ("control", framed(b"\x93\x0f\x00" + array_of(100, array_of(1000, b"\x90"))), "more than 4,096 values"),
        ("control", framed(b"\x91\x7f") * 50_000, "flood of messages of unknown kinds"),
        ("control", framed(encode_message(messages.Get(bytes(16), [0] * 1024, 0))) * 200, "flood of messages"),
    ],
    ids=["a manifest that nobody asked for", "deep", "wide", "unknown kinds", "requests"],
)
def test_input_past_a_limit_ends_the_connection(target, watched, stream, data, reason):
    send_until_dropped(target, data, stream)
    watched.assert_logged(reason)


def test_bombs_are_refused_under_a_cap_on_memory_and_time():
    program = """if True:
        import resource
        from p2psync.errors import FormatError
        from p2psync.protocol.messages import decode_message
        wide = b"\\xdc\\x04\\x00"
        bombs = [
            b"\\xdd\\x02\\x00\\x00\\x00" + b"\\x90" * (1 << 25),
            wide + (wide + (wide + b"\\x80" * 1024) * 1024) * 32,
            b"\\xdd\\x01\\x00\\x00\\x00" * 1000 + bytes(1 << 24),
            b"\\x81\\xa1k" * (1 << 20),
        ]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for bomb in bombs:
            try:
                decode_message(bomb)
            except FormatError:
                print("refused")
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.stdout.split(), result.stderr) == (["refused"] * 4, "")


def test_text_from_a_peer_forges_no_line_of_the_log(target, watched):
    forged = "\n2026-01-01 00:00:00 ERROR forged \x1b[2J" * 1000
    send_until_dropped(target, framed(msgpack.packb([8, bytes(16), 0, forged])))
    watched.assert_logged("forged")
    (line,) = [line for line in watched.logged().splitlines() if "forged" in line]
    assert line.isprintable()
    assert len(line) < 600


def test_a_record_of_another_swarm_gets_a_ban(target, watched):
    key = Ed25519PrivateKey.generate()
    seal = target.log.seals[-1]
    header = replace(
        seal.header, swarm=records.swarm_id(records.public_key_of(key)), position=records.Position(0, 0, 9)
    )
    foreign = records.sign(replace(seal, header=header), key)
    send_until_dropped(target, framed(encode_message(messages.Records([foreign.raw]))))
    watched.assert_logged("banned: a record has a forged signature")


def test_a_proof_that_was_overheard_admits_nobody_else(target, watched):
    async def visit():
        async with visiting(target) as member:
            nodes_own = await member.greet(target.invite)
            members = handshake.make_hello(target.invite, str(member.host.get_id()), str(member.node), b"boot")
        for proof in (members, nodes_own):
            async with visiting(target) as stranger:
                assert await stranger.say_hello(proof) == handshake.make_refusal()

    trio.run(visit)


def test_a_peer_that_asks_and_never_reads_costs_little(target, watched):
    patch = target.log.seals[0]
    table = bytes(32)
    questions = [
        messages.GetSeals(NOTHING),
        messages.GetParts(patch.attempt, 0),
        messages.GetManifest(False),
        messages.Get(patch.attempt, [0, 1, 2], 9),
        messages.Get(table, [0], 1),
        messages.Status(hops=0),
        messages.Status(hops=5),
        messages.Ping(0),
        messages.Widen(16),
        messages.Peers([], [messages.PeerRecord("\x1b[2J", ["\n"], 0)]),
    ]

    async def visit():
        async with joined(target.node, target.invite) as visitor:
            await write_all(visitor.control, b"".join(map(framed, map(encode_message, questions))) * 1500)
            await visitor.send(messages.Records([b"the end"]))
            await trio.to_thread.run_sync(watched.assert_logged, "banned: a record")

    trio.run(visit)


def test_old_seals_are_not_gossiped_again_and_a_flood_of_gossip_is_not_read(target, watched):
    topic = f"p2psync/heads/{target.invite.subkey('gossip').hex()[:32]}"
    heard = target.node.status()["counters"]["gossip_heard"]
    written = 0

    async def visit():
        nonlocal written
        async with joined(target.node, target.invite) as visitor:
            stream = await visitor.host.new_stream(visitor.node, [gossip.PROTOCOL])
            key = visitor.host.get_private_key()
            for number in range(20):
                message = rpc_pb2.Message(
                    data=target.log.seals[0].raw,
                    topicIDs=[topic],
                    from_id=visitor.host.get_id().to_bytes(),
                    seqno=number.to_bytes(8),
                )
                message.signature = key.sign(b"libp2p-pubsub:" + message.SerializeToString())
                message.key = key.get_public_key().serialize()
                await stream.write(encode_varint_prefixed(rpc_pb2.RPC(publish=[message]).SerializeToString()))
            junk = rpc_pb2.RPC(publish=[rpc_pb2.Message(data=bytes(30_000), topicIDs=[topic])]).SerializeToString()
            with trio.move_on_after(3):
                while True:
                    await stream.write(encode_varint_prefixed(junk))
                    written += len(junk)

    trio.run(visit)
    assert target.node.status()["counters"]["gossip_heard"] <= heard + 1
    assert written < 2 * MIB


@pytest.mark.parametrize("bomb", ["table", "lists", "segment"])
def test_a_bomb_for_a_newcomer_gets_a_ban(target, nodes, bomb):
    node = nodes.subscriber(without_addresses(target.invite.encode()))
    watched = Watched(node, nodes.folder / "worker")
    seal = target.log.seals[-1]
    zeros = zeros_packed(1 << 30)

    async def visit():
        async with joined(target.node, target.invite) as asker:
            await asker.send(messages.GetManifest(False))
            real = (await asker.receive(asker.bulk)).manifest
        manifest = {"table": pack((zeros, b"")), "lists": array_of(20_000_000, b"\x90"), "segment": real}[bomb]
        async with joined(node, target.invite, PATIENCE) as visitor:
            await visitor.send(messages.Records([seal.raw]))
            with suppress(*HUNG_UP):
                while True:
                    match await visitor.receive():
                        case messages.GetManifest():
                            answer = messages.ManifestData(seal.raw, manifest)
                            await write_all(visitor.bulk, framed(encode_message(answer)))
                        case messages.Get(table, indexes):
                            for index in indexes:
                                answer = messages.SegmentData(table, index, seal.position, b"\x01" + zeros)
                                await write_all(visitor.bulk, framed(encode_message(answer)))
                        case messages.Status():
                            await visitor.send(messages.Status(*[seal.position] * 3, head_mark=seal.digest[:8]))

    trio.run(visit)
    watched.assert_logged("banned: it keeps sending" if bomb == "segment" else "banned: it sent a manifest")
    watched.assert_bounded()
    assert node.version == 0


async def misbehave(visitor, how):
    """Poses as the trainer, with every version. What it is asked for comes damaged, slowly or never."""
    far = records.Position(0, 0, 1 << 40)
    boast = messages.Status(far, far, far, NOTHING, far, hops=0, takes_pushes=True, uplink=1 << 50)
    promised = set()

    async def keep_boasting():
        while True:
            await visitor.send(boast)
            await trio.sleep(0.5)
            if how == "trickle":
                await visitor.bulk.write(b"\x01")

    if how == "trickle":
        await visitor.bulk.write(MIB.to_bytes(4, "big"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_boasting)
        while True:
            match await visitor.receive():
                case messages.Have(key) | messages.GetParts(key) if len(key) == 16 and key not in promised:
                    promised.add(key)
                    await visitor.send(messages.Have(key, 0, b"\xff" * 16))
                    await visitor.send(messages.Pushing(key, list(range(128))))
                case messages.Get(key, indexes) if how == "damage" and len(key) == 16:
                    for index in indexes:
                        await visitor.bulk.write(framed(encode_message(messages.Chunk(key, index, b"bad"))))


def test_honest_nodes_converge_with_a_third_of_the_peers_faulty(nodes):
    run = Run(shapes={"weight": (2000, 1000)})
    publisher = nodes.publisher()
    publisher.publish(run.step())
    invite = Invite.decode(publisher.invite)
    workers = nodes.subscribers(publisher.invite, 3)
    honest = [publisher, *workers]

    async def visit(node, how, task_status):
        async with joined(node, invite, 2 * PATIENCE) as visitor:
            task_status.started()
            try:
                await misbehave(visitor, how)
            except* HUNG_UP:
                pass

    def train():
        """Chance decides who is asked, so it goes on until the faults have been felt."""
        while publisher.version < 4 or not any(it.status()["counters"]["retransmissions"] for it in workers):
            version = publisher.publish(run.step(1e-3))
            assert version < 40
            for worker in workers:
                worker.wait(version, PATIENCE)

    async def main():
        async with trio.open_nursery() as nursery:
            for node in honest:  # two faulty peers to each node's three honest ones
                for how in ("damage", "trickle"):
                    await nursery.start(visit, node, how)
            await trio.to_thread.run_sync(train)
            nursery.cancel_scope.cancel()

    trio.run(main)
    for worker in workers:
        assert_same(worker.state_dict(), run.state())
