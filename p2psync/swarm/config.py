"""What a `Swarm` is made with: who the node is, and what its user has told it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol.addresses import Address
from p2psync.protocol.conditions import Vitals
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.records import Position, Seal

Role: TypeAlias = Literal["trainer", "follower", "relay", "owner"]


@dataclass(frozen=True)
class TermConfig:
    """What a trainer starts its term with."""

    credentials: Credentials
    reserved: Position  # the last one that its home stored for a `Reserve`
    takeover: bool
    is_guest: bool  # its home did not make the swarm, so having no past does not show that the swarm has none
    has_had_owners: bool = False  # so its home may lack weights that their nodes, or workers, can still send


@dataclass(frozen=True)
class SwarmConfig:
    """A node's settings, as the core needs them. Only the identity can change later, by `Renamed`."""

    root_key: bytes
    identity: Ed25519PrivateKey
    first_serial: int  # above that of any report from an earlier run
    role: Role = "follower"
    holds_weights: bool = True  # false for a relay that only introduces, and passes on reports and calls
    has_base: bool = False
    is_partial: bool = False  # its store has a share
    share_name: str = ""  # as in `Profile`. `SIGNER` makes a trainer one that has owners
    signer: str | None = None  # an owner's, by peer id
    listening: Sequence[Address] = ()  # as told to others; a wildcard stands for wherever they see this node
    local: Sequence[Address] = ()  # for others behind the same NAT
    given_peers: Sequence[Address] = ()
    known_peers: Sequence[Address] = ()
    max_upload: float | None = None  # bytes a second
    max_download: float | None = None
    evidence: Sequence[Seal] = ()  # what an earlier run was told to `Remember`
    term: TermConfig | None = None  # without it, a trainer can only spread versions that were signed elsewhere
    fixed_vitals: Vitals | None = None  # for a simulated node, which is then never asked to `MeasureVitals`
