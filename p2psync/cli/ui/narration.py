"""What a command tells of its node while all is well: how to reach it, and then one line a version."""

from pathlib import Path

from p2psync.cli.ui.output import say, size
from p2psync.ipc.status import NodeStatus, PatchInfo


def announce(status: NodeStatus) -> None:
    """Prints where the node listens, and where its metrics are."""
    addresses = status.addresses
    where = f"Listening on {', '.join(addresses)}" if addresses else "Not listening: this node only dials out"
    say(where, "listening", addresses=addresses)
    if status.metrics is not None:
        say(f"Metrics are at {status.metrics}/metrics", "metrics", url=status.metrics)


class Narrator:
    """Prints a line for each new version, from the statuses that a command's loop gives it."""

    def __init__(self, version: int = 0) -> None:
        self._version = version
        self._received = 0
        self._has_connected = False

    def tell(self, status: NodeStatus, out: Path | None = None) -> None:
        """Prints what is new in the status. `out` is where its version has been written."""
        self.tell_connection(status)
        if status.patch is None or status.version == self._version:
            return
        patch = status.patch
        total = status.bytes_received + (0 if status.mirror is None else status.mirror.bytes_received)
        facts: dict[str, object] = {"version": patch.version, "step": patch.step}
        if status.role == "trainer":
            line = f"Published {_name_of(patch)}: {size(patch.patch_bytes)} for {size(patch.dense_bytes)} of weights"
            say(line, "published", **facts, patch_bytes=patch.patch_bytes, dense_bytes=patch.dense_bytes)
        else:
            received = total - self._received
            line = f"Verified {_name_of(patch)}: received {size(received)}"
            if status.skipped is not None and status.skipped[1] > self._version:
                line += f", skipping from version {status.skipped[0]} to {status.skipped[1]}"
            if out is not None:
                line = f"{line}; {out} is version {patch.version}"
                facts["path"] = str(out)
            say(line, "verified", **facts, received_bytes=received)
        self._version = status.version
        self._received = total

    def tell_connection(self, status: NodeStatus) -> None:
        """Prints the first connection only: peers come and go all day, and the node warns when it has none."""
        if status.peers and not self._has_connected:
            self._has_connected = True
            say("Connected to a first peer", "connected")


def _name_of(patch: PatchInfo) -> str:
    return f"version {patch.version}" + ("" if patch.step is None else f" (step {patch.step})")
