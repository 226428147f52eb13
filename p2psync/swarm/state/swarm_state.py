"""The state that all parts of the core share: the time, the neighbours, and the actions to return."""

from collections import deque
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.addresses import Address
from p2psync.protocol.messages import OWNER, SIGNER, Message, Profile, Status
from p2psync.protocol.records import NOTHING, Position, Seal
from p2psync.swarm.actions import Action, Send
from p2psync.swarm.events import Endpoints, StoreState
from p2psync.swarm.state.ban_score import BanScore
from p2psync.swarm.state.outbox import Outbox
from p2psync.swarm.state.patch_transfer import PatchTransfer
from p2psync.swarm.state.peer_limits import PeerRateLimits
from p2psync.swarm.state.requests import Requests
from p2psync.swarm.state.round_trip import RoundTrip
from p2psync.swarm.state.site import Site
from p2psync.swarm.state.throughput import Throughput
from p2psync.swarm.state.uplink import Uplink
from p2psync.swarm.status import Counters
from p2psync.throttling import RateLimiter

STATUS_SECONDS = 1.0
FEW_NEIGHBOURS = 5

_PINGS_REMEMBERED = 256


class PeerHoldings(NamedTuple):
    """A partial neighbour's last `Holdings`."""

    mark: bytes = b""
    table: bytes = b""
    wanted: SegmentSet = SegmentSet()
    offered: SegmentSet = SegmentSet()


@dataclass(slots=True)
class Neighbour:
    """All that the core knows of one connected peer. `Mesh` makes it, and it is dropped with the last connection."""

    peer: str
    host: str
    heard_at: float
    dialled: Address | None = None  # where this node reached it
    is_reachable: bool = False  # somebody has dialled it
    is_silent: bool = False  # it has missed a status, so nothing is entrusted to it until it speaks again
    connected_at: float = 0.0
    connections: int = 1
    endpoints: list[Endpoints] = field(default_factory=list)  # of those connections, the oldest first
    features: frozenset[str] = frozenset()
    speaks_format_2: bool = True
    status: Status = field(default_factory=Status)
    profile: Profile = field(default_factory=Profile)
    profile_sent: Profile | None = None
    holdings: PeerHoldings = field(default_factory=PeerHoldings)
    seems_near: bool = False  # from this end; a mate finds the same
    is_doubted: bool = False  # it has failed to deliver, so its site does not count on what it claims to have
    addresses: list[Address] = field(default_factory=list)
    local_addresses: list[Address] = field(default_factory=list)
    round_trip: RoundTrip = field(default_factory=RoundTrip)
    chunks: Requests = field(default_factory=lambda: Requests(least_timeout=2.0))
    segments: Requests = field(default_factory=lambda: Requests(least_timeout=4.0))
    outbox: Outbox = field(default_factory=Outbox)
    limits: PeerRateLimits = field(default_factory=PeerRateLimits)
    pings: deque[int] = field(default_factory=lambda: deque(maxlen=_PINGS_REMEMBERED))  # that await an answer
    leads: deque[Address] = field(default_factory=deque)  # that this node first heard of from it
    punch_leads: deque[str] = field(default_factory=deque)  # the same for nodes that it can introduce
    ban_score: BanScore = field(default_factory=BanScore)
    parts_asked_at: float = float("-inf")

    @property
    def data_connections(self) -> int:
        """The connections that carry pieces. Of three or more, the first is left to control messages."""
        return self.connections - (self.connections > 2)

    @property
    def has_few_sources(self) -> bool:
        """Whether it depends on the few neighbours that it has, and is a poor way to the rest of the swarm."""
        return self.status.neighbours < FEW_NEIGHBOURS

    def segments_of(self, table: bytes) -> int:
        """The set of a table's segments that it has, if it holds a version: all, unless it is partial."""
        if not self.status.is_partial:
            return -1
        return self.holdings.offered.bits if self.holdings.table == table else 0

    def chunks_wanted(self, transfer: PatchTransfer, if_unknown: int = 0) -> int:
        """The set of a patch's chunks that it fetches. Until it has a new table, its frames are unknown."""
        if not self.status.is_partial or transfer.table is None:
            return -1
        if self.status.is_owner:
            return transfer.common
        if self.holdings.table != transfer.table:
            return transfer.common | if_unknown
        return transfer.chunks_for(self.holdings.wanted)


@dataclass
class Pin:
    """A version that one neighbour keeps still for this node. The tip stays there until it is whole."""

    peer: str
    seal: Seal
    misses: int = 0  # segments that it could not serve at that version


@dataclass
class SwarmState:
    """The data that more than one part of the core needs. `Swarm` owns it, and gives it to each part.

    `now` is the time of the event that is being handled. Parts append to `actions`, which `Swarm.handle` returns.
    """

    random: Random
    now: float
    upload_limit: RateLimiter
    download_limit: RateLimiter
    own_id: str
    holds_weights: bool
    is_partial: bool = False
    share_name: str = ""
    colleagues: tuple[str, ...] = ()  # a signer's owners, or an owner's signer
    own_transfer: PatchTransfer | None = None  # of the version that a signer or an owner is helping to make
    is_starved: bool = False  # it waits for pieces that no neighbour has
    takes_pushes: bool = False  # the trainer may send it chunks unasked
    is_halted: bool = False  # the weights must stay as they are, so a skip that was under way must not finish
    has_news: bool = False  # of pieces, that some neighbour may not have been told
    pin: Pin | None = None
    mirrored: Position = NOTHING  # the newest version that the mirror was seen to have
    store: StoreState = field(default_factory=StoreState)
    neighbours: dict[str, Neighbour] = field(default_factory=dict)
    site: Site = field(default_factory=Site)
    counters: Counters = field(default_factory=Counters)
    throughput: Throughput = field(default_factory=Throughput)
    uplink: Uplink = field(default_factory=Uplink)
    actions: list[Action] = field(default_factory=list)

    @property
    def tip(self) -> Position:
        return NOTHING if self.store.tip is None else self.store.tip.position

    @property
    def is_trainers(self) -> bool:
        """Whether it is a signer or an owner."""
        return self.share_name in (SIGNER, OWNER)

    @property
    def share_of_segments(self) -> float:
        share = self.store.share
        return 1.0 if share is None else share.wanted.bits.bit_count() / max(self.store.segments, 1)

    def send(self, peer: str, message: Message) -> None:
        self.actions.append(Send(peer, message))
