"""Checking the node's copy of a version before vLLM's workers on this host read it."""

from p2psync.client.local.session import Session
from p2psync.codec.dtypes import BITS
from p2psync.codec.rows import WIDTH
from p2psync.codec.table import Entry
from p2psync.integrations.vllm.messages import Action
from p2psync.integrations.vllm.version_checks import VllmVersion
from p2psync.ipc.lease import Lease


def checked_names(session: Session, started_with: VllmVersion, lease: Lease, action: Action) -> dict[str, str]:
    """Raises unless workers can be given the lease's version for this action. Returns the names for their task."""
    assert lease.weights is not None
    session.check_copy(lease, [*_read_whole(lease, action), *lease.weights.table.files.values()])
    version = VllmVersion(lease)
    if action == "check":
        started_with.check_tensors(version)
    else:
        started_with.check_successor(version, lease)
    return started_with.names_in(version)


def _read_whole(lease: Lease, action: Action) -> list[Entry]:
    """The tensors that workers will read from the node's memory. Changes were verified as they were decoded."""
    assert lease.weights is not None
    table = lease.weights.table
    if action == "check":
        return []
    if action != "sparse" or lease.changes is None:
        return list(table.tensors.values())
    entries = set[Entry]()
    for changes in lease.changes:
        numbers = table.entry_numbers[changes.segments].tolist()
        for number, width in set(zip(numbers, changes.slots[:, WIDTH].tolist(), strict=True)):
            if 8 * width != BITS.get(table.entries[number].dtype):
                entries.add(table.entries[number])
    return list(entries)
