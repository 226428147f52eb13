"""The path that CUDA tensors take. It is forced on the CPU, and also runs on a GPU where there is one."""

import mmap

import numpy as np
import pytest
import torch

import p2psync
from p2psync.codec.checksum import checksum
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.tensors import device
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.writing.device_backend import DeviceBackend
from p2psync.tensors.writing.extents import Extents
from tests.support.processes import PATIENCE, Nodes
from tests.support.weights import ALL_DTYPES, Run, TiedModel, assert_same, bits, random_bits

SHAPES = {"embed": (2500, 512), "odd": (301, 7), "one": (1,)}


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("device"))
    nodes.follower = nodes.subscriber(nodes.publisher().invite)
    yield nodes
    nodes.close()


class Bus:
    """Counts the bytes that cross between host and device."""

    def __init__(self, monkeypatch, name):
        self.name = name
        self.crossed = 0
        for function in ("to_host", "to_device", "queue_copy"):
            monkeypatch.setattr(device, function, self._counting(getattr(device, function)))

    def _counting(self, real):
        def counted(data, *others):
            self.crossed += data.nbytes
            return real(data, *others)

        return counted

    def during(self, work):
        before = self.crossed
        work()
        return self.crossed - before

    def put(self, state):
        return {name: tensor.to(self.name, copy=True) for name, tensor in state.items()}


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def bus(request, monkeypatch):
    monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
    monkeypatch.setattr(device, "SLAB_BYTES", 2 * SEGMENT_BYTES)
    return Bus(monkeypatch, request.param)


def on_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def send(swarm, publisher, weights):
    swarm.follower.wait(publisher.publish(weights), PATIENCE)


@pytest.mark.parametrize("baseline", ["host", "device"])
def test_only_changes_cross_the_bus(swarm, bus, baseline):
    run = Run(shapes=SHAPES)
    publisher = swarm.publisher(dtype="bfloat16", baseline=baseline)
    model = bus.put({name: torch.zeros_like(tensor) for name, tensor in run.state().items()})
    size = sum(tensor.nbytes for tensor in model.values())
    for step in range(4):
        run.step()
        captured = bus.during(lambda: send(swarm, publisher, bus.put(run.masters)))
        applied = bus.during(lambda: swarm.follower.apply(model))
        assert_same(on_host(model), run.state())
        if step:
            assert 0 < captured - (size if baseline == "host" else 0) < 0.05 * size
            assert 0 < applied < 0.05 * size


def test_a_baseline_on_the_device_is_dropped_when_it_is_out_of_date(swarm, bus):
    run = Run(shapes=SHAPES)
    publisher = swarm.publisher(baseline="device")

    def failing():
        yield from bus.put(run.step()).items()
        raise KeyError

    send(swarm, publisher, bus.put(run.state()))
    with pytest.raises(KeyError):
        publisher.publish(failing())
    send(swarm, publisher, bus.put(run.state()))
    assert_same(swarm.follower.state_dict(), run.state())

    send(swarm, swarm.publisher(), Run(1, SHAPES).state())
    send(swarm, publisher, bus.put(run.state()))
    assert_same(swarm.follower.state_dict(), run.state())


def test_damage_in_the_trainers_node_is_never_signed(swarm, bus):
    run = Run(shapes=SHAPES)
    publisher = swarm.publisher(baseline="device")
    send(swarm, publisher, bus.put(run.state()))
    with publisher._session.lease("publish") as lease:
        mmap.mmap(lease.weights.file.descriptor, 100)[5] ^= 1
    with pytest.raises(p2psync.Error, match="damaged in the node's memory"):
        publisher.wait(publisher.publish(bus.put(run.step())), timeout=PATIENCE)
    send(swarm, publisher, bus.put(run.step()))
    assert_same(swarm.follower.state_dict(), run.state())


@pytest.mark.filterwarnings("ignore:Most fp32", "ignore:.*NaN or infinite")
@pytest.mark.parametrize("baseline", ["host", "device"])
def test_every_dtype_layout_and_share_of_change(swarm, bus, baseline):
    generator = torch.Generator().manual_seed(0)
    publisher = swarm.publisher(baseline=baseline)
    state = {str(dtype): random_bits((33, 10), dtype, generator) for dtype in ALL_DTYPES}
    state |= {"scalar": torch.tensor(1.0), "empty": torch.ones(0), "large": torch.randn(900, 900)}
    model = bus.put(state)
    model["large"] = model["large"].T.contiguous().T
    for rows in (0, 1, 300, 900):
        for name, tensor in state.items():
            if tensor.dim():
                bits(tensor)[:rows] = bits(random_bits(tensor[:rows].shape, tensor.dtype, generator))
            else:
                state[name] = -tensor
        send(swarm, publisher, bus.put(state) | {"large": state["large"].to(bus.name).T.contiguous().T})
        swarm.follower.apply(model)
        assert_same(on_host(model), state)


def test_a_live_model_is_mended_and_torch_is_told(swarm, bus):
    trainer = TiedModel()
    model = TiedModel().to_serving().to(bus.name)
    publisher = swarm.publisher(dtype="bfloat16")
    for steps in (1, 3, 1):
        for _ in range(steps):
            trainer.train_step()
            send(swarm, publisher, trainer.to(bus.name))
            trainer.cpu()
        bits(model.norm.weight)[0] += 1
        seen = model.embed.weight._version
        swarm.follower.apply(model)
        assert_same(on_host(model.state_dict()), trainer.serving_state())
        assert model.embed.weight._version > seen


@pytest.mark.parametrize("length", [1, 4095, 4096, 2 * SEGMENT_BYTES + 5])
@pytest.mark.parametrize("offset", [0, 1])
def test_both_checksums_agree(bus, length, offset):
    data = random_bits((length + offset,), torch.uint8, torch.Generator().manual_seed(length))
    live = DescribedTensors.of({"w": data.to(bus.name)[offset:]})
    sums = DeviceBackend(live, Extents.of_whole(np.arange(1), np.array([length])), []).write_and_sum(threads=1)
    assert int(sums.sum()) == checksum(data[offset:].numpy(), 0)


def test_wrong_settings_are_refused_before_a_node_starts(tmp_path):
    for options in ({"baseline": "gpu"}, {"codec": "tiny"}, {"dtype": "int8"}, {"threads": 0}):
        with pytest.raises(p2psync.UsageError, match=next(iter(options))):
            p2psync.Publisher(tmp_path / "home", [], **options)
    assert not (tmp_path / "home").exists()
