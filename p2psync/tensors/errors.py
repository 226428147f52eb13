"""The errors that several parts of this package raise."""

from p2psync.errors import CheckpointError, NodeError, UsageError


class BadCopyError(NodeError):
    """A tensor fails its checksum after a full copy. Whoever catches it asks the node to check its own memory."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name!r} fails its checksum straight after it was copied: either something is writing to the model,"
            " or the node's memory is damaged. The node is checking; wait for its version, and apply again"
        )


class UnsignableError(UsageError, CheckpointError):
    """A version would load as another model than the trainer's, and so must not be signed.

    It is the caller's fault if the weights are live. Otherwise it is a checkpoint's, which `--watch` passes over.
    """
