"""The list of patches in a trainer's status."""

import msgspec

from p2psync.ipc.status import SpreadInfo
from p2psync.node.monitoring.recent_patches import MAX_PATCHES
from p2psync.protocol.records import Position
from tests.faults.busy import LOGGED
from tests.node.monitoring.support import HEAD, TABLE, Trainer


def test_the_time_to_spread_counts_the_nodes_that_were_there_and_stay():
    trainer = Trainer()
    seal = LOGGED[-1].seal
    for number in range(5):
        trainer.hear(number, HEAD - 1)
    trainer.patches.begin(seal.position, [report for _, report in trainer.busy.swarm.reports()], 100.0)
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
