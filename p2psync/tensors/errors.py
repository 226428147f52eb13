"""The errors that several parts of this package raise."""

from p2psync.errors import CheckpointError, NodeError, UsageError


class BadCopyError(NodeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name!r} fails its checksum straight after it was copied: either something is writing to the model,"
            " or the node's memory is damaged. The node is checking; wait for its version, and apply again"
        )


class UnsignableError(UsageError, CheckpointError):
    """The caller's fault if the weights are live, and otherwise a checkpoint's, which `--watch` passes over."""
