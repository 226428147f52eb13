"""What the mirror's writer does next: which patches to write, when to write a snapshot, and what to remove."""

from collections.abc import Iterable, Iterator, Sequence

from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.object_bodies import MAX_PATCHES, Index, IndexItem
from p2psync.protocol.mirror.object_names import Kind, Stamp, finished_name, name_of, stamp_of
from p2psync.protocol.records import Seal

SNAPSHOTS_KEPT = 2  # so that a reader can finish the one that it has begun
PATCHES_PER_SNAPSHOT = 64  # each costs a newcomer about one hash of the model


class MirrorChain:
    """The unbroken chain of versions that the writer has put in the mirror, up to the seal `last`.

    The trainer's mirror writer keeps one, and adds to it as uploads finish. It can be shown to readers once it has a
    snapshot.
    """

    def __init__(self, last: Seal, index: Index) -> None:
        self.last = last
        self.index = index

    @classmethod
    def resumed(cls, index: Index, held: Seal, log: Sequence[Seal]) -> "MirrorChain | None":
        """Resume the chain of an earlier run or trainer, as far as this node's own history shares it."""
        ancestors = {held.digest, *(seal.parent_digest for seal in log)}
        last = next((seal for seal in reversed(index.seals) if seal.digest in ancestors), None)
        if last is None:
            return None
        snapshots = tuple(it for it in index.snapshots if it.seal.position <= last.position)
        patches = tuple(it for it in index.patches if it.seal.position <= last.position)
        return cls(last, Index(snapshots, patches))

    def patches_to(self, held: Seal, log: Sequence[Seal]) -> Sequence[Seal] | None:
        """The patches to write next, toward `held`. None if the log has moved on, or the index is full."""
        digest = self.last.digest
        places = MAX_PATCHES - len(self.index.patches)
        if digest == held.digest:
            return ()
        starts = [at for at, seal in enumerate(log) if seal.parent_digest == digest]
        if not starts or not places:
            return None
        return log[starts[0] : starts[0] + places]

    @property
    def is_snapshot_due(self) -> bool:
        """Whether there is no snapshot, the patches since the last cost too much, or a new term has begun.

        A new trainer makes its own at once, since the old one may not know that it must stop pruning.
        """
        if not self.index.snapshots:
            return True
        newest = self.index.snapshots[-1]
        since = self.index.patches_after(newest.seal)
        is_long = len(since) >= PATCHES_PER_SNAPSHOT or sum(patch.size for patch in since) > newest.size
        return is_long or newest.seal.position.term != self.last.position.term

    def add_patch(self, patch: IndexItem) -> None:
        self.last = patch.seal
        self.index = self.index._replace(patches=(*self.index.patches, patch))

    def add_snapshot(self, snapshot: IndexItem) -> None:
        """Add a snapshot of a version in the chain, and drop what comes before the oldest that is kept."""
        snapshots = (*self.index.snapshots, snapshot)[-SNAPSHOTS_KEPT:]
        self.index = Index(snapshots, self.index.patches_after(snapshots[0].seal))

    def is_whole_in(self, invite: Invite, listed: Iterable[str]) -> bool:
        """Whether a listing of the mirror has every object of the chain."""
        present = set(listed)
        return all(name in present for name in self.names(invite))

    def names(self, invite: Invite) -> Iterator[str]:
        """The names of all the chain's snapshots and patches, and of their blocks."""
        kinds: tuple[Kind, Kind] = "snapshot", "patch"
        for kind, listed in zip(kinds, self.index, strict=True):
            for stored in listed:
                yield name_of(invite, stored.seal, kind)
                yield from (name_of(invite, stored.seal, kind, number) for number in range(stored.blocks))

    def surplus(self, invite: Invite, listed: Iterable[str], in_use: Sequence[str]) -> list[str]:
        """The objects in a listing that may be removed.

        They never include a file that no writer made, a later writer's object, or a name that starts with one of
        `in_use`.
        """
        needed = set(self.names(invite))
        newest = Stamp(invite.secret_generation, self.last.position)
        surplus = []
        for name in listed:
            if name in needed or finished_name(name).startswith(tuple(in_use)):
                continue
            stamp = stamp_of(name)
            if stamp is not None and stamp <= newest:
                surplus.append(name)
        return surplus
