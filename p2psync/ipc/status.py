"""What a node tells its clients about itself and its swarm. The fields are public: docs/monitoring.md has them."""

import msgspec

from p2psync import errors
from p2psync.protocol.records import Position


class Failure(msgspec.Struct, frozen=True):
    """An error as it travels between processes. `kind` names a class of `p2psync.errors`."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, errors.Error):
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return cls(public.__name__, str(error))
        if isinstance(error, OSError):
            return cls("NodeError", f"the node cannot use {error.filename or 'its home'}: {error.strerror}")
        return cls("NodeError", f"the node failed: {error!r}")

    @property
    def bars_the_trainer(self) -> bool:
        """Whether the node may not publish at all, as after a fork or a takeover."""
        return self.kind in (errors.ForkError.__name__, errors.ReplacedError.__name__, errors.NetworkError.__name__)

    def as_error(self) -> errors.Error:
        error: errors.Error = getattr(errors, self.kind, errors.NodeError)(self.message)
        return error


class SpreadInfo(msgspec.Struct, frozen=True):
    """How many nodes a version has reached, and how long it took to reach half of them and all of them."""

    nodes: int
    reached: int
    half_s: float | None
    all_s: float | None


class PatchInfo(msgspec.Struct, frozen=True):
    """The size of one version's patch, and how it spread."""

    version: int
    step: int | None
    changed: int
    values: int
    patch_bytes: int
    dense_bytes: int
    spread: SpreadInfo | None

    @property
    def share_changed(self) -> float:
        return self.changed / (self.values or 1)


class PeerInfo(msgspec.Struct, frozen=True):
    """One neighbour of the node."""

    id: str
    address: str | None
    version: int
    connections: int
    rtt_ms: float
    connected_by: str | None = None  # "dialled", "accepted" or "punched"
    same_site: bool = False
    holds_weights: bool = True
    share: float = 1.0  # of the segments that it holds


class NodeInfo(msgspec.Struct, frozen=True, gc=False):
    """Another node of the swarm, as its latest report describes it."""

    id: str
    name: str
    relay: bool
    version: int
    serving: int
    lag: int
    slots: int
    heard_s: float
    bytes_per_s: int
    up_bytes_per_s: int
    down_bytes_per_s: int
    reason: str | None
    explanation: str | None
    holds_weights: bool = True
    share_bytes: int | None = None  # of the weights that it holds, if it is partial
    owner: bool = False


class MirrorInfo(msgspec.Struct, frozen=True):
    """The node's use of its mirror."""

    location: str
    version: int
    bytes_sent: int
    bytes_received: int
    problem: str | None


class NodeStatus(msgspec.Struct, frozen=True):
    """The reply to `GetStatus`. A node of release 0.1.0 sends it too, so any new field needs a default."""

    format: int
    serial: int
    role: str
    swarm: str
    id: str
    name: str
    pid: int
    ready: bool
    version: int
    position: Position | None
    root: str | None
    is_superseded: bool
    skipped: tuple[int, int] | None
    head: int
    lag: int
    serving: int
    fork: int | None
    secret_generation: int
    reserved: int
    patch: PatchInfo | None
    patches: list[PatchInfo]
    codec: str | None
    addresses: list[str]
    metrics: str | None
    peers: list[PeerInfo]
    dialling: int
    nodes: list[NodeInfo]
    silent_nodes: list[NodeInfo]
    segments: int
    segments_missing: int
    patch_bytes_wanted: int
    patch_bytes_here: int
    disk_bytes: int
    kept_versions: int
    oldest_kept: int | None
    bytes_sent: int
    bytes_received: int
    up_bytes_per_s: int
    down_bytes_per_s: int
    uplink_bytes_per_s: int
    counters: dict[str, int]
    reason: str | None
    explanation: str | None
    problem: str | None
    failure: Failure | None
    mirror: MirrorInfo | None = None
    is_revoked: bool = False
    reach: str = "unknown"  # or "reachable", "punched" or "strict"
    holds_weights: bool = True
    only: list[str] | None = None
    unmatched_globs: list[str] = []  # of `only`, in the held version
    share_bytes: int | None = None  # of the weights that it holds, if it is partial
    has_owners: bool = False

    def raise_if_useless(self) -> None:
        """Raise the node's failure, for a caller that waits for no version in particular.

        A node that only lacks space for a patch still serves, and may catch up later, so that failure is not raised.
        """
        if self.failure is None:
            return
        if self.version and self.failure.kind == errors.NoRoomError.__name__:
            return
        raise self.failure.as_error()

    def holds(self, version: int) -> bool:
        """Whether it has the swarm's weights of that number, or later ones.

        A number may come again in a later term, so weights that the new trainer has not built on do not count. From a
        known fork on, a number names two sets of weights, and neither counts.
        """
        is_ambiguous = self.fork is not None and version >= self.fork
        return self.version >= version and not self.is_superseded and not is_ambiguous
