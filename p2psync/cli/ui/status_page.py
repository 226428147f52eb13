"""A status as lines of text that fit a terminal: the node, the swarm in sum, recent patches, and the worst nodes."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from p2psync.cli.ui.output import counted, printable, size
from p2psync.ipc.node_label import ID_TAIL, node_label
from p2psync.ipc.reasons import LAG_RANGES, PASSING_REASONS, REACH_WORDS, SILENT, count_by_lag, mbit
from p2psync.ipc.status import MirrorInfo, NodeInfo, NodeStatus, PatchInfo, PeerInfo, SpreadInfo

_LABEL_CELLS = 9
_WIDE_CELLS = 110
_WHOLE_ID_CELLS = 170
_NARROW_NAME_CELLS = 14
_WIDE_NAME_CELLS = 32
_FEWEST_PATCHES = 3
_FEWEST_NODES = 3


def page_of(status: NodeStatus, width: int | None, height: int | None) -> list[str]:
    """Lays a status out in at most `width` cells and about `height` lines. None is no limit."""
    lines = [line for label, text in _facts(status) if text for line in _wrapped(label, printable(text), width)]
    nodes = _nodes(status, width) if status.role == "trainer" else _peers(status, width)
    if status.role == "trainer" and height is None and status.peers:
        nodes += ["", *_peers(status, width)]
    patches = _patches(status)
    if height is not None:
        spare_lines = height - len(lines) - bool(patches) - bool(nodes)  # each table has an empty line above it
        patches = patches[: max(spare_lines - len(nodes), 1 + _FEWEST_PATCHES)]
        shown = max(spare_lines - len(patches), 2 + _FEWEST_NODES)
        if len(nodes) > shown:
            nodes = [*nodes[: shown - 1], f"and {len(nodes) - shown + 1:,} more: --all lists them"]
    for table in (patches, nodes):
        if table:
            lines += ["", *table]
    return lines if width is None else [_cut(line, width) for line in lines]


def count_peers(peers: Sequence[PeerInfo]) -> str:
    """Like "12 peers (3 dialled, 9 punched; 4 in its site)"."""
    ways = Counter(peer.connected_by for peer in peers if peer.connected_by)
    mates = sum(peer.same_site for peer in peers)
    details = ", ".join(f"{count} {way}" for way, count in sorted(ways.items()))
    details += f"; {mates} in its site" if mates else ""
    return counted(len(peers), "peer") + (details and f" ({details})")


def _facts(status: NodeStatus) -> list[tuple[str, str | None]]:
    serving = f", serving {status.serving}" if status.serving else ""
    rates = f"{mbit(status.up_bytes_per_s)} Mbit/s up, {mbit(status.down_bytes_per_s)} down"
    totals = f"{size(status.bytes_sent)} sent, {size(status.bytes_received)} received"
    held = status.version or "none"
    facts = [
        (status.role, f"{node_label(status.name, status.id)}, {'ready' if status.ready else 'not ready'}"),
        ("version", f"{held if status.holds_weights else 'no weights'} (head {status.head or 'none'}){serving}"),
        ("holds", _describe_share(status)),
        ("why", status.problem or status.explanation),
        ("address", " ".join(address.partition("/p2p/")[0] for address in status.addresses) or "dials out only"),
        ("reach", REACH_WORDS[status.reach]),
        ("traffic", f"{count_peers(status.peers)}; {rates}; {totals}"),
        ("disk", f"{size(status.disk_bytes)}; keeps {counted(status.kept_versions, 'version')}"),
        ("mirror", None if status.mirror is None else _describe_mirror(status.mirror)),
        ("metrics", status.metrics and f"{status.metrics}/metrics"),
    ]
    if status.role != "trainer":
        return facts
    by_lag = zip(LAG_RANGES, count_by_lag(node for node in status.nodes if node.holds_weights), strict=True)
    lags = ", ".join(f"{count:,} at lag {lag}" for lag, count in by_lag if count)
    reasons = Counter(node.reason for node in (*status.nodes, *status.silent_nodes) if node.reason)
    return [
        *facts,
        ("swarm", counted(len(status.nodes), "node") + (lags and f": {lags}")),
        ("held up", ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())),
    ]


def _describe_share(status: NodeStatus) -> str | None:
    if status.has_owners:
        return f"the key; its weights are at {counted(sum(node.owner for node in status.nodes), 'owner')}"
    if status.only is None:
        return None if status.share_bytes is None else f"{size(status.share_bytes)} of the weights"
    unmatched = f"; nothing matches {' '.join(status.unmatched_globs)}" if status.unmatched_globs else ""
    return f"{size(status.share_bytes or 0)} of the weights: {textwrap.shorten(' '.join(status.only), 200)}{unmatched}"


def _describe_mirror(mirror: MirrorInfo) -> str:
    totals = f"{size(mirror.bytes_sent)} written, {size(mirror.bytes_received)} read"
    return mirror.problem or f"version {mirror.version or 'none'} at {mirror.location}; {totals}"


def _patches(status: NodeStatus) -> list[str]:
    def row(patch: PatchInfo) -> list[str]:
        ratio = f"{patch.dense_bytes / (patch.patch_bytes or 1):,.1f}x"
        step = "-" if patch.step is None else str(patch.step)
        cells = [str(patch.version), step, size(patch.patch_bytes), ratio, f"{patch.share_changed:.2%}"]
        return [*cells, *_spread(patch.spread)][: len(headings)]

    headings = ["patch", "step", "size", "smaller", "changed"]
    if status.role == "trainer":
        headings += ["to half", "to all"]
    return _columns(headings, [row(patch) for patch in reversed(status.patches)], gap=2)


def _spread(spread: SpreadInfo | None) -> list[str]:
    if spread is None or not spread.nodes:
        return ["-", "-"]
    so_far = f"{spread.reached:,} of {spread.nodes:,}"
    return [so_far if seconds is None else _duration(seconds) for seconds in (spread.half_s, spread.all_s)]


def _nodes(status: NodeStatus, width: int | None) -> list[str]:
    is_narrow = width is not None and width < _WIDE_CELLS
    name_cells = None
    if width is not None:
        name_cells = _NARROW_NAME_CELLS if is_narrow else _WIDE_NAME_CELLS
    rows = [
        [
            _shortened(printable(node.name), name_cells) or "-",
            _id(node.id, width),
            str(node.version or "-") + ("" if node.share_bytes is None else "*"),
            "owner" if node.owner else "relay" if node.relay else str(node.serving or "-"),
            str(node.lag),
            mbit(node.up_bytes_per_s),
            mbit(node.down_bytes_per_s),
            _duration(node.heard_s, is_rough=True),
            node.explanation or "",
        ]
        for node in sorted([*status.nodes, *status.silent_nodes], key=_worst_first)
    ]
    rates = ["up", "down"] if is_narrow else ["up Mbit/s", "down Mbit/s"]
    return _columns(["node", "id", "holds", "serves", "lag", *rates, "heard", "why"], rows, 1 if is_narrow else 2, 2)


def _worst_first(node: NodeInfo) -> tuple[int, float, int, str, str]:
    """Silent nodes do not come first, or a fleet that has shrunk would hide the trouble of those that are left."""
    if node.reason == SILENT:
        return 1, node.heard_s, 0, node.name, node.id
    is_troubled = node.lag > 1 or (node.reason is not None and node.reason not in PASSING_REASONS)
    if is_troubled:
        rank = 0
    elif node.reason is not None:
        rank = 2
    else:
        rank = 3
    # A newcomer lags most of all, and is the least of the troubles.
    return rank, node.reason == "fetching_weights", -node.lag, node.name, node.id


def _peers(status: NodeStatus, width: int | None) -> list[str]:
    rows = [
        [
            _id(peer.id, width),
            peer.address or "dials out only",
            (peer.connected_by or "-") + (", site" if peer.same_site else ""),
            str(peer.version or "-") if peer.holds_weights else "no weights",
            f"{peer.rtt_ms:.0f} ms",
        ]
        for peer in sorted(status.peers, key=lambda peer: (peer.version, peer.id))
    ]
    return _columns(["peer", "address", "link", "holds", "round trip"], rows, 2, 3)


def _columns(headings: Sequence[str], rows: Sequence[Sequence[str]], gap: int, texts: int = 1) -> list[str]:
    """The first `texts` columns, and "why", are aligned left."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)] if rows else []
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, at: int) -> str:
        spaces = " " * (widths[at] - cell_len(cell))
        return cell + spaces if at < texts or headings[at] == "why" else spaces + cell

    return [(" " * gap).join(padded(cell, at) for at, cell in enumerate(row)).rstrip() for row in cells]


def _wrapped(label: str, text: str, width: int | None) -> list[str]:
    text = re.sub(r"(?<=\d) ", "\0", text)  # a number stays on the line of what it counts
    pieces = [text] if width is None else textwrap.wrap(text, max(width - _LABEL_CELLS, 10), break_on_hyphens=False)
    return [("" if at else label).ljust(_LABEL_CELLS) + piece.replace("\0", " ") for at, piece in enumerate(pieces)]


def _id(peer_id: str, width: int | None) -> str:
    return peer_id if width is None or width >= _WHOLE_ID_CELLS else peer_id[-ID_TAIL:]


def _shortened(name: str, cells: int | None) -> str:
    """Cuts a name in the middle, since the hosts of a fleet differ at the end."""
    if cells is None or cell_len(name) <= cells:
        return name
    start = cells // 3
    return f"{set_cell_size(name, start)}~{set_cell_size(name[::-1], cells - start - 1)[::-1]}"


def _cut(line: str, width: int) -> str:
    return line if cell_len(line) <= width else set_cell_size(line, width - 1) + "~"


def _duration(seconds: float, is_rough: bool = False) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    if is_rough:
        return f"{seconds:.0f} s"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
