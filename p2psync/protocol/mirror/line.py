"""The writer's side: which versions are in the mirror, which must follow, and which objects may go."""

from collections.abc import Iterable, Iterator, Sequence

from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.names import Age, Kind, age_of, finished_name, name_of
from p2psync.protocol.mirror.objects import MAX_PATCHES, Index, Stored
from p2psync.protocol.records import Seal

SNAPSHOTS_KEPT = 2  # so that a reader can finish the one that it has begun
PATCHES_PER_SNAPSHOT = 64  # each costs a newcomer about one hash of the model


class Line:
    """An unbroken run of versions. It can be shown to readers once it has a snapshot."""

    def __init__(self, last: Seal, index: Index) -> None:
        self.last = last
        self.index = index

    @classmethod
    def taken_over(cls, index: Index, held: Seal, log: Sequence[Seal]) -> "Line | None":
        """As much of an earlier run's or trainer's line as this node's log goes on from."""
        ancestors = {held.digest, *(seal.parent_digest for seal in log)}
        last = next((seal for seal in reversed(index.seals) if seal.digest in ancestors), None)
        if last is None:
            return None
        snapshots, patches = (tuple(it for it in stored if it.seal.position <= last.position) for stored in index)
        return cls(last, Index(snapshots, patches))

    def way_to(self, held: Seal, log: Sequence[Seal]) -> Sequence[Seal] | None:
        """The patches to write next. None if the log has moved on, or the line is as long as one may be."""
        digest = self.last.digest
        room = MAX_PATCHES - len(self.index.patches)
        if digest == held.digest:
            return ()
        starts = [at for at, seal in enumerate(log) if seal.parent_digest == digest]
        return log[starts[0] : starts[0] + room] if starts and room else None

    @property
    def is_snapshot_due(self) -> bool:
        """A new trainer makes its own at once: the old one may not know that it must stop pruning."""
        if not self.index.snapshots:
            return True
        newest = self.index.snapshots[-1]
        since = self.index.patches_after(newest.seal)
        is_long = len(since) >= PATCHES_PER_SNAPSHOT or sum(patch.size for patch in since) > newest.size
        return is_long or newest.seal.position.term != self.last.position.term

    def add_patch(self, patch: Stored) -> None:
        self.last, self.index = patch.seal, self.index._replace(patches=(*self.index.patches, patch))

    def add_snapshot(self, snapshot: Stored) -> None:
        """Of a version on the line."""
        snapshots = (*self.index.snapshots, snapshot)[-SNAPSHOTS_KEPT:]
        self.index = Index(snapshots, self.index.patches_after(snapshots[0].seal))

    def is_whole_in(self, invite: Invite, listed: Iterable[str]) -> bool:
        present = set(listed)
        return all(name in present for name in self.names(invite))

    def names(self, invite: Invite) -> Iterator[str]:
        kinds: tuple[Kind, Kind] = "snapshot", "patch"
        for kind, listed in zip(kinds, self.index, strict=True):
            for stored in listed:
                yield name_of(invite, stored.seal, kind)
                yield from (name_of(invite, stored.seal, kind, number) for number in range(stored.blocks))

    def surplus(self, invite: Invite, listed: Iterable[str], in_use: Sequence[str]) -> list[str]:
        """Never what is not a writer's, nor a successor's, nor what starts with one of `in_use`."""
        needed = set(self.names(invite))
        newest = Age(invite.secret_generation, self.last.position)
        unneeded = (name for name in listed if name not in needed and not finished_name(name).startswith(tuple(in_use)))
        return [name for name in unneeded if (age := age_of(name)) is not None and age <= newest]
