"""A checkpoint that holds a tied tensor once, as Transformers saves it."""

import pytest
import torch

from tests.checkpoint.test_checkpoints import EMBED, HEAD, SHAPES, STATE, save
from tests.support.weights import assert_same

pytestmark = pytest.mark.faults


def test_it_reaches_tied_and_untied_models(nodes, tmp_path):
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(save(tmp_path / "once", {name: STATE[name] for name in SHAPES})), timeout=90)
    for is_tied in (True, False):
        live = {name: torch.zeros_like(tensor) for name, tensor in STATE.items()}
        live[HEAD] = live[EMBED if is_tied else HEAD]
        subscriber.apply(live)
        assert_same(live, STATE)
