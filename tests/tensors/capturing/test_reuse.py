"""What `publish` and `apply` keep from one call to the next must never outlive what it was worked out from."""

from unittest import mock

import pytest
import torch
from torch import nn

from p2psync.codec.table import Table
from p2psync.tensors import views
from tests.support.device_weights import all_changed, odd_views, odd_weights
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same, clone

pytestmark = [pytest.mark.faults, pytest.mark.filterwarnings("ignore:Most fp32", "ignore:.*NaN or infinite")]


@pytest.fixture(scope="module")
def worker(module_nodes):
    return module_nodes.subscriber(module_nodes.publisher().invite, "trainer")


@pytest.fixture(params=["cpu", "host", "device"])
def publisher(request, module_nodes, worker):
    """With tensors on the CPU, and on the device path with each baseline."""
    if request.param != "cpu":
        request.getfixturevalue("on_device")
    with module_nodes.publisher(baseline="device" if request.param == "device" else "host") as publisher:
        yield publisher


def check(publisher, worker, weights, expected=None):
    worker.wait(publisher.publish(weights), PATIENCE)
    assert_same(worker.state_dict(), weights if expected is None else expected)


def squares():
    return {name: torch.randn(40, 40) for name in "abc"}


EDITS = {
    "moved": lambda state: clone(state),
    "swapped": lambda state: state | {"a": state["b"], "b": state["a"]},
    "transposed": lambda state: state | {"a": state["a"].T},
    "reordered": lambda state: dict(reversed(state.items())),
    "renamed": lambda state: dict(zip("abd", state.values(), strict=True)),
    "reshaped": lambda state: state | {"a": state["a"].view(20, 80)},
    "retyped": lambda state: state | {"a": state["a"].view(torch.int32)},
    "tied": lambda state: state | {"c": state["a"]},
    "added": lambda state: state | {"aa": torch.randn(7)},
    "removed": lambda state: {"a": state["a"], "c": state["c"]},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_anything_may_change_between_two_versions_and_back(publisher, worker, edit):
    state = squares()
    for form in (dict, dict, edit, edit, dict):
        for tensor in state.values():
            tensor[3, 5] += 1
        check(publisher, worker, form(state))


def test_the_cast_follows_its_settings_and_the_buffers(publisher, worker):
    model = nn.Linear(8, 8)
    exact = clone(model.state_dict())
    rounded = {name: tensor.bfloat16() for name, tensor in exact.items()}
    check(publisher, worker, model, exact)
    publisher.dtype = "bfloat16"
    check(publisher, worker, model, rounded)
    publisher.keep_dtype = ["weight"]
    check(publisher, worker, model, rounded | {"weight": exact["weight"]})
    publisher.keep_dtype = []
    check(publisher, worker, model, rounded)
    del model.bias
    model.register_buffer("bias", exact["bias"])
    check(publisher, worker, model, rounded | {"bias": exact["bias"]})
    check(publisher, worker, exact, rounded)


def test_odd_views_arrive_exact(publisher, worker):
    weights = odd_weights()
    for share in (0, 0.01, 0.5):
        weights = all_changed(weights, share)
        state = odd_views(weights)
        check(publisher, worker, state, {name: each.resolve_conj().resolve_neg() for name, each in state.items()})


def test_a_model_may_move_its_tensors_between_two_calls_of_apply(publisher, worker):
    state = squares()
    model = squares()
    for name in ("moved", "swapped", "transposed", "reordered", "moved"):
        state = all_changed(state, 0.01)
        worker.wait(publisher.publish(state), PATIENCE)
        before = model
        untouched = clone(model)
        model = EDITS[name](model)
        worker.apply(model)
        assert_same(model, state)
        if name == "moved":
            assert_same(before, untouched)


def test_the_same_names_and_shapes_are_not_described_again(publisher, worker):
    state = squares()
    model = squares()
    publisher.dtype = "float16"
    model = {name: tensor.half() for name, tensor in model.items()}

    def step():
        worker.wait(publisher.publish(all_changed(state, 0.5, publisher.version)), PATIENCE)
        worker.apply(model)

    step()
    step()
    with (
        mock.patch.object(Table, "__init__", autospec=True, side_effect=Table.__init__) as tables,
        mock.patch.object(views, "entry_for", wraps=views.entry_for) as entries,
    ):
        step()
    assert not entries.called
    assert not any(call.args[0].entries for call in tables.call_args_list)
