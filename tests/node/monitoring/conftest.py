"""The large swarm that several files of tests look at."""

from types import SimpleNamespace

import pytest

from p2psync.protocol import messages
from p2psync.protocol.conditions import Condition, Reason
from tests.faults.busy import LOGGED
from tests.node.monitoring.support import HEAD, TABLE, Trainer
from tests.support.crowd import crowd, report_from


@pytest.fixture(scope="module")
def thousand():
    """1,000 nodes that report, and one that has gone silent."""
    trainer = Trainer()
    trainer.hear(5000, 1, condition=Condition(Reason.NO_MEMORY))
    trainer.busy.keep_talking(31)
    reports = crowd(trainer.swarm, HEAD)
    known = [report_from(number, trainer.swarm, HEAD - 1) for number in range(1000)]
    for patch in LOGGED:
        trainer.patches.note_held(patch.seal, TABLE)
    trainer.patches.begin(LOGGED[-1].seal.position, known, trainer.busy.now - 4)
    trainer.busy.hear("honest", messages.Reports(reports))
    return SimpleNamespace(trainer=trainer, status=trainer.status())
