"""The reply to a `Borrow`."""

from p2psync.codec.segment_set import SegmentSet
from p2psync.errors import HomeError
from p2psync.ipc.requests import Borrow, Loan
from p2psync.protocol.records import NOTHING
from p2psync.store.owner_store import OwnerStore
from p2psync.store.store import Store
from p2psync.system.files import RawFile

_AT_A_SIGNER = (
    "the trainer in {home} has a node for each host or rank, and this one only signs: "
    "publish and roll back through the job's own Publisher, or stop the job first"
)


def require_weights(store: Store, is_signer: bool) -> None:
    """Raise unless the store has decoded weights that a client could map."""
    if is_signer:
        raise HomeError(_AT_A_SIGNER.format(home=store.home))
    if not store.is_in_memory:
        raise HomeError(f"a relay runs in {store.home}, and holds no weights to read: use another home")


def loan_for(store: Store, request: Borrow) -> tuple[Loan, list[RawFile]]:
    """Returns the reply and its files, without the memory and its table if the client has those.

    A partial worker's client sees a table of just its tensors. It takes the store's lock, so call it in a thread.
    """
    version, changes = store.current_and_changes_since(request.root)
    present = b""
    if isinstance(store, OwnerStore):
        version = store.tip_in_memory
        changes = None
        present = b"" if version is None else SegmentSet.of(version.weights.present()).bitmap
    if version is None:
        return Loan(NOTHING, b"", b"", b"", b"", None), []
    seal, weights = version
    table = b""
    files = []
    if request.memory != weights.name:
        table = weights.view.compressed
        files.append(weights.file)
    slots = None
    if changes is not None:
        if weights.view is not weights.table:
            changes = [changeset.renumbered(weights.selection.in_view) for changeset in changes]
        slots = [changeset.encode_slots() for changeset in changes]
        files.extend(changeset.file for changeset in changes)
    checksums = weights.entry_checksums().tobytes()
    return Loan(seal.position, seal.root, weights.name, table, checksums, slots, present), files
