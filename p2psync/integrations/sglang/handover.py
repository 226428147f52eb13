"""How `serve` lends one version to all of SGLang's workers: through a folder that only their user can open.

Whoever has SGLang's admin key can have the loader called, with any arguments, so it takes nothing from the request.
The workers take no leases of their own either: a commit could come between two of them.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from p2psync.errors import EngineError
from p2psync.ipc.lease import Lease

FOLDER_VARIABLE = "P2PSYNC_SGLANG_HANDOVER"
LOADER = "p2psync.integrations.sglang.loader.load"


class Offer(msgspec.Struct, frozen=True):
    memory: str  # the lender's descriptor of the node's memory, under /proc
    table: bytes
    checksums: list[int]
    roundable: dict[str, str]  # the tensors that a worker may hold in a narrower dtype, each with that dtype


class Receipt(msgspec.Struct, frozen=True):
    fault: str | None = None
    rounded: list[str] = []


@contextmanager
def offering(folder: Path, lease: Lease, roundable: Mapping[str, str] = {}) -> Iterator[None]:
    assert lease.weights is not None
    table = lease.weights.table
    memory = f"/proc/{os.getpid()}/fd/{lease.weights.file.descriptor}"
    offer = Offer(memory, table.compressed, [lease.checksums[entry] for entry in table.entries], dict(roundable))
    folder.mkdir(mode=0o700)
    try:
        (folder / "offer").write_bytes(msgspec.msgpack.encode(offer))
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_offer(folder: Path) -> Offer | None:
    try:
        return msgspec.msgpack.decode((folder / "offer").read_bytes(), type=Offer)
    except FileNotFoundError:
        return None


def leave_receipt(folder: Path, receipt: Receipt) -> None:
    """SGLang drops what a loader returns, passes on one worker's reply, and exits if a loader raises."""
    (folder / f"{os.getpid()}.receipt").write_bytes(msgspec.json.encode(receipt))


def check_receipts(folder: Path, workers: int) -> list[str]:
    """Returns the names of the tensors that were rounded."""
    receipts = [msgspec.json.decode(path.read_bytes(), type=Receipt) for path in sorted(folder.glob("*.receipt"))]
    for receipt in receipts:
        if receipt.fault is not None:
            raise EngineError(f"SGLang cannot load it: {receipt.fault}")
    if len(receipts) != workers:
        raise EngineError(f"{len(receipts)} of SGLang's {workers} workers loaded the weights")
    return sorted({name for receipt in receipts for name in receipt.rounded})
