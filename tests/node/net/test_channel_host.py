"""The host around the channel: many connections to one peer, gossip over them, and dialling by name."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio

from p2psync.errors import NetworkError
from p2psync.node.net.gossip import Gossip
from p2psync.node.net.host import close_connection
from p2psync.node.net.tcp import open_tcp
from p2psync.protocol.addresses import Address
from p2psync.protocol.invite import Invite
from tests.support.channel import ECHO, echoed, in_trio, running_node, until


@asynccontextmanager
async def gossiping_node():
    """With the Pubsub beneath its gossip."""
    async with running_node() as node, trio.open_nursery() as nursery:
        gossip = Gossip(node.host, Invite(bytes(32), bytes(32)), lambda peer: True)
        nursery.start_soon(gossip.run, lambda seal: None)
        await until(lambda: gossip._pubsub.topic_ids)
        yield node, gossip._pubsub
        nursery.cancel_scope.cancel()


async def dial_at_once(node, port, count):
    connections = []

    async def dial():
        connections.append(await node.dial(port))

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(dial)
    return connections


@in_trio
async def test_sixteen_connections_from_one_address_all_work():
    async with running_node() as dialler, running_node() as listener:
        for connection in await dial_at_once(dialler, listener.port, 16):
            assert not connection.get_streams()  # libp2p opens none of its own
            assert await echoed(await dialler.host.open_stream(connection, ECHO), b"x") == b"x"
        assert len(listener.host.libp2p.get_network().get_connections()) == 16


@pytest.mark.parametrize("closed", ["the extra ones", "all but the newest"])
@in_trio
async def test_gossip_lasts_until_the_last_connection_closes(closed):
    async with gossiping_node() as (dialler, near), gossiping_node() as (listener, far):
        topics = [await pubsub.subscribe("test") for pubsub in (near, far)]
        await dial_at_once(dialler, listener.port, 4)
        await until(lambda: all(pubsub.peers and pubsub.router.mesh["test"] for pubsub in (near, far)))
        connections = dialler.host.libp2p.get_network().get_connections()
        kept = connections.pop(0 if closed == "the extra ones" else -1)
        for connection in connections:
            await close_connection(connection.muxed_conn)
        await until(lambda: len(listener.host.libp2p.get_network().get_connections()) == 1)
        await trio.sleep(0.3)  # libp2p tells Pubsub 0.1 s after a connection closes
        assert near.router.mesh["test"] and far.router.mesh["test"]
        await until(lambda: near.peers and far.peers)

        for sender in (near, far):
            await sender.publish("test", b"news")
            for topic in topics:
                assert (await topic.get()).from_id == sender.my_id.to_bytes()

        await close_connection(kept.muxed_conn)
        await until(
            lambda: not any(pubsub.peers or pubsub.peer_topics or pubsub.router.peer_protocol for pubsub in (near, far))
        )


class Resolver(trio.abc.HostnameResolver):
    """Knows only IPv4 addresses on loopback, of which the first has no listener."""

    def __init__(self):
        self.families = []

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        self.families.append(family)
        if family == socket.AF_INET6:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in ("127.0.0.2", "127.0.0.1")]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


@pytest.mark.parametrize(("kind", "family"), [("dns", socket.AF_UNSPEC), ("dns4", socket.AF_INET)])
@in_trio
async def test_a_name_resolves_in_the_family_of_its_kind(kind, family):
    trio.socket.set_custom_hostname_resolver(resolver := Resolver())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(kind, "node.test", listener.getsockname()[1])
        async with await open_tcp(address) as tcp:
            assert tcp.socket.getpeername() == listener.getsockname()
        with pytest.raises(NetworkError, match="does not resolve"):
            await open_tcp(address._replace(kind="dns6"))
    with pytest.raises(NetworkError, match="connection refused"):
        await open_tcp(address)
    assert resolver.families == [family, socket.AF_INET6, family]
