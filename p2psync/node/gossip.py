"""GossipSub among members only. It spreads each new seal quickly, and nothing depends on its delivery."""

import logging
import time
from collections.abc import Callable
from typing import Any, cast
from weakref import WeakValueDictionary

import trio
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.host.exceptions import StreamFailure
from libp2p.network.exceptions import SwarmException
from libp2p.network.stream.exceptions import StreamReset
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue

from p2psync.errors import FormatError
from p2psync.node.channel.connection import Connection
from p2psync.node.host import Host, running_service
from p2psync.protocol.budget import Allowance
from p2psync.protocol.invite import Invite
from p2psync.protocol.messages import MAX_SEAL_BYTES
from p2psync.protocol.records import NOTHING, Seal, open_seal

logger = logging.getLogger(__name__)

PROTOCOL = TProtocol("/meshsub/1.1.0")

_ADMISSION_SECONDS = 5.0  # the two ends of a handshake do not finish at the same moment
_MAX_RPC_BYTES = 1 << 16
_BYTES_PER_SECOND, _BYTES_AT_ONCE = 32 << 10, 256 << 10  # from one peer; a seal takes under 1 KiB
_BYTES_PER_READ = 32  # so that empty messages are not free


class _Metered:
    """A stream that is read no faster than its peer's allowance. The rest waits at the peer."""

    def __init__(self, stream: INetStream, allowance: Allowance) -> None:
        self._stream, self._allowance = stream, allowance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def read(self, n: int | None = None) -> bytes:
        data = await self._stream.read(n)
        connection = cast(Connection, self._stream.muxed_conn)
        while not self._allowance.take(trio.current_time(), len(data) + _BYTES_PER_READ):
            if connection.is_closed:
                raise StreamReset
            await trio.sleep(0.1)
        return data


class _OwnTopics(GossipSub):
    """The stock router keeps a record of each topic that a peer names, and of each address that it passes on."""

    async def handle_graft(self, graft_msg: rpc_pb2.ControlGraft, sender_peer_id: ID) -> None:
        if graft_msg.topicID in self.mesh:
            await super().handle_graft(graft_msg, sender_peer_id)

    async def handle_prune(self, prune_msg: rpc_pb2.ControlPrune, sender_peer_id: ID) -> None:
        if prune_msg.topicID in self.mesh:
            prune_msg.ClearField("peers")
            await super().handle_prune(prune_msg, sender_peer_id)


class _OverManyConnections(Pubsub):
    """Keeps one stream to a peer, and moves it when its connection closes while others remain."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._greetings: WeakValueDictionary[ID, trio.Lock] = WeakValueDictionary()

    async def _handle_new_peer(self, peer_id: ID) -> None:
        async with self._greetings.setdefault(peer_id, trio.Lock()):
            try:
                await super()._handle_new_peer(peer_id)
            except (StreamFailure, StreamReset) as error:
                raise SwarmException("the greeting failed") from error  # which Pubsub tries again

    async def handle_sending_messages(self, peer_id: ID, stream: INetStream, queue: RpcQueue) -> None:
        async def watch() -> None:
            await cast(Connection, stream.muxed_conn).wait_closed()
            if self.peers.get(peer_id) is stream:
                self._handle_dead_peer(peer_id)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await super().handle_sending_messages(peer_id, stream, queue)
            nursery.cancel_scope.cancel()

    def _handle_dead_peer(self, peer_id: ID) -> None:
        """While a connection remains, the peer keeps its topics and its place in the mesh."""
        if self._peer_is_connected(peer_id):
            self.peers.pop(peer_id, None)
            if (queue := self.peer_queues.pop(peer_id, None)) is not None:
                queue.close()
            self._schedule_peer_stream_retry(peer_id)
        else:
            super()._handle_dead_peer(peer_id)
            if peer_id in cast(GossipSub, self.router).peer_protocol:  # it was between streams
                self.router.remove_peer(peer_id)


class _MembersOnly(_OverManyConnections):
    """Stock Pubsub greets, and listens to, every peer that connects."""

    is_member: Callable[[str], bool]
    allowances: dict[ID, Allowance]

    async def _handle_new_peer(self, peer_id: ID) -> None:
        if await self._becomes_member(peer_id):
            await super()._handle_new_peer(peer_id)

    async def stream_handler(self, stream: INetStream) -> None:
        if await self._becomes_member(peer_id := stream.muxed_conn.peer_id):
            self.allowances = {peer: it for peer, it in self.allowances.items() if self.is_member(str(peer))}
            allowance = self.allowances.setdefault(peer_id, Allowance(_BYTES_PER_SECOND, _BYTES_AT_ONCE))
            await super().stream_handler(cast(INetStream, _Metered(stream, allowance)))
        else:
            await stream.reset()

    def handle_subscription(self, origin_id: ID, sub_message: rpc_pb2.RPC.SubOpts) -> None:
        """Until this node has subscribed, it cannot tell its own topic from made-up ones."""
        if not self.topic_ids or sub_message.topicid in self.topic_ids:
            super().handle_subscription(origin_id, sub_message)

    def _schedule_peer_stream_retry(self, peer_id: ID) -> None:
        if self.is_member(str(peer_id)):
            super()._schedule_peer_stream_retry(peer_id)

    async def _becomes_member(self, peer_id: ID) -> bool:
        with trio.move_on_after(_ADMISSION_SECONDS):
            while not self.is_member(str(peer_id)):
                await trio.sleep(0.1)
        return self.is_member(str(peer_id))


class Gossip:
    def __init__(self, host: Host, invite: Invite, is_member: Callable[[str], bool]) -> None:
        self.heard = 0
        self._root_key, self._topic = invite.root_key, f"p2psync/heads/{invite.subkey('gossip').hex()[:32]}"
        self._router = _OwnTopics([PROTOCOL], degree=6, degree_low=4, degree_high=12, heartbeat_interval=1)
        self._newest = NOTHING
        self._pubsub = _MembersOnly(host.libp2p, self._router, max_inbound_rpc_size=_MAX_RPC_BYTES)
        self._pubsub.is_member, self._pubsub.allowances = is_member, {}
        self._pubsub.counter = time.time_ns()  # numbers from an earlier run would be taken for duplicates
        self._pubsub.set_topic_validator(self._topic, self._is_news, False)
        self._to_announce, self._announcements = trio.open_memory_channel[Seal](8)

    def announce(self, seal: Seal) -> None:
        try:
            self._to_announce.send_nowait(seal)
        except trio.WouldBlock:
            logger.debug("gossip is behind; neighbours hear of the seal directly")

    async def run(self, hear: Callable[[Seal], None]) -> None:
        try:
            async with (
                running_service(self._pubsub),
                running_service(self._router),
                trio.open_nursery() as nursery,
            ):
                await self._pubsub.wait_until_ready()
                subscription = await self._pubsub.subscribe(self._topic)
                nursery.start_soon(self._publish)
                while True:
                    message = await subscription.get()
                    self.heard += 1
                    hear(open_seal(message.data, self._root_key))
        except Exception:
            logger.exception("gossip stopped; neighbours still exchange heads directly")

    async def _publish(self) -> None:
        async for seal in self._announcements:
            await self._pubsub.publish(self._topic, seal.raw)

    def _is_news(self, _: ID, message: Any) -> bool:
        """A member could send an old seal round the swarm again and again, each time under a new number."""
        if len(message.data) > MAX_SEAL_BYTES:
            return False
        try:
            position = open_seal(message.data, self._root_key).position
        except FormatError:
            return False
        is_news, self._newest = position > self._newest, max(position, self._newest)
        return is_news
