"""One line for each thing that a running node does and that its user should know of."""

import time

from p2psync.cli.output import complain, say, size
from p2psync.node.ipc import PatchInfo, Status

_GRACE_SECONDS = 1.0  # a peer that is restarting is not worth a line


def describe_version(patch: PatchInfo) -> str:
    return f"version {patch.version}" + ("" if patch.step is None else f" (step {patch.step})")


def describe_patch(patch: PatchInfo) -> str:
    return f"{describe_version(patch)}: {size(patch.patch_bytes)} for {size(patch.dense_bytes)} of weights"


def describe_listening(addresses: list[str]) -> str:
    return f"Listening on {', '.join(addresses)}" if addresses else "Not listening: this node only dials out"


class Narrator:
    def __init__(self, version: int = 0) -> None:
        self._version, self._peers, self._received = version, 0, 0
        self._skipped: tuple[int, int] | None = None
        self._told: set[str] = set()
        self._untroubled_at = time.monotonic()

    def tell(self, status: Status) -> None:
        if len(status.peers) != self._peers:
            self._peers = len(status.peers)
            say(f"Peers connected: {self._peers}")
        if status.skipped is not None and status.skipped != self._skipped:
            self._skipped = status.skipped
            say(f"Skipped from version {status.skipped[0]} to {status.skipped[1]}")
        if status.patch is not None and status.version != self._version:
            total = status.bytes_received + (0 if status.mirror is None else status.mirror.bytes_received)
            if status.role == "trainer":
                say(f"Published {describe_patch(status.patch)}")
            else:
                received = size(total - self._received)
                say(f"Verified {describe_version(status.patch)}: received {received}")
            self._version, self._received = status.version, total
        if status.problem is None:
            self._told, self._untroubled_at = set(), time.monotonic()
        elif status.problem not in self._told and time.monotonic() - self._untroubled_at > _GRACE_SECONDS:
            self._told.add(status.problem)
            complain(f"{status.problem}; still trying")
