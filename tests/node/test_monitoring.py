"""Status, metrics and logs, from real reports and without a node process."""

import errno
import json
import logging
import math
import os
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len

import p2psync
from p2psync.cli.ui.status_page import page_of
from p2psync.codec.table import Entry, Table
from p2psync.ipc import logs
from p2psync.ipc.reasons import NODE_REASONS, words_for
from p2psync.ipc.status import MirrorInfo, NodeStatus, SpreadInfo
from p2psync.node.monitoring import roster
from p2psync.node.monitoring.diagnosis import condition_of
from p2psync.node.monitoring.metrics import exposition
from p2psync.node.monitoring.spread import MAX_PATCHES, RecentPatches
from p2psync.options.checks import check_metrics, check_name
from p2psync.protocol import messages, records
from p2psync.protocol.conditions import MAX_CAUSE_BYTES, MAX_NAME_BYTES, Condition, Reason, Vitals
from p2psync.protocol.records import Position
from p2psync.store.home.disk_budget import CompactionNeededError, DiskLimitError
from p2psync.swarm import actions, events
from p2psync.swarm.status import Counters
from tests.faults.busy import LOGGED, SWARM_ID, Busy
from tests.support.crowd import crowd, key_of, report_from
from tests.support.manual import ROOT, blocks

PAGE = (ROOT / "docs" / "monitoring.md").read_text()
HEAD = LOGGED[-1].seal.position.version
TABLE = Table([Entry("w", "BF16", (200_000_000,))])


class Trainer:
    def __init__(self):
        self.busy = Busy("seeding")
        self.patches = RecentPatches()
        swarm = self.busy.swarm
        self.swarm = SWARM_ID
        self.roster = roster.Roster(swarm, self.patches.note_silence)
        self.busy.on_report = self._note

    def _note(self, report):
        self.roster.note_report(report, self.busy.now)
        self.patches.note_report(report, self.busy.now)

    def hear(self, *arguments, **options):
        self.busy.hear(
            "honest", messages.Reports([report_from(arguments[0], self.swarm, *arguments[1:], **options).raw])
        )

    def rows(self):
        return self.roster.rows(self.busy.now, 0)

    def status(self):
        """Fields that these tests do not look at are empty."""
        empty = {int: 0, str: "", bool: False, list: []}
        kinds = {it.name: getattr(it.type, "__origin__", it.type) for it in msgspec.structs.fields(NodeStatus)}
        patches = self.patches.infos()
        rows = self.rows()
        facts = {"role": "trainer", "name": "trainer-0", "id": self.busy.swarm.peer_id, "ready": True, "head": HEAD}
        facts |= {"version": HEAD, "patches": patches, "patch": patches[-1], "counters": vars(Counters())}
        facts |= {"nodes": rows.heard, "silent_nodes": rows.silent}
        return NodeStatus(**{name: empty.get(kind) for name, kind in kinds.items()} | facts)


@pytest.fixture(scope="module")
def thousand():
    """1,000 nodes that report, and one that has gone silent."""
    trainer = Trainer()
    trainer.hear(5000, 1, condition=Condition(Reason.NO_MEMORY))
    trainer.busy.keep_talking(31)
    reports = crowd(trainer.swarm, HEAD)
    keys = {records.public_key_of(key_of(number)) for number in range(1000)}
    for patch in LOGGED:
        trainer.patches.note_held(patch.seal, TABLE)
    trainer.patches.begin(LOGGED[-1].seal.position, keys, trainer.busy.now - 4)
    trainer.busy.hear("honest", messages.Reports(reports))
    return SimpleNamespace(trainer=trainer, status=trainer.status())


