"""What a `Swarm` tells about itself: frozen copies, which later events do not change."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from p2psync.errors import Error
from p2psync.protocol.addresses import Address
from p2psync.protocol.reach import Reach
from p2psync.protocol.records import Part, Position, Seal
from p2psync.swarm.events import Origin, StoreState


@dataclass
class Counters:
    """Totals since the node started. The names are public, as keys of the status output."""

    chunks_received: int = 0
    segments_received: int = 0
    useful_bytes: int = 0  # of the chunks and segments that were needed and good
    retransmissions: int = 0  # requests given up and made again: late, lost or answered with bad data
    bad_hashes: int = 0
    duplicates: int = 0
    bans: int = 0


class Skip(NamedTuple):
    """The node went from one held version to another by segments, and never held those between."""

    before: Position
    after: Position


class Shortfall(NamedTuple):
    """The rates of a node that receives less than the trainer publishes, in bytes a second."""

    published: float
    received: float

    def __str__(self) -> str:
        published = _in_megabits(self.published)
        received = _in_megabits(self.received)
        return f"this node is slower than the patch rate: it receives {received}, and patches come at {published}"


class NeighbourStatus(Struct, frozen=True):
    """One neighbour, as this node last heard from it."""

    peer: str
    address: Address | None  # at which it can be dialled
    held: Position
    connections: int
    rtt: float  # seconds
    is_silent: bool
    origin: Origin | None  # of its oldest connection
    is_mate: bool  # it is in this node's site
    holds_weights: bool
    share_of_segments: float | None = None  # that it holds, if it is partial


class PatchProgress(Struct, frozen=True):
    """How much of one patch has arrived. `known` and `have` are sets of chunks, with bit i for chunk i."""

    parts: tuple[Part, ...]
    known: int  # the chunks that those parts list, and that this node wants
    have: int
    lacks_parts: bool
    is_complete: bool
    is_wanted: bool  # its seal counts, and the weights may move by it


class TermPhase(Enum):
    """How far a trainer's start has come. `PublisherTerm` describes the transitions."""

    LISTENING = auto()
    HANDOVER = auto()
    ACTIVE = auto()


class TermStatus(Struct, frozen=True):
    """Whether a trainer may publish."""

    phase: TermPhase
    reserved: Position  # the last position that its home handed out
    obstacle: Error | None  # why it may not publish, in any phase

    @property
    def is_active(self) -> bool:
        return self.phase is TermPhase.ACTIVE


class SwarmStatus(Struct, frozen=True, kw_only=True):
    """One node's view of its swarm. The reports of other nodes are left to `Swarm.reports`, since they may be many."""

    # Versions
    head: Position
    tip: Position
    store: StoreState  # as the driver last told it
    serving: Position  # what this host's engine answers with
    fork: tuple[Seal, Seal] | None
    term: TermStatus | None  # at a trainer

    # Downloads
    segments_missing: int
    patch_bytes_wanted: int
    patch_bytes_here: int
    unusable_patches: tuple[Seal, ...]  # came whole, but their versions must come as segments all the same
    is_store_working: bool  # the next step waits for a job of the store
    unheld: int  # a bit for each segment of the tip's table that this node waits for, and that no peer offers
    may_assemble: bool  # a `MirroredSnapshot` would be taken now
    shortfall: Shortfall | None
    last_skip: Skip | None

    # Peers
    reach: Reach
    holds_weights: bool
    neighbours: tuple[NeighbourStatus, ...]
    hops: int  # to the trainer, or `NO_ROUTE`
    untried_addresses: int  # that have neither answered nor failed yet
    why_alone: str | None  # why there is no neighbour
    is_invite_refused: bool  # by every given peer, so that waiting for one is pointless
    is_cut_off: bool  # it has neighbours, and for a while none has had a route to the trainer
    why_cut_off: str | None  # None too if versions come all the same
    why_stranded: str | None  # its only routes lead through relays without weights, and no version comes
    uplink_bytes_per_second: float

    # Reports
    report_serial: int  # of this node's latest report
    has_twin: bool  # another node reports under this one's identity
    twins: frozenset[bytes]  # the public keys that two other nodes share

    counters: Counters

    @property
    def held(self) -> Position:
        return self.store.held


def describe_fork(fork: tuple[Seal, Seal]) -> str:
    return f"the swarm has forked at version {fork[0].position.version}, where two trainers published with one key"


def _in_megabits(bytes_per_second: float) -> str:
    decimals = 2 if bytes_per_second < 1e7 else 0
    return f"{bytes_per_second * 8e-6:,.{decimals}f} Mbit/s"
