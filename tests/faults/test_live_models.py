"""What happens to live models in a long run. One node serves nearly every test."""

import socket
import warnings
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import p2psync
from p2psync.codec import bulk
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.tensors import device
from p2psync.tensors.writing import device_backend
from tests.support.processes import PATIENCE, Nodes
from tests.support.weights import Run, assert_same, bits, clone

pytestmark = [pytest.mark.faults, pytest.mark.filterwarnings("ignore:Most fp32", "ignore::DeprecationWarning")]

EIGHT_BITS = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]
FLOATS += [getattr(torch, f"float8_{name}") for name in EIGHT_BITS if hasattr(torch, f"float8_{name}")]


class Pair:
    """Both clients use the trainer's node, as an engine on the trainer's host does."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.publisher = nodes.publisher()
        self.subscriber = nodes.subscriber(self.publisher.invite, "trainer")

    def send(self, weights, publisher=None):
        return self.subscriber.wait((publisher or self.publisher).publish(weights), PATIENCE)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("live"))
    yield Pair(nodes)
    nodes.close()


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
    return request.param


def warnings_of(pair, weights, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair.send(weights, **options)
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_new_nonfinite_values_travel_exactly_with_one_warning(pair, place, dtype):
    state = {"fine": torch.ones(9), "w": torch.ones(4000).to(dtype), "ids": torch.full((9,), -1)}
    pair.send(state)
    pair.subscriber.apply(model := clone(state))

    def step(where, value):
        bits(state["w"])[where] = bits(torch.tensor(value, dtype=torch.float64).to(dtype))
        found = warnings_of(pair, state)
        pair.subscriber.apply(model)
        assert_same(model, state)
        return found

    assert step(0, torch.finfo(dtype).max) == []
    (warning,) = step(1, float("nan"))
    assert f"Version {pair.publisher.version} " in warning and "tensor 'w'." in warning
    assert step(2, 0.5) == step(slice(2, None), 0.3) == []  # a few changes beside the NaN, then nearly all
    assert len(step(slice(2, None), float("nan"))) == 1
    if torch.tensor(float("-inf")).to(dtype).to(torch.complex128).isinf():
        assert len(step(0, float("-inf"))) == 1


def test_a_constant_mask_is_warned_of_once_and_an_overflowing_cast_is_too(pair, place):
    state = {f"mask on {place}": torch.full((50, 50), float("-inf")).triu(1), "w": torch.ones(99)}
    casting = pair.nodes.publisher(dtype="float16")
    assert "'mask on" in warnings_of(pair, state, publisher=casting)[0]
    assert warnings_of(pair, state | {"w": torch.rand(99)}, publisher=casting) == []
    assert "'w'" in warnings_of(pair, state | {"w": torch.full((99,), 1e6)}, publisher=casting)[0]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_iterator_that_raises_halfway_leaves_no_trace_in_the_next_version(pair, place, error):
    run = Run()

    def failing():
        yield "embed", run.state()["embed"] * 2
        raise error

    version = pair.send(run.state())
    with pytest.raises(error):
        pair.publisher.publish(failing())
    assert pair.publisher.status()["reserved"] == pair.publisher.version == version
    assert pair.send(run.step()) == version + 1
    assert_same(pair.subscriber.state_dict(), run.state())


def test_a_follower_takes_each_new_table_and_a_model_that_no_longer_fits_is_left_alone(pair):
    changes = [
        (lambda state: state | {"new": torch.ones(2)}, "'new' is missing"),
        (lambda state: {"a": state["a"]}, "'b' is not expected"),
        (lambda state: state | {"a": state["a"][:-1]}, r"'a' is BF16 \[6, 4\], not BF16 \[5, 4\]"),
        (lambda state: state | {"a": state["a"].view(4, 6)}, r"'a' is BF16 \[6, 4\], not BF16 \[4, 6\]"),
        (lambda state: state | {"a": state["a"].view(torch.int16)}, "'a' is BF16 .*, not I16"),
    ]
    run = Run(shapes={"a": (6, 4), "b": (9,)})
    version = pair.send(before := run.state())
    with pair.nodes.subscriber(pair.publisher.invite) as follower:
        follower.wait(version, PATIENCE)
        follower.apply(model := clone(before))
        for change, message in changes:
            follower.wait(pair.send(changed := change(run.step(1e-3))), PATIENCE)
            assert_same(follower.state_dict(), changed)
            with pytest.raises(p2psync.MismatchError, match=message):
                follower.apply(model)
            assert_same(model, before)
        assert follower.wait(pair.send(run.state()), PATIENCE) == follower.apply(model)
        assert_same(model, run.state())


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_apply_that_is_cut_short_holds_no_lease_and_the_next_mends_it(pair, place, error, monkeypatch):
    run = Run()
    write_rows = bulk.write_rows
    write_back = device_backend.OpenWindow.write_back
    pair.send(run.state())
    pair.subscriber.apply(model := run.state())
    before = run.state()
    seen = model["embed"]._version
    pair.send(run.step())

    def first_segment_on_host(segments, steps, *others, **options):
        sums = write_rows(segments[:1], [rows[:1] for rows in steps], *others, **options)
        if len(segments):
            raise error
        return sums

    def first_segment_on_device(window, is_changed):
        window.content[SEGMENT_BYTES // 2 : SEGMENT_BYTES] = 0  # as if only a part had been written
        write_back(window, is_changed)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(bulk, "write_rows", first_segment_on_host)
        patch.setattr(device_backend.OpenWindow, "write_back", first_segment_on_device)
        with pytest.raises(error) as still_referenced:
            pair.subscriber.apply(model)
    assert not any(torch.equal(model["embed"], whole["embed"]) for whole in (before, run.state()))
    assert model["embed"]._version > seen
    assert pair.send(run.step()) == pair.subscriber.apply(model)
    assert_same(model, run.state())
    del still_referenced


def test_a_patch_that_is_interrupted_leaves_no_mixture(monkeypatch):
    run = Run()
    write_rows = bulk.write_rows
    state = run.state()
    new = run.step() | {"new": torch.ones(2)}

    def interrupted(segments, steps, *others, **options):
        write_rows(segments[:1], [rows[:1] for rows in steps], *others, **options)
        if len(segments) > 1:  # the added tensor, which is filled while the patch is planned, has one
            monkeypatch.undo()
            raise KeyboardInterrupt

    patch = p2psync.diff(state, new)
    monkeypatch.setattr(bulk, "write_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        p2psync.apply(state, patch)
    assert_same(state, new)


def test_models_at_different_paces_end_exact_whatever_else_writes_to_them(pair, place):
    run = Run(shapes={"embed": (40, 40), "layer.weight": (30, 30)})

    def tied(state):
        return state | {"head": state["embed"]}

    models = {1: tied(run.state()), 4: clone(tied(run.state())), 19: run.state()}
    for step in range(20):
        version = pair.send(tied(run.step(1e-5)))
        for pace, model in models.items():
            if step % pace == 0:
                lanes = bits(model["layer.weight"]).numpy()  # unseen by torch, and by a plain sum
                lanes[0, step] += 1
                lanes[1, step] -= 1
                assert pair.subscriber.apply(model) == version
                assert_same(model, tied(run.state()) if "head" in model else run.state())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("through", ["subscriber", "patch"])
def test_torch_sees_every_write(pair, place, through, mode):
    old = {name: torch.rand(30, 30) for name in ("trained", "strided", "inference", "tied", "unchanged")}
    old["twin"] = old["tied"]
    new = {name: tensor + torch.eye(30) for name, tensor in old.items()} | {"unchanged": old["unchanged"]}
    new["twin"] = new["tied"]
    model = {name: nn.Parameter(tensor) for name, tensor in clone(old).items()}
    model["strided"] = old["strided"].T.contiguous().T
    model["twin"].data = model["tied"].data
    with torch.inference_mode():
        model["inference"] = old["inference"].clone()  # torch keeps no count for these
    pair.send(old)
    pair.subscriber.apply(model)
    seen = {name: tensor._version for name, tensor in model.items() if name != "inference"}
    loss = model["trained"].square().sum()

    pair.send(new)
    with mode():
        pair.subscriber.apply(model) if through == "subscriber" else p2psync.apply(model, p2psync.diff(old, new))
    assert_same(model, new)
    assert {name for name in seen if model[name]._version > seen[name]} == {"trained", "strided", "tied", "twin"}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Holder(nn.Module):
    """Its own attribute has the name that DDP uses."""

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(3, 3)


def network():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)), Holder())
    model.config = SimpleNamespace(to_json_string=lambda: "{}")
    return model


def compiled(module):
    return torch.compile(module, backend="eager")


def with_wrapped_blocks(model, *wrappers):
    blocks = nn.Sequential(*(wrap(block) for wrap, block in zip(wrappers, model, strict=True)))
    blocks.config = model.config
    return blocks


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
        meeting = tmp_path_factory.mktemp("ddp") / "store"
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=0, world_size=1)
    yield nn.parallel.DistributedDataParallel
    torch.distributed.destroy_process_group()


WRAPPINGS = {
    "ddp": lambda model, ddp: ddp(model),
    "compiled ddp": lambda model, ddp: compiled(ddp(model)),
    "compiled blocks": lambda model, ddp: ddp(with_wrapped_blocks(model, compiled, compiled, compiled)),
    "checkpointed": lambda model, ddp: with_wrapped_blocks(
        model, checkpoint_wrapper, lambda block: compiled(checkpoint_wrapper(block)), checkpoint_wrapper
    ),
}
FORMS = {
    "module": lambda model: model,
    "state dict": lambda model: model.state_dict(),
    "lazy mapping": lambda model: UserDict(model.state_dict()),
    "parameters": lambda model: dict(model.named_parameters()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapped_models_publish_plain_names_and_are_filled(pair, ddp, wrapping, form):
    trainer = network()
    served = network()
    patched = network()
    patch = p2psync.diff(patched, trainer)
    given = [FORMS[form](WRAPPINGS[wrapping](model, ddp)) for model in (trainer, served, patched)]
    pair.send(given[0])
    pair.subscriber.apply(given[1])
    p2psync.apply(given[2], patch)
    for state in (pair.subscriber.state_dict(), served.state_dict(), patched.state_dict()):
        assert_same(state, trainer.state_dict())
    assert list(pair.subscriber.files()) == (["config.json"] if form == "module" else [])


def test_parallel_wrappers_inside_a_model_are_told_from_its_own_attribute(pair):
    trainer = network()
    parallel = nn.DataParallel
    pair.send(with_wrapped_blocks(trainer, parallel, lambda block: compiled(parallel(parallel(block))), parallel))
    assert_same(pair.subscriber.state_dict(), trainer.state_dict())


def test_a_model_that_is_all_under_its_own_module_attribute_stays_right(pair):
    trainer = Holder()
    for weights in (trainer, nn.DataParallel(trainer)):
        pair.send(weights)
        assert_same(pair.subscriber.state_dict(), trainer.state_dict())
    for weights in (trainer, trainer.state_dict(), nn.DataParallel(trainer).state_dict()):
        pair.send(weights)
        for form in (*FORMS.values(), nn.DataParallel):
            pair.subscriber.apply(form(model := Holder()))
            assert_same(model.state_dict(), trainer.state_dict())


def test_a_stream_from_a_wrapped_model_fills_a_plain_one(pair, ddp):
    trainer = network()
    model = network()
    pair.send(WRAPPINGS["compiled blocks"](trainer, ddp).named_parameters())
    pair.subscriber.apply(model)
    assert_same(model.state_dict(), trainer.state_dict())


def test_names_that_only_a_wrapper_tells_apart_are_refused(pair):
    with pytest.raises(p2psync.UsageError, match=r"'a\.w' was given twice"):
        pair.publisher.publish({"a.w": torch.ones(1), "a._orig_mod.w": torch.zeros(1)})
