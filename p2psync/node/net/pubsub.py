"""py-libp2p's GossipSub, adjusted: for members only, within bounds, and over several connections to one peer."""

from collections.abc import Callable
from typing import Any, cast
from weakref import WeakValueDictionary

import trio
from libp2p.abc import INetStream
from libp2p.host.exceptions import StreamFailure
from libp2p.network.exceptions import SwarmException
from libp2p.network.stream.exceptions import StreamReset
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue

from p2psync.node.net.channel.connection import Connection
from p2psync.throttling import TokenBucket

_ADMISSION_SECONDS = 5.0  # the two ends of a handshake do not finish at the same moment
_BYTES_PER_SECOND = 32 << 10  # from one peer; a seal takes under 1 KiB
_BYTES_AT_ONCE = 256 << 10
_BYTES_PER_READ = 32  # so that empty messages are not free


class _RateLimitedStream:
    """A stream that is read no faster than its peer's token bucket allows. The rest waits at the peer."""

    def __init__(self, stream: INetStream, bucket: TokenBucket) -> None:
        self._stream = stream
        self._bucket = bucket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def read(self, n: int | None = None) -> bytes:
        data = await self._stream.read(n)
        connection = cast(Connection, self._stream.muxed_conn)
        while not self._bucket.take(trio.current_time(), len(data) + _BYTES_PER_READ):
            if connection.is_closed:
                raise StreamReset
            await trio.sleep(0.1)
        return data


class OwnTopicsRouter(GossipSub):
    """Ignores other topics, and addresses from peers. The stock router would keep a record of each, with no bound."""

    async def handle_graft(self, graft_msg: rpc_pb2.ControlGraft, sender_peer_id: ID) -> None:
        if graft_msg.topicID in self.mesh:
            await super().handle_graft(graft_msg, sender_peer_id)

    async def handle_prune(self, prune_msg: rpc_pb2.ControlPrune, sender_peer_id: ID) -> None:
        if prune_msg.topicID in self.mesh:
            prune_msg.ClearField("peers")
            await super().handle_prune(prune_msg, sender_peer_id)


class _MultiConnectionPubsub(Pubsub):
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
        """Opens a new stream if a connection remains, and the peer then keeps its topics and its place in the mesh."""
        if self._peer_is_connected(peer_id):
            self.peers.pop(peer_id, None)
            if (queue := self.peer_queues.pop(peer_id, None)) is not None:
                queue.close()
            self._schedule_peer_stream_retry(peer_id)
        else:
            super()._handle_dead_peer(peer_id)
            if peer_id in cast(GossipSub, self.router).peer_protocol:  # it was between streams
                self.router.remove_peer(peer_id)


class MembersOnlyPubsub(_MultiConnectionPubsub):
    """Talks only to peers that have proved the secret. Stock Pubsub greets, and listens to, any that connects."""

    def __init__(self, *arguments: Any, is_member: Callable[[str], bool], **options: Any) -> None:
        self._is_member = is_member
        self._buckets = dict[ID, TokenBucket]()
        super().__init__(*arguments, **options)

    async def _handle_new_peer(self, peer_id: ID) -> None:
        if await self._becomes_member(peer_id):
            await super()._handle_new_peer(peer_id)

    async def stream_handler(self, stream: INetStream) -> None:
        peer_id = stream.muxed_conn.peer_id
        if await self._becomes_member(peer_id):
            self._buckets = {peer: it for peer, it in self._buckets.items() if self._is_member(str(peer))}
            bucket = self._buckets.setdefault(peer_id, TokenBucket(_BYTES_PER_SECOND, _BYTES_AT_ONCE))
            await super().stream_handler(cast(INetStream, _RateLimitedStream(stream, bucket)))
        else:
            await stream.reset()

    def handle_subscription(self, origin_id: ID, sub_message: rpc_pb2.RPC.SubOpts) -> None:
        """Records only subscriptions to this node's topic. Until it has subscribed itself, it must record all."""
        if not self.topic_ids or sub_message.topicid in self.topic_ids:
            super().handle_subscription(origin_id, sub_message)

    def _schedule_peer_stream_retry(self, peer_id: ID) -> None:
        if self._is_member(str(peer_id)):
            super()._schedule_peer_stream_retry(peer_id)

    async def _becomes_member(self, peer_id: ID) -> bool:
        with trio.move_on_after(_ADMISSION_SECONDS):
            while not self._is_member(str(peer_id)):
                await trio.sleep(0.1)
        return self._is_member(str(peer_id))
