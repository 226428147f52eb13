"""What keeps a node's log short."""

import json
import logging
import os

from p2psync.ipc import logs
from p2psync.swarm import actions, events
from tests.faults.busy import Busy


def test_a_thousand_peers_that_come_and_go_are_routine():
    busy = Busy("seeding")
    for number in range(1000):
        busy.handle(events.Connected(f"peer-{number}", f"host-{number}", None))
    busy.wait(31)
    dropped = busy.take(actions.Disconnect)
    assert len(dropped) >= 1000 and all(it.is_routine for it in dropped)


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
