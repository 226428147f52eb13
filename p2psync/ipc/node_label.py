"""How an error, a warning or a log line names a node."""

from p2psync.protocol.untrusted import printable

ID_TAIL = 5  # characters of a peer id; all ids begin alike


def node_label(name: str, peer_id: str) -> str:
    """Return the node's `--name` and the end of its id, as in "gpu-7 (qwCso)", or the whole id if `name` is empty.

    The name alone would not do, since the workers of one host share a default name.
    """
    if not name:
        return peer_id
    return f"{printable(name)} ({peer_id[-ID_TAIL:]})"
