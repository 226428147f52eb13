"""Why a node is not ready, or not at the newest version, in words."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

from p2psync.ipc.node_label import node_label
from p2psync.ipc.status import NodeInfo, NodeStatus
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.protocol.untrusted import printable

# What is said of a node by another that hears its reports.
SILENT = "silent"
UNREPORTED = "unreported"
UNKNOWN = "unknown"
TWIN_EXPLANATION = "two nodes with one identity, from a copied home"

LAG_RANGES = {"0": 0, "1": 1, "2-9": 2, "10+": 10}  # and where each starts

_NAMES: dict[int, str] = {reason: reason.name.lower() for reason in Reason if reason}
_WORDS: dict[int, str] = {
    Reason.NO_VERSION: "no version is published yet",
    Reason.NO_PEERS: "reaches no peer",
    Reason.NO_SOURCE: "seeking version {first}",
    Reason.FETCHING_WEIGHTS: "fetching weights: {percent}%",
    Reason.FETCHING_PATCH: "fetching a patch: {percent}%",
    Reason.TOO_SLOW: "too slow: {first_mbit} of {second_mbit} Mbit/s",
    Reason.DISK_FULL: "disk full",
    Reason.DISK_LIMIT: "over its disk limit",
    Reason.NO_MEMORY: "not enough memory",
    Reason.DAMAGED: "mending {first} damaged segments",
    Reason.FORK: "forked at version {first}",
    Reason.LEASE: "a reader blocks it, for {first} s",
    Reason.ENGINE_STARTING: "engine is loading",
    Reason.ENGINE_BEHIND: "engine is at version {first}",
    Reason.ENGINE_FAILED: "engine failed: {cause}",
    Reason.ERROR: "an error: see its log",
    Reason.MIRROR: "its mirror fails",
    Reason.REPLACED: "another trainer has taken over",
    Reason.NO_TRAINER: "no route to the trainer",
    Reason.NO_PATH: "no peer can send it the weights",
    Reason.NO_HOLDER: "no peer holds {first} of its segments",
}
REACH_WORDS = {
    "reachable": "reachable: other nodes dial it",
    "punched": "punched: it connects to other nodes behind NAT through holes",
    "strict": "strict: it can only dial out, so it needs reachable nodes",
    "unknown": "of unknown reach: no node has dialled it, and no hole has been punched to it",
}

OWN_REASONS = tuple(_NAMES.values())
NODE_REASONS = (*OWN_REASONS, UNREPORTED, SILENT, UNKNOWN)
# Every version brings some of these for a while.
PASSING_REASONS = {UNREPORTED} | {
    _NAMES[reason] for reason in (Reason.NO_VERSION, Reason.NO_SOURCE, Reason.FETCHING_PATCH, Reason.ENGINE_BEHIND)
}


def name_of(condition: Condition) -> str | None:
    """Return the condition's public `reason`, like "disk_full", or None if nothing holds the node up."""
    return _NAMES.get(condition.reason, UNKNOWN) if condition.reason else None


def words_for(vitals: Vitals) -> str | None:
    """Return a node's `explanation`, in few enough words for a table's last column."""
    reason, first, second = vitals.condition
    if reason not in _WORDS:
        return f"reason {reason}: upgrade p2psync" if reason else None
    percent = min(100 * first // (second or 1), 100)
    return _WORDS[reason].format(
        first=first, percent=percent, first_mbit=mbit(first), second_mbit=mbit(second), cause=printable(vitals.cause)
    )


def mbit(bytes_per_second: int) -> str:
    """Return a rate as a number of Mbit/s, with a decimal only if it is small."""
    rate = bytes_per_second * 8e-6
    return f"{rate:.1f}" if 0.05 <= rate < 9.95 else f"{rate:.0f}"


def count_by_lag(nodes: Iterable[NodeInfo]) -> list[int]:
    """Return the number of nodes in each of `LAG_RANGES`."""
    starts = list(LAG_RANGES.values())
    counts = Counter(bisect_right(starts, node.lag) - 1 for node in nodes)
    return [counts[at] for at in range(len(starts))]


def engine_failures(status: NodeStatus) -> str:
    """Return a clause to end a trainer's message with, which is empty if no engine has failed."""
    failed = [node for node in status.nodes if node.reason == _NAMES[Reason.ENGINE_FAILED]]
    if not failed:
        return ""
    others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
    return f"; at {node_label(failed[0].name, failed[0].id)}{others}, the {failed[0].explanation}"


def why_behind(status: NodeStatus) -> str:
    """Return what the node holds and why it has nothing newer, for the message of a wait that has run out."""
    held = f"the node holds version {status.version}" if status.version else "the node holds no version"
    if status.is_revoked:
        held += ", from a key that has been replaced"
    elif status.is_superseded:
        held += ", from before the trainer was replaced"
    return f"{held}, and {status.problem or _routine_cause(status)}"


def _routine_cause(status: NodeStatus) -> str:
    """Put into words a `reason` that comes with no `problem`. The node has already chosen among the causes."""
    if status.reason in (_NAMES[Reason.FETCHING_WEIGHTS], _NAMES[Reason.DAMAGED]):
        return f"has yet to fetch {status.segments_missing} of {status.segments} segments"
    if status.reason in (_NAMES[Reason.FETCHING_PATCH], _NAMES[Reason.NO_SOURCE]) and status.head > status.version:
        return f"has not finished fetching version {status.head}"
    if status.peers:
        return "its peers know of nothing newer"
    if status.mirror is not None:
        return "has no peers, and the mirror has nothing newer"
    return "has no peers: give it the address of a node that runs"
