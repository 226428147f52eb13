"""Why a node is not at the newest version, in words."""

from p2psync.node import ipc


def why_behind(status: ipc.Status) -> str:
    held = f"the node holds version {status.version}" if status.version else "the node holds no version"
    if status.is_superseded:
        held += ", from before the trainer was replaced"
    if status.problem:
        return f"{held}, and {status.problem}"
    if not status.peers and status.mirror is None:
        return f"{held}, and has no peers: give it the address of a node that runs"
    if status.segments_missing:
        return f"{held}, and has yet to fetch {status.segments_missing} of {status.segments} segments"
    if status.head > status.version:
        return f"{held}, and has not finished fetching version {status.head}"
    if not status.peers:
        return f"{held}, and has no peers, and the mirror has nothing newer"
    return f"{held}, and its peers know of nothing newer"
