"""A trainer's monitoring, fed with real reports and without a node process."""

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from p2psync.codec.table import Entry, Table
from p2psync.ipc.status import NodeStatus
from p2psync.node.monitoring import node_table
from p2psync.node.monitoring.recent_patches import RecentPatches
from p2psync.protocol import messages
from p2psync.swarm.status import Counters
from tests.faults.busy import LOGGED, SWARM_ID, Busy
from tests.support.crowd import report_from

HEAD = LOGGED[-1].seal.position.version
TABLE = Table([Entry("w", "BF16", (200_000_000,))])


class Trainer:
    def __init__(self):
        self.busy = Busy("seeding")
        self.patches = RecentPatches()
        swarm = self.busy.swarm
        self.swarm = SWARM_ID
        self.node_table = node_table.NodeTable(swarm, self.patches.note_silence)
        self.busy.on_report = self._note

    def _note(self, report):
        self.node_table.note_report(report, self.busy.now)
        self.patches.note_report(report, self.busy.now)

    def hear(self, *arguments, **options):
        self.busy.hear(
            "honest", messages.Reports([report_from(arguments[0], self.swarm, *arguments[1:], **options).raw])
        )

    def rows(self):
        return self.node_table.rows(self.busy.now, 0)

    def status(self):
        """Fields that these tests do not look at are empty."""
        empty = {int: 0, str: "", bool: False, list: []}
        kinds = {it.name: getattr(it.type, "__origin__", it.type) for it in msgspec.structs.fields(NodeStatus)}
        patches = self.patches.infos()
        rows = self.rows()
        facts = {"role": "trainer", "name": "trainer-0", "id": self.busy.swarm.peer_id, "ready": True, "head": HEAD}
        facts |= {"version": HEAD, "patches": patches, "patch": patches[-1], "counters": vars(Counters())}
        facts |= {"nodes": rows.heard, "silent_nodes": rows.silent, "reach": "reachable", "holds_weights": True}
        return NodeStatus(**{name: empty.get(kind) for name, kind in kinds.items()} | facts)


def samples_of(text):
    families = text_string_to_metric_families(text)
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