def test_a_thousand_nodes_fit_a_small_terminal_with_the_worst_first(thousand):
    lines = page_of(thousand.status, 80, 24)
    assert len(lines) == 24 and max(map(cell_len, lines)) <= 80
    text = " ".join(" ".join(lines).split())
    assert "1,000 nodes: 947 at lag 0, 50 at lag 1, 3 at lag 2-9" in text
    assert "40 fetching_patch, 10 unreported" in text and "1 silent" in text
    assert "4.00 s 947 of 1,000" in text
    rows = lines[next(at for at, line in enumerate(lines) if line.startswith("node ")) + 1 :]
    assert [row.partition(" s ")[2] for row in rows[:6]] == [
        "disk full",
        "too slow: 12 of 48 Mbit/s",
        "reason 200: upgrade p2psync",
        "fetching weights: 43%",
        "silent, last: not enough memory"[: len(rows[4].partition(" s ")[2]) - 1] + "~",
        "fetching a patch: 75%",
    ]
    assert rows[0].split()[0].endswith("0007") and rows[0].split()[2:7] == [*[str(HEAD - 2)] * 2, "2", "8.0", "48"]
    assert rows[-1] == f"and {1001 - len(rows) + 1:,} more: --all lists them"


def test_every_node_can_be_listed_with_its_whole_id(thousand):
    text = "\n".join(page_of(thousand.status, None, None))
    assert set(re.findall(r"12D3KooW\w+", text)) == {
        records.peer_id_of(records.public_key_of(key_of(number))) for number in [*range(1000), 5000]
    }


def test_polls_share_the_rows_of_a_large_swarm_for_a_moment(thousand):
    trainer = thousand.trainer
    first = trainer.roster.rows(trainer.busy.now + 1, serial=5)
    assert trainer.roster.rows(trainer.busy.now + 1.05, serial=6) is first
    assert (first.serial, trainer.roster.rows(trainer.busy.now + 1.2, serial=7).serial) == (5, 7)


def test_a_silent_node_is_listed_apart_until_it_reports_again_or_an_hour_passes():
    trainer = Trainer()
    for number in (1, 2):
        trainer.hear(number, HEAD, name=f"n{number}")
    trainer.busy.keep_talking(29)
    assert (len(trainer.rows().heard), trainer.rows().silent) == (2, [])
    trainer.busy.keep_talking(2)
    assert (trainer.rows().heard, [it.reason for it in trainer.rows().silent]) == ([], ["silent"] * 2)
    trainer.hear(1, HEAD, serial=2, name="n1")
    trainer.busy.keep_talking(1)
    assert [[it.name for it in rows] for rows in trainer.rows()[1:]] == [["n1"], ["n2"]]
    trainer.busy.wait(roster.SILENT_SECONDS - 20)
    assert [it.name for it in trainer.rows().silent] == ["n1"]


def test_the_time_to_spread_counts_the_nodes_that_were_there_and_stay():
    trainer = Trainer()
    seal = LOGGED[-1].seal
    for number in range(5):
        trainer.hear(number, HEAD - 1)
    trainer.patches.begin(seal.position, {report.key for _, report in trainer.busy.swarm.reports()}, 100.0)
    trainer.patches.note_held(seal, TABLE)
    for number in (99, 0, 1, 2, 3):  # a newcomer, and all but one of the five
        trainer.busy.keep_talking(2)
        trainer.hear(number, HEAD, serial=2)
    assert trainer.patches.infos()[-1].spread == SpreadInfo(5, 4, 8.0, None)
    trainer.busy.keep_talking(21)
    trainer.rows()
    assert trainer.patches.infos()[-1].spread == SpreadInfo(4, 4, 6.0, 10.0)

    for version in range(HEAD + 1, 40):
        header = msgspec.structs.replace(seal.header, position=Position(0, 0, version))
        trainer.patches.note_held(msgspec.structs.replace(seal, header=header, changed=2_000_000), TABLE)
    assert [(it.version, it.share_changed) for it in trainer.patches.infos()] == [
        (version, 0.01) for version in range(40 - MAX_PATCHES, 40)
    ]


