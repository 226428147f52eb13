"""GossipSub among members only. It spreads each new seal quickly, and nothing depends on its delivery."""

import logging
import time
from collections.abc import Callable
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID

from p2psync.errors import FormatError
from p2psync.node.net.host import Host, running_service
from p2psync.node.net.pubsub import MembersOnlyPubsub, OwnTopicsRouter
from p2psync.protocol.invite import Invite
from p2psync.protocol.messages import MAX_SEAL_BYTES
from p2psync.protocol.records import NOTHING, Seal, open_seal

logger = logging.getLogger(__name__)

PROTOCOL = TProtocol("/meshsub/1.1.0")

_MAX_RPC_BYTES = 1 << 16


class Gossip:
    """Publishes and hears seals on the swarm's one GossipSub topic.

    It owns libp2p's pubsub service and router. `Driver` runs it, and gives it the seals that the core announces.
    """

    def __init__(self, host: Host, invite: Invite, is_member: Callable[[str], bool]) -> None:
        self.heard = 0
        self._root_key = invite.root_key
        self._topic = f"p2psync/heads/{invite.subkey('gossip').hex()[:32]}"
        self._router = OwnTopicsRouter([PROTOCOL], degree=6, degree_low=4, degree_high=12, heartbeat_interval=1)
        self._newest = NOTHING
        self._pubsub = MembersOnlyPubsub(
            host.libp2p, self._router, is_member=is_member, max_inbound_rpc_size=_MAX_RPC_BYTES
        )
        self._pubsub.counter = time.time_ns()  # numbers from an earlier run would be taken for duplicates
        self._pubsub.set_topic_validator(self._topic, self._is_news, False)
        self._to_announce, self._announcements = trio.open_memory_channel[Seal](8)

    def announce(self, seal: Seal) -> None:
        try:
            self._to_announce.send_nowait(seal)
        except trio.WouldBlock:
            logger.debug("gossip is behind; neighbours hear of the seal directly")

    async def run(self, hear: Callable[[Seal], None]) -> None:
        """Subscribes, and calls `hear` with each new seal. A failure ends gossip alone, and is logged."""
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
        """Accepts only a valid seal past all earlier ones. A member could otherwise send an old one round for ever."""
        if len(message.data) > MAX_SEAL_BYTES:
            return False
        try:
            position = open_seal(message.data, self._root_key).position
        except FormatError:
            return False
        is_news = position > self._newest
        self._newest = max(position, self._newest)
        return is_news
