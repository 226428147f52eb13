"""The reference in docs/monitoring.md is complete."""

import re
from dataclasses import fields
from pathlib import Path

import msgspec

import p2psync
from p2psync.ipc.reasons import NODE_REASONS, words_for
from p2psync.ipc.status import MirrorInfo, NodeStatus
from p2psync.node.monitoring.metrics import exposition
from p2psync.protocol.conditions import Condition, Reason, Vitals
from p2psync.swarm.status import Counters
from tests.node.monitoring.support import samples_of
from tests.support.manual import ROOT, blocks

PAGE = (ROOT / "docs" / "monitoring.md").read_text()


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
