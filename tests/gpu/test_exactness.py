"""Every dtype, layout and size arrives bit for bit."""

import pytest
import torch

from p2psync.codec.limits import SEGMENT_BYTES
from tests.gpu.devices import moved
from tests.gpu.routes import SwarmRoute, carry
from tests.gpu.support import change, normal_weights
from tests.support.weights import ALL_DTYPES, Run, assert_same, bits, clone, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:Most fp32", "ignore:.*new NaN or infinite values")


def in_awkward_layouts(state, device):
    """Copies the state to the device, with one tensor transposed in memory and one that starts off any alignment."""
    placed = moved(state, device.name)
    dtype = placed["transposed"].dtype
    placed["transposed"] = bits(placed["transposed"]).T.contiguous().T.view(dtype)
    unaligned = bits(placed["unaligned"])
    placed["unaligned"] = torch.cat([unaligned[:1], unaligned])[1:].view(dtype)
    return placed


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(device, route, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "three segments": (2 * SEGMENT_BYTES // dtype.itemsize + 3,),
        "transposed": (33, 10),
        "unaligned": (1001,),
        "one": (1,),
        "empty": (0,),
    }
    state = {name: random_bits(shape, dtype, generator) for name, shape in shapes.items()}
    model = in_awkward_layouts({name: random_bits(shape, dtype, generator) for name, shape in shapes.items()}, device)
    for share in (0, 0.01, 0, 0.3, 1):
        for tensor in state.values():
            is_changed = torch.rand(tensor.shape, generator=generator) < share
            bits(tensor)[is_changed] = bits(random_bits(tensor.shape, dtype, generator))[is_changed]
        carry(route, in_awkward_layouts(state, device), model)
        assert_same(moved(model, "cpu"), state)


def test_a_tensor_of_over_two_billion_elements(device, route):
    boundary = device.size(real=2**31, rehearsed=2**21)
    weights = normal_weights({"huge": (boundary + 3 * SEGMENT_BYTES + 7,)}, device)
    model = clone(weights)
    carry(route, weights, model)

    bits(weights["huge"])[[0, boundary // 2, boundary - 1, boundary, boundary + 1, -1]] ^= 1
    carry(route, weights, model)
    assert_same(model, weights)

    change(weights, 0.01)
    weights["huge"][boundary + SEGMENT_BYTES :].normal_()  # so that whole segments lie beyond the boundary too
    carry(route, weights, model)
    assert_same(model, weights)


def test_thousands_of_small_tensors(device, route):
    count = device.size(real=3000, rehearsed=100)
    weights = normal_weights({f"experts.{number}": (64, 1 + number % 67) for number in range(count)}, device)
    model = clone(weights)
    for _ in range(3):
        change(weights, 0.01)
        carry(route, weights, model)
        assert_same(model, weights)


def test_tensors_on_the_host_beside_those_on_the_device(device, route):
    weights = normal_weights({"first": (900, 900), "offloaded": (900, 900), "last": (7,)}, device)
    model = clone(weights)
    weights["offloaded"] = weights["offloaded"].cpu()
    model["last"] = model["last"].cpu()
    for _ in range(3):
        change(weights, 0.01)
        carry(route, weights, model)
        assert_same(moved(model, "cpu"), moved(weights, "cpu"))


@pytest.mark.parametrize("baseline", ["host", "device"])
def test_masters_are_rounded_as_on_the_host(device, module_nodes, worker, baseline):
    run = Run()
    model = moved(run.state(), device.name)
    with module_nodes.publisher(dtype="bfloat16", baseline=baseline) as publisher:
        for _ in range(3):
            run.step()
            run.masters["layer.bias"][:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e-39, -0.0])  # ties, and the least
            carry(SwarmRoute(publisher, worker), moved(run.masters, device.name), model)
            assert_same(moved(model, "cpu"), run.state())


@pytest.mark.parametrize("route", ["host"], indirect=True)
def test_a_model_that_something_else_wrote_to_is_mended(device, route):
    weights = normal_weights({"trained": (900, 900), "frozen": (900, 900)}, device)
    model = clone(weights)
    carry(route, weights, model)
    change({"trained": weights["trained"]}, 0.01)
    for tensor in model.values():
        bits(tensor.data)[899, 3] ^= 0x100
    carry(route, weights, model)
    assert_same(model, weights)
