"""The list of nodes in a trainer's status, and the reports that it is made from."""

import re

import pytest
from rich.cells import cell_len

import p2psync
from p2psync.cli.ui.status_page import page_of
from p2psync.node.monitoring import node_table
from p2psync.options.checks import check_name
from p2psync.protocol import messages, records
from p2psync.protocol.conditions import MAX_CAUSE_BYTES, MAX_NAME_BYTES, Condition, Reason, Vitals
from p2psync.protocol.records import Position
from tests.faults.busy import LOGGED, SWARM_ID, Busy
from tests.node.monitoring.support import HEAD, TABLE, Trainer
from tests.support.crowd import key_of, report_from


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
    first = trainer.node_table.rows(trainer.busy.now + 1, serial=5)
    assert trainer.node_table.rows(trainer.busy.now + 1.05, serial=6) is first
    assert (first.serial, trainer.node_table.rows(trainer.busy.now + 1.2, serial=7).serial) == (5, 7)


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
    trainer.busy.wait(node_table.SILENT_SECONDS - 20)
    assert [it.name for it in trainer.rows().silent] == ["n1"]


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
