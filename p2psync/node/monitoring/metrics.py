"""A node's status as Prometheus metrics. No label names a node, so a swarm of any size has the same series."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2psync.ipc.reasons import LAG_RANGES, NODE_REASONS, OWN_REASONS, count_by_lag
from p2psync.ipc.status import MirrorInfo, NodeStatus, PatchInfo

# None leaves the metric out. A name that ends in _total is a counter's.
_Reader: TypeAlias = Callable[[NodeStatus], float | None]

_PLAIN: list[tuple[str, str, _Reader]] = [
    ("ready", "1 if /readyz answers 200.", lambda it: it.ready),
    ("held_version", "The verified version, or 0.", lambda it: it.version),
    ("head_version", "The newest version that the node has heard of.", lambda it: it.head),
    ("serving_version", "The version that this host's engine serves, or 0.", lambda it: it.serving),
    ("lag_versions", "How far the held version is behind the head.", lambda it: it.lag),
    ("peers", "Connected neighbours.", lambda it: len(it.peers)),
    ("missing_segments", "Segments of whole weights that have yet to be fetched.", lambda it: it.segments_missing),
    ("sent_bytes_total", "Sent to peers.", lambda it: it.bytes_sent),
    ("received_bytes_total", "Received from peers.", lambda it: it.bytes_received),
    ("useful_bytes_total", "Of chunks and segments that were needed and good.", lambda it: it.counters["useful_bytes"]),
    ("retransmissions_total", "Requests that had to be made again.", lambda it: it.counters["retransmissions"]),
    ("bad_hashes_total", "Chunks and segments that failed their hash.", lambda it: it.counters["bad_hashes"]),
    ("bans_total", "Peers banned for breaking the protocol.", lambda it: it.counters["bans"]),
    ("disk_bytes", "The home's snapshots and patches.", lambda it: it.disk_bytes),
    ("kept_versions", "Versions that the home can rebuild.", lambda it: it.kept_versions),
]


def exposition(status: NodeStatus) -> bytes:
    """Return the metrics in Prometheus's text format."""
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    """Gives prometheus-client the metrics of one status. `exposition` makes one for each scrape."""

    def __init__(self, status: NodeStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        facts = {"role": status.role, "name": status.name, "swarm": status.swarm[:16]}
        info = GaugeMetricFamily("p2psync_node_info", "Always 1.", labels=list(facts))
        info.add_metric(list(facts.values()), 1)
        yield info
        for name, meaning, read in _PLAIN:
            if (value := read(status)) is not None:
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield family(f"p2psync_{name}", meaning, value)
        if status.patch is not None:
            yield from _of_the_patch(status.patch)
        if status.mirror is not None:
            yield from _of_the_mirror(status.mirror)
        held_up = {reason: reason == status.reason for reason in OWN_REASONS}
        yield _labelled("held_up", "1 for the reason why the node is not ready or not advancing.", "reason", held_up)
        if status.role == "trainer":
            yield from _of_the_swarm(status)
        yield from ProcessCollector(registry=None).collect()


def _of_the_patch(patch: PatchInfo) -> Iterator[Metric]:
    yield GaugeMetricFamily("p2psync_model_bytes", "The size of the held version's weights.", patch.dense_bytes)
    yield GaugeMetricFamily("p2psync_patch_bytes", "The size of the held version's patch.", patch.patch_bytes)
    yield GaugeMetricFamily("p2psync_patch_changed_ratio", "The share of values that it changed.", patch.share_changed)


def _of_the_mirror(mirror: MirrorInfo) -> Iterator[Metric]:
    yield GaugeMetricFamily("p2psync_mirror_version", "The version in the mirror, or 0.", mirror.version)
    yield GaugeMetricFamily("p2psync_mirror_failing", "1 if it cannot be written or read.", mirror.problem is not None)
    yield CounterMetricFamily("p2psync_mirror_sent_bytes_total", "Written to the mirror.", mirror.bytes_sent)
    yield CounterMetricFamily("p2psync_mirror_received_bytes_total", "Read from the mirror.", mirror.bytes_received)


def _of_the_swarm(status: NodeStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("p2psync_swarm_nodes", "Nodes heard from in the last 30 s.", len(status.nodes))
    counts = Counter(node.reason for node in (*status.nodes, *status.silent_nodes))
    by_reason = {reason: counts[reason] for reason in NODE_REASONS}
    yield _labelled("swarm_held_up_nodes", "Nodes that are not ready or not advancing.", "reason", by_reason)
    by_lag = dict(zip(LAG_RANGES, count_by_lag(status.nodes), strict=True))
    yield _labelled("swarm_lag_nodes", "Nodes by how many versions they are behind.", "lag", by_lag)
    most = max((node.lag for node in status.nodes), default=0)
    yield GaugeMetricFamily("p2psync_swarm_max_lag_versions", "Of the node that is furthest behind.", most)
    spreads = [patch.spread for patch in status.patches if patch.spread is not None]
    seconds = {"half": [it.half_s for it in spreads], "all": [it.all_s for it in spreads]}
    latest = {share: value for share, values in seconds.items() for value in values if value is not None}
    yield _labelled("patch_spread_seconds", "Of the latest patch that reached these nodes.", "nodes", latest)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"p2psync_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