def test_a_name_stays_text():
    trainer = Trainer()
    trainer.patches.note_held(LOGGED[-1].seal, TABLE)
    trainer.hear(1, HEAD, name="\x1b[2J\n\x9b[red]" + "界" * 40)
    for width in (None, 30, 80, 200):
        lines = page_of(trainer.status(), width, 24)
        assert all(line.isprintable() and cell_len(line) <= (width or 500) for line in lines)
    with pytest.raises(p2psync.FormatError, match="malformed"):
        records.open_report(report_from(1, trainer.swarm, 1, name="n" * 64).raw, trainer.swarm)
    for name in ("", "a\nb", "é" * 32, 7):
        with pytest.raises(p2psync.UsageError, match="printable text"):
            check_name(name)


def test_the_largest_report_fits_its_limit_and_new_vitals_cause_none():
    busy = Busy()
    most = 2**63 - 1
    vitals = Vitals("n" * MAX_NAME_BYTES, most, most, Condition(most, most, most), "c" * MAX_CAUSE_BYTES)
    far = Position(most, most, most)
    report = records.Report(b"", bytes(32), bytes(32), most, far, most, False, far, most, vitals)
    assert len(records.sign(report, key_of(1)).raw) <= messages.MAX_REPORT_BYTES

    busy.keep_talking(1)
    busy.take(messages.Reports)
    busy.vitals = lambda: Vitals(condition=Condition(Reason.LEASE, int(busy.now)))
    busy.keep_talking(10)
    sent = [raw for message in busy.take(messages.Reports) for raw in message.reports]
    assert [records.open_report(raw, SWARM_ID).vitals.condition.reason for raw in sent] == [Reason.LEASE] * 2


def test_a_thousand_peers_that_come_and_go_are_routine():
    busy = Busy("seeding")
    for number in range(1000):
        busy.handle(events.Connected(f"peer-{number}", f"host-{number}", None))
    busy.wait(31)
    dropped = busy.take(actions.Disconnect)
    assert len(dropped) >= 1000 and all(it.is_routine for it in dropped)


def test_a_node_reports_the_gravest_reason_that_applies(monkeypatch):
    monkeypatch.setattr("trio.current_time", lambda: 100.0)

    def condition(busy, trouble=None, blocked_since=math.inf, is_repairing=False, mirror=None):
        jobs = SimpleNamespace(last_error=trouble, is_repairing=is_repairing)
        worker = SimpleNamespace(jobs=jobs, leases=SimpleNamespace(blocking_since=blocked_since))
        driver = SimpleNamespace(worker=worker, author=None, mirror=mirror)
        return condition_of(driver, busy.swarm.status(), has_engine=False)

    busy = Busy()
    assert condition(busy).reason == Reason.FETCHING_PATCH
    assert condition(busy, blocked_since=80) == (Reason.LEASE, 20, 0)
    assert condition(busy, mirror=SimpleNamespace(node_problem=lambda *_: "it is down")).reason == Reason.MIRROR
    for trouble, reason in [
        (OSError(errno.ENOSPC, ""), Reason.DISK_FULL),
        (OSError(errno.EDQUOT, ""), Reason.DISK_LIMIT),
        (DiskLimitError(), Reason.DISK_LIMIT),
        (CompactionNeededError(), Reason.DISK_LIMIT),
        (p2psync.NoRoomError(), Reason.NO_MEMORY),
        (p2psync.FormatError(), Reason.ERROR),
    ]:
        assert condition(busy, trouble, blocked_since=80).reason == reason
    busy.swarm._history.fork = LOGGED[-1].seal, LOGGED[-1].seal
    assert condition(busy, OSError(errno.ENOSPC, "")) == (Reason.FORK, HEAD, 0)

    busy = Busy("assembling")
    segments = busy.swarm.status().store.segments
    assert condition(busy) == (Reason.FETCHING_WEIGHTS, 0, segments)
    assert condition(busy, is_repairing=True) == (Reason.DAMAGED, segments, segments)


