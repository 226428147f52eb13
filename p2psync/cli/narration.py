"""One line for each thing that a running node does and that its user should know of."""

import time

from p2psync.cli.output import complain, say, size
from p2psync.node.ipc import PatchInfo, Status

_GRACE_SECONDS = 1.0  # a peer that is restarting is not worth a line


def describe_patch(patch: PatchInfo) -> str:
    step = "" if patch.step is None else f" (step {patch.step})"
    return (
        f"version {patch.version}{step}: a patch of {size(patch.patch_bytes)}, for {size(patch.dense_bytes)} of weights"
    )


def describe_listening(addresses: list[str]) -> str:
    return f"Listening on {', '.join(addresses)}" if addresses else "Not listening: this node only dials out"


class Narrator:
    def __init__(self, version: int = 0) -> None:
        self._version, self._peers = version, 0
        self._told: set[str] = set()
        self._untroubled_at = time.monotonic()

    def tell(self, status: Status) -> None:
        if bool(status.peers) != bool(self._peers):
            say("Connected to the swarm" if status.peers else "No peer is connected")
        self._peers = len(status.peers)
        if status.patch is not None and status.version != self._version:
            self._version = status.version
            say(f"{'Published' if status.role == 'trainer' else 'Verified'} {describe_patch(status.patch)}")
        if status.problem is None:
            self._told, self._untroubled_at = set(), time.monotonic()
        elif status.problem not in self._told and time.monotonic() - self._untroubled_at > _GRACE_SECONDS:
            self._told.add(status.problem)
            complain(f"{status.problem}; still trying")
