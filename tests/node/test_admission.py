"""A real node, and a peer written here on stock py-libp2p that breaks the rules."""

from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from libp2p import new_host
from libp2p.host.exceptions import StreamFailure
from libp2p.host.ping import PingService
from libp2p.network.stream.exceptions import StreamError
from libp2p.peer.peerinfo import info_from_p2p_addr
from multiaddr import Multiaddr

import p2psync
from p2psync.node.net import gossip
from p2psync.node.net.connection_manager import BULK_PROTOCOL, CONTROL_PROTOCOL
from p2psync.node.net.link import framed
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.invite import Invite
from p2psync.store.disk.patch_log import PatchLog
from p2psync.store.home.home import Home
from tests.support.processes import PATIENCE, Nodes, eventually
from tests.support.weights import Run, assert_same

HUNG_UP = (StreamError, EOFError)


class Target:
    """A follower at version 3 whose trainer has gone."""

    def __init__(self, nodes):
        run = Run()
        publisher = nodes.publisher()
        self.invite = Invite.decode(publisher.invite)
        self.node = nodes.subscriber(publisher.invite)
        for _ in range(3):
            self.node.wait(publisher.publish(run.step()), PATIENCE)
        publisher.close()
        self.state = run.state()
        self.log = PatchLog(Home(nodes.folder / "trainer"), self.invite.root_key)

    def assert_unmoved(self):
        status = self.node.status()
        assert (status["version"], status["head"]) == (3, 3)
        assert_same(self.node.state_dict(), self.state)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("target"))
    yield Target(nodes)
    nodes.close()


class Visitor:
    def __init__(self, host, node):
        self.host = host
        self.node = node

    async def greet(self, invite, claimed_id=None):
        sender = claimed_id or str(self.host.get_id())
        return await self.say_hello(handshake.make_hello(invite, sender, str(self.node), b"boot"))

    async def say_hello(self, hello):
        self.control = await self.host.new_stream(self.node, [CONTROL_PROTOCOL])
        await self.control.write(framed(hello))
        return await self._read_frame(self.control)

    async def join(self, invite):
        handshake.check_hello(await self.greet(invite), invite, str(self.node), str(self.host.get_id()))
        await self.host.new_stream(self.node, [BULK_PROTOCOL])

    async def send(self, message):
        await self.control.write(framed(messages.encode_message(message)))

    async def receive(self, stream=None):
        return messages.decode_message(await self._read_frame(stream or self.control))

    async def _read_frame(self, stream):
        return await self._read(stream, int.from_bytes(await self._read(stream, 4), "big"))

    async def _read(self, stream, count):
        data = b""
        while len(data) < count:
            if not (more := await stream.read(count - len(data))):
                raise EOFError
            data += more
        return data

    async def expect_hang_up(self):
        with pytest.raises(HUNG_UP):  # noqa: PT012
            while True:
                await self.receive()


@asynccontextmanager
async def visiting(target, seconds=25):
    """By default for less than the time after which a node drops any silent peer."""
    host = new_host()
    info = info_from_p2p_addr(Multiaddr(target.node.addresses[0]))
    with trio.fail_after(seconds):
        async with host.run([]):
            await host.connect(info)
            yield Visitor(host, info.peer_id)


def test_a_stranger_gets_ping_and_identify_only(target):
    async def visit():
        async with visiting(target) as visitor:
            host = visitor.host
            gossiped = trio.Event()

            async def on_gossip(stream):
                gossiped.set()

            host.set_stream_handler(gossip.PROTOCOL, on_gossip)
            assert await PingService(host).ping(visitor.node)
            assert await (await host.new_stream(visitor.node, ["/ipfs/id/1.0.0"])).read(10)
            for protocol in (BULK_PROTOCOL, gossip.PROTOCOL):
                with pytest.raises((*HUNG_UP, StreamFailure)):
                    await (await host.new_stream(visitor.node, [protocol])).read(1)
            assert not gossiped.is_set()
            assert str(host.get_id()) not in [peer["id"] for peer in target.node.status()["peers"]]

    trio.run(visit)