def samples_of(text):
    families = text_string_to_metric_families(text)
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def test_the_metrics_of_a_thousand_nodes_are_as_few_as_those_of_none(thousand):
    samples = samples_of(exposition(thousand.status).decode())
    alone = msgspec.structs.replace(thousand.status, nodes=[], silent_nodes=[])
    assert samples.keys() == samples_of(exposition(alone).decode()).keys()
    assert (samples["p2psync_swarm_nodes",], samples["p2psync_swarm_max_lag_versions",]) == (1000, 3)
    assert [samples["p2psync_swarm_lag_nodes", lag] for lag in ("0", "1", "2-9", "10+")] == [947, 50, 3, 0]
    assert [samples["p2psync_swarm_held_up_nodes", why] for why in ("silent", "unknown", "fork")] == [1, 1, 0]
    assert samples["p2psync_patch_spread_seconds", "half"] == 4


def field_names(kind):
    if isinstance(kind, msgspec.inspect.StructType):
        return {name for field in kind.fields for name in (field.encode_name, *field_names(field.type))}
    inner = [kind.item_type] if hasattr(kind, "item_type") else getattr(kind, "types", [])
    return {name for each in inner for name in field_names(each)}


def test_the_manual_names_every_field_metric_reason_and_event(thousand):
    def named_under(heading):
        return set(re.findall(r"`(\w+)[`{]", re.search(rf"(?s)# {heading}\n(.*?)(\n##|$)", PAGE)[1]))

    status = field_names(msgspec.inspect.type_info(NodeStatus)) | {it.name for it in fields(Counters)}
    assert "all_s" in status and status <= named_under("JSON fields")
    mirrored = msgspec.structs.replace(thousand.status, mirror=MirrorInfo("/bucket", 1, 0, 0, None))
    metrics = {name for name, *_ in samples_of(exposition(mirrored).decode()) if name.startswith("p2psync_")}
    assert metrics == {name for name in named_under("Metrics and health") if name.startswith("p2psync_")}
    assert set(re.findall(r"p2psync_\w+", blocks("docs/monitoring.md", "yaml")[0])) <= metrics
    assert set(NODE_REASONS) <= named_under("Reasons")
    source = "".join(path.read_text() for path in Path(p2psync.__file__).parent.rglob("*.py"))
    logged = set(re.findall(r'event\("(\w+)"', source)) | set(re.findall(r'say\(.*, "(\w+)"[,)]', source))
    assert {"problem", "verified"} <= logged <= named_under("Logs")
    specification = (ROOT / "protocol" / "swarm.md").read_text()
    assert all(f"| {reason.value} `{reason.name.lower()}` |" in specification for reason in Reason)
    assert not any("upgrade" in words_for(Vitals(condition=Condition(reason))) for reason in Reason if reason)


def test_the_forms_of_a_metrics_address():
    assert check_metrics("9400") == check_metrics(9400) == check_metrics("127.0.0.1:9400")
    assert check_metrics(":9400") == check_metrics(check_metrics(":9400")) == "/ip4/0.0.0.0/tcp/9400"
    for wrong in ("", "on", "99999", "::9400", "http://localhost:9400", True):
        with pytest.raises(p2psync.UsageError, match="PORT, :PORT or HOST:PORT"):
            check_metrics(wrong)


def test_a_flood_of_one_line_is_cut_short_and_counted_and_a_deaf_starter_holds_nothing_up(tmp_path):
    source, sink = os.pipe()
    log = logs.NodeLog(tmp_path / "node.log", "json", sink)

    def warn(line, at):
        facts = {"msg": "\x9b\n" + "x" * 5000, "levelno": logging.WARNING, "levelname": "WARNING"}
        log.handle(logging.makeLogRecord(facts | {"lineno": line, "created": at}))

    for _ in range(1000):
        warn(1, at=0)
    warn(2, at=0)
    warn(1, at=60)
    log.close()
    entries = [json.loads(line) for line in (tmp_path / "node.log").read_text("ascii").splitlines()]
    assert [entry.get("suppressed") for entry in entries] == [None] * 31 + [970]
    assert json.loads(os.read(source, 6000).split()[0]) == entries[0]
    os.close(source)
    os.close(sink)
