"""The store of an owner: a trainer's node that holds some segments, and encodes their changes."""

from contextlib import suppress
from functools import partial

import numpy as np

from p2psync.codec.dtypes import Array
from p2psync.codec.shares import Share
from p2psync.errors import FormatError, MismatchError
from p2psync.protocol.records import NOTHING, Header, Part, Seal, follows
from p2psync.store.assembly import fill_in
from p2psync.store.disk.contents import Contents, Version
from p2psync.store.disk.kept_versions import copies_of
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.memory.decoder import sealed_by, take_hash_list
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.residence import Residence
from p2psync.store.memory.weights import Weights
from p2psync.store.retention import NO_LIMITS, Limits
from p2psync.store.store import Store, VerifiedPatch


class OwnerStore(Store):
    """A store that follows no swarm. Its tip is the version that its signer holds, and its share is the ranks' choice.

    What it lacks of that share comes from the trainer's other folders on this disk, or else from peers. Until the next
    version it also serves what those folders have, since other hosts may not see them.
    """

    def __init__(
        self, home: Home, root_key: bytes, threads: int, residence: Residence, owners: int, limits: Limits = NO_LIMITS
    ) -> None:
        share = home.share().share
        if share is None or share.owners != owners:  # the old share is about to change, and may not even fit
            share = Share(has_files=False, owners=owners)
        self._on_this_disk: list[Version[Contents]] = []
        super().__init__(home, root_key, threads, residence, None, limits, share)

    def reach(self, seal: Seal) -> bool:
        """Move to the signer's version if no manifest is needed for that, and return whether the tip is now there."""
        tip = None if self.tip is None else self.tip.seal
        if tip != seal and follows(seal.header, tip) and (patch := self.log.open_prepared(seal)) is not None:
            with suppress(FormatError, MismatchError):
                verified = self.verify(seal, patch)
                self.record(verified.sealed, patch)
                verified.commit()
        return self.tip is not None and self.tip.seal == seal

    def start_over_at(self, sealed: SealedManifest) -> None:
        """Make the signer's version the tip, even if that is an earlier one. No client may be reading."""
        if self.tip is not None:
            self.withdraw(())
        self.floor = NOTHING
        self._on_this_disk = []
        self.assemble(sealed)
        self.log.drop_prepared()

    def own(self, share: Share) -> None:
        """Hold this share of the tip and of later versions. No client may be reading."""
        has_moved = False
        if share != self.share:
            self.disk.change_share(share)
            self.allocator.share = share
            self._compactor.abandon()
            has_moved = self._reload_if_reselected()
        tip = self.tip
        if tip is None or not (has_moved or tip.weights.missing):
            return
        copies = copies_of(tip.seal, self.home.trainers_home(), self.root_key)
        self._on_this_disk = [Version(tip.seal, weights) for weights in copies]
        fill_in(tip.weights, copies, self.disk.snapshot, self.threads)
        self._move_tip(Version(*tip), self.oldest_usable)  # a new object, by which `Jobs` sees the change

    def base_for(self, header: Header) -> Weights | None:
        """Return the weights that an attempt's changes start from. They may lack segments, which then come whole."""
        tip = self.tip_in_memory
        if not follows(header, None if tip is None else tip.seal):
            raise MismatchError(f"an owner does not hold the version before {header.position.version}: publish again")
        return None if tip is None or header.parent == NOTHING else tip.weights

    def prepare(self, seal: Seal, parts: list[Part], draft: Draft, patch: StoredPatch) -> VerifiedPatch:
        """Check that the owners' hashes lead to the signed root, and make this owner's frames durable."""
        patch.parts = parts
        if take_hash_list(draft, patch):
            raise MismatchError("two owners have encoded one segment")
        sealed = sealed_by(seal, draft)
        self.disk.prepare(seal, patch)
        return VerifiedPatch(sealed, partial(self._commit_own, draft, sealed))

    def _commit_own(self, draft: Draft, sealed: SealedManifest) -> None:
        self._on_this_disk = []
        self.commit(draft, sealed)

    def _reload_if_reselected(self) -> bool:
        """Give the tip new, empty weights if the share has other segments of it. The old ones are freed first."""
        if self.tip is None or self.select(self.tip.weights.table).segments == self.tip.weights.selection.segments:
            return False
        seal = self.tip.seal
        manifest = self.tip.weights.manifest()
        self.require_disk(self.select(manifest.table).footprint)
        with self._switching:
            self.tip = None
            self.current = None
            self._assembly = None
        self._move_tip(Version(seal, self._load(manifest)), seal.position)
        return True

    def _servable(self) -> list[Version[Contents] | None]:
        return [*super()._servable(), *self._on_this_disk]

    def _offered(self, weights: Contents) -> Array:
        copies = [it.weights for it in self._on_this_disk if it.weights.table.digest == weights.table.digest]
        offered: Array = np.logical_or.reduce([each.present() for each in (weights, *copies)])
        return offered
