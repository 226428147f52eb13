"""The metrics, and the address on which they are served."""

import msgspec
import pytest

import p2psync
from p2psync.node.monitoring.metrics import exposition
from p2psync.options.checks import check_metrics
from tests.node.monitoring.support import samples_of


def test_the_metrics_of_a_thousand_nodes_are_as_few_as_those_of_none(thousand):
    samples = samples_of(exposition(thousand.status).decode())
    alone = msgspec.structs.replace(thousand.status, nodes=[], silent_nodes=[])
    assert samples.keys() == samples_of(exposition(alone).decode()).keys()
    assert (samples["p2psync_swarm_nodes",], samples["p2psync_swarm_max_lag_versions",]) == (1000, 3)
    assert [samples["p2psync_swarm_lag_nodes", lag] for lag in ("0", "1", "2-9", "10+")] == [947, 50, 3, 0]
    assert [samples["p2psync_swarm_held_up_nodes", why] for why in ("silent", "unknown", "fork")] == [1, 1, 0]
    assert samples["p2psync_patch_spread_seconds", "half"] == 4


def test_the_forms_of_a_metrics_address():
    assert check_metrics("9400") == check_metrics(9400) == check_metrics("127.0.0.1:9400")
    assert check_metrics(":9400") == check_metrics(check_metrics(":9400")) == "/ip4/0.0.0.0/tcp/9400"
    for wrong in ("", "on", "99999", "::9400", "http://localhost:9400", True):
        with pytest.raises(p2psync.UsageError, match="PORT, :PORT or HOST:PORT"):
            check_metrics(wrong)
