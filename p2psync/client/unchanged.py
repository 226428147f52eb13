"""Making no version of weights that the node holds already."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from p2psync.client.local.connection import Connection
from p2psync.client.local.session import Lease
from p2psync.node import ipc
from p2psync.store.files import RawFile


def skipping_unchanged(lease: Lease) -> Lease:
    """A lease on which a version with no changes is not submitted, and gets the position of the node's own."""
    return replace(lease, connection=cast(Connection, _ChangesOnly(lease)))


class _ChangesOnly:
    """Stands between `Delivery` and a lease's connection. Capture has compared every bit by the time it is called."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    def call(self, submit: ipc.Submit, schema: type[Any], files: Sequence[RawFile]) -> tuple[Any, list[RawFile]]:
        if submit.table or submit.slots:
            return self._lease.connection.call(submit, schema, files)
        return self._lease.position, []