@pytest.mark.parametrize("how", ["wrong secret", "another peer's proof"])
def test_a_peer_without_the_secret_is_refused(target, how):
    async def visit():
        async with visiting(target) as visitor:
            if how == "wrong secret":
                answer = await visitor.greet(replace(target.invite, secret=bytes(32)))
            else:
                answer = await visitor.greet(target.invite, claimed_id=records.peer_id_of(bytes(32)))
            assert answer == handshake.make_refusal()
            with pytest.raises(HUNG_UP):
                await visitor.receive()

    trio.run(visit)
    target.assert_unmoved()


@pytest.mark.faults
def test_a_node_of_format_1_is_a_member_until_the_swarm_needs_more(nodes):
    run = Run()
    publisher = nodes.publisher()
    publisher.publish(run.state())
    invite = Invite.decode(publisher.invite)

    async def greet_in_format_1(visitor):
        ours = str(visitor.host.get_id())
        answer = await visitor.say_hello(handshake.make_hello(invite, ours, str(visitor.node), b"boot", formats=(1,)))
        handshake.check_hello(answer, invite, str(visitor.node), ours, formats=(1,))

    def publish_for_a_partial_worker():
        nodes.subscriber(publisher.invite, only="embed").wait(1, PATIENCE)
        eventually(lambda: publisher.status()["nodes"])
        publisher.publish(run.step())

    async def visit():
        async with visiting(SimpleNamespace(node=publisher)) as old:
            await greet_in_format_1(old)
            await old.host.new_stream(old.node, [BULK_PROTOCOL])
            await old.receive()
            await trio.to_thread.run_sync(publish_for_a_partial_worker)
            await old.expect_hang_up()
        async with visiting(SimpleNamespace(node=publisher)) as old:
            with pytest.raises(p2psync.InviteError, match="speaks another format of the protocol: upgrade p2psync"):
                await greet_in_format_1(old)

    trio.run(visit)


def test_a_subscriber_with_a_wrong_secret_is_told_and_keeps_its_home_free(target, nodes):
    wrong = Invite(bytes(range(32)), bytes(32)).encode()
    subscriber = nodes.subscriber(wrong, peers=target.node.addresses)
    with pytest.raises(p2psync.InviteError, match=r"refused.*another swarm"):
        subscriber.wait()
    with pytest.raises(p2psync.NotReadyError):
        subscriber.state_dict()
    subscriber.close()
    assert nodes.subscriber(target.invite.encode(), peers=target.node.addresses).wait(3, PATIENCE) == 3


def test_a_forged_signature_is_refused(target):
    real = target.log.seals[-1]
    header = msgspec.structs.replace(real.header, position=records.Position(0, 0, 4), parent=real.position)
    forged = records.sign(msgspec.structs.replace(real, header=header), Ed25519PrivateKey.generate())
    bans = target.node.status()["counters"]["bans"]

    async def visit():
        async with visiting(target) as visitor:
            await visitor.join(target.invite)
            await visitor.send(messages.Records([forged.raw]))
            await visitor.expect_hang_up()

    trio.run(visit)
    assert target.node.status()["counters"]["bans"] == bans + 1
    target.assert_unmoved()


def test_a_replayed_old_version_is_refused(target):
    old = target.log.seals[0]
    patch = target.log.find(old.attempt)

    async def visit():
        async with visiting(target) as visitor:
            await visitor.join(target.invite)
            await visitor.send(messages.Records([*(part.raw for part in patch.parts), old.raw]))
            await visitor.send(messages.Status(old.position, old.position, old.position, records.NOTHING, old.position))
            for index in range(patch.parts[-1].chunks.stop):
                await visitor.send(messages.Chunk(old.attempt, index, patch.read_chunk(index)))
            await visitor.send(messages.GetSeals(target.log.seals[-1].position))
            while (message := await visitor.receive()) != messages.Records([]):
                assert not isinstance(message, messages.Get | messages.GetParts | messages.GetManifest)

    trio.run(visit)
    target.assert_unmoved()


@pytest.mark.parametrize(
    "data", [framed(b"\xc1"), framed(b"\x92\x06\x00"), b"\xff" * 4], ids=["bytes", "fields", "size"]
)
def test_a_malformed_message_only_ends_its_connection(target, data):
    async def visit():
        async with visiting(target) as visitor:
            await visitor.join(target.invite)
            await visitor.control.write(data)
            await visitor.expect_hang_up()

    trio.run(visit)
    target.assert_unmoved()
