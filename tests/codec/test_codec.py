"""`diff` and `apply` on every dtype, and what they do with bad input."""

import io

import numpy as np
import pytest
import torch
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

import p2psync
from p2psync.codec import dense, sparse
from p2psync.codec.changes import find_change
from p2psync.codec.checksum import MODULUS, checksum
from p2psync.codec.dtypes import BITS, layout_of
from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.codec.patchfile import MAGIC, PatchReader
from p2psync.codec.table import Entry, Table
from p2psync.tensors.tensor_source import TensorSource
from tests.support.weights import ALL_DTYPES, Run, TiedModel, assert_same, bits, clone, random_bits

SHAPES = st.sampled_from([(1,), (63,), (64,), (65,), (0,), (3, 0, 2), (5, 7, 3), (16384,), (129, 131), (700, 801)])
SHARES = st.sampled_from([0.0, 0.0005, 0.01, 0.2, 0.7, 1.0])
SEEDS = st.integers(0, 2**32)


def round_trip(old, new, threads=1):
    state = clone(old)
    patch = p2psync.diff(old, new, threads)
    p2psync.apply(state, patch, threads)
    assert_same(state, new)
    return patch


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@settings(max_examples=25)
@given(shape=SHAPES, share=SHARES, seed=SEEDS, by_steps=st.booleans(), threads=st.sampled_from([1, 3]))
def test_any_bits_round_trip(dtype, shape, share, seed, by_steps, threads):
    generator = torch.Generator().manual_seed(seed)
    old = random_bits(shape, dtype, generator)
    other = bits(random_bits(shape, dtype, generator))
    if by_steps and dtype is not torch.bool:
        other = bits(old) + other % 7 - 3
    new = torch.where(torch.rand(shape, generator=generator) < share, other, bits(old)).view(dtype)
    round_trip({"w": old}, {"w": new}, threads)


@pytest.mark.parametrize("dtype", BITS)
@settings(max_examples=25)
@given(lanes=st.integers(1, 40_000), share=SHARES, seed=SEEDS, values=st.sampled_from([2, 256]))
def test_both_codecs_round_trip_whichever_is_smaller(dtype, lanes, share, seed, values):
    layout = layout_of(dtype)
    random = np.random.default_rng(seed)
    old = (random.integers(values, size=lanes * layout.width) * (255 // (values - 1))).astype(np.uint8)
    new = np.where(random.random(len(old)) < share, random.integers(256, size=len(old)), old).astype(np.uint8)
    for is_fast in (False, True):
        change, decoded = sparse.decode(
            old, sparse.encode(old, *find_change(old, new, layout), layout, is_fast), layout
        )
        assert np.array_equal(decoded, new)
        assert np.array_equal(change.applied_to(old), new)
    assert np.array_equal(dense.decode(dense.encode(new, layout), len(new)), new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_changes_that_floats_cannot_see_travel(dtype):
    old = torch.tensor([0.0, float("nan"), float("inf"), 1.0] * 100, dtype=dtype)
    new = old.clone()
    new[0] = -0.0
    bits(new)[1] += 1
    round_trip(
        {"w": old, "scalar": torch.tensor(1.0, dtype=dtype)}, {"w": new, "scalar": torch.tensor(-0.0, dtype=dtype)}
    )


def test_a_training_step_costs_under_a_byte_for_each_change():
    run = Run(shapes={"w": (2000, 2000)})
    old = run.state()
    new = run.step()
    changed = int((bits(old["w"]) != bits(new["w"])).sum())
    assert 0.005 < changed / old["w"].numel() < 0.02
    assert len(round_trip(old, new)) < changed


def test_a_snapshot_is_under_seven_tenths_of_the_weights():
    state = Run().state()
    assert len(round_trip({}, state)) < 0.7 * sum(tensor.nbytes for tensor in state.values())


@pytest.mark.parametrize("share", [0.001, 0.03, 0.5, 1.0])
@pytest.mark.parametrize("kind", ["trained", "noise", "zeros", "pruned", "few values", "repeated row", "counter"])
def test_no_patch_is_larger_than_the_snapshot(kind, share):
    generator = torch.Generator().manual_seed(0)
    shape = (600, 1000)
    trained = torch.randn(shape, generator=generator).bfloat16()
    new = {
        "trained": trained,
        "noise": random_bits(shape, torch.bfloat16, generator),
        "zeros": torch.zeros_like(trained),
        "pruned": trained * (trained > 2.5),
        "few values": trained.sign(),
        "repeated row": trained[0, :200].repeat(600, 5),
        "counter": torch.arange(600_000).view(shape) % 100,
    }[kind]
    other = bits(random_bits(shape, new.dtype, generator))
    old = torch.where(torch.rand(shape, generator=generator) < share, other, bits(new)).view(new.dtype)
    assert len(round_trip({"w": old}, {"w": new})) <= 1.01 * len(p2psync.diff({}, {"w": new}))


def test_the_result_does_not_depend_on_threads_or_on_the_order_of_names():
    run = Run()
    old = run.state()
    new = run.step()
    assert p2psync.diff(old, new) == p2psync.diff(old, dict(reversed(new.items())), threads=4)


def test_tensors_may_be_added_removed_resized_and_retyped():
    kept = torch.randn(50)
    old = {"kept": kept, "gone": torch.ones(3), "grown": torch.ones(3), "retyped": torch.ones(4)}
    new = {"kept": kept, "grown": torch.ones(9), "retyped": torch.ones(4).half(), "../a b/é\n\x1b": torch.zeros(2)}
    round_trip(old, new)


def test_apply_writes_in_place_even_to_strided_tensors_and_tells_torch():
    run = Run(shapes={"plain": (300, 301), "strided": (300, 301)})
    old = run.state()
    new = run.step()
    state = {"plain": old["plain"].clone(), "strided": old["strided"].T.contiguous().T}
    before = {name: (tensor.data_ptr(), tensor._version) for name, tensor in state.items()}
    p2psync.apply(state, p2psync.diff(state, new))
    assert_same(state, new)
    assert all(state[name].data_ptr() == at and state[name]._version > seen for name, (at, seen) in before.items())


@pytest.mark.parametrize("target", ["tied", "untied", "stored name only", "other name only"])
def test_tied_weights_travel_once(target):
    model = TiedModel()
    old = clone(model.state_dict())
    receiver = TiedModel(tied=target == "tied")
    receiver.load_state_dict(old)
    tied_old = old | {"head.weight": old["embed.weight"]}
    model.train_step()
    patch = p2psync.diff(tied_old, model)
    state = receiver.state_dict()
    expected = model.state_dict()
    reader = PatchReader(io.BytesIO(patch))
    framed = {reader.table.segments[frame.segment].entry.name for frame in reader.frames()}
    assert framed & {"embed.weight", "head.weight"} == {"embed.weight"}
    if left_out := {"stored name only": "head.weight", "other name only": "embed.weight"}.get(target):
        del state[left_out], expected[left_out]
    p2psync.apply(state, patch)
    assert_same(state, expected)


def test_a_patch_that_parts_tied_tensors_is_refused():
    shared = torch.zeros(100)
    patch = p2psync.diff({"a": shared, "b": shared}, {"a": torch.ones(100), "b": torch.zeros(100)})
    with pytest.raises(p2psync.MismatchError, match="tied here"):
        p2psync.apply({"a": shared, "b": shared}, patch)
    assert not shared.any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: bits(state["layer.weight"])[-1, -1].add_(1), "'layer.weight' is not as it was"),
        (lambda state: state["frozen"].add_(1), "something that it leaves unchanged"),
        (lambda state: state.pop("embed"), "'embed' is missing"),
        (lambda state: state.update(extra=torch.ones(1)), "'extra' is not expected"),
        (lambda state: state.update(frozen=torch.zeros(6)), r"'frozen' is F32 \[6\], not F32 \[5\]"),
        (lambda state: state.update(embed=state["embed"].float()), "'embed' is F32"),
    ],
)
def test_a_patch_for_other_weights_changes_nothing(spoil, message):
    run = Run()
    frozen = {"frozen": torch.zeros(5)}
    state = run.state() | frozen
    patch = p2psync.diff(state, run.step() | frozen)
    spoil(state)
    before = clone(state)
    with pytest.raises(p2psync.MismatchError, match=message):
        p2psync.apply(state, patch, threads=2)
    assert_same(state, before)


@settings(max_examples=300)
@given(place=st.floats(0, 0.999), flip=st.integers(0, 255), mend_checksum=st.booleans())
def test_a_damaged_patch_is_refused_or_still_exact(place, flip, mend_checksum):
    run = Run(shapes={"w": (100, 100), "v": (50,)})
    old = run.state()
    new = run.step(1e-5) | {"added": torch.ones(99)}
    patch = bytearray(p2psync.diff(old, new))
    at = int(place * len(patch))
    patch[at:] = bytes([patch[at] ^ flip]) + patch[at + 1 :] if flip else b""
    if mend_checksum:  # so that the damage reaches the parsers behind it
        patch[-32:] = blake3(patch[:-32]).digest()
    state = clone(old)
    try:
        p2psync.apply(state, bytes(patch))
    except p2psync.Error:
        assert_same(state, old)
    else:
        assert mend_checksum
        assert_same(state, new)


@pytest.mark.parametrize(
    ("patch", "message"), [(b"", "not a p2psync patch"), (b"PK" * 99, "not a"), (MAGIC + b"\x09" * 99, "upgrade")]
)
def test_other_files_are_named_as_such(patch, message):
    with pytest.raises(p2psync.FormatError, match=message):
        p2psync.apply({}, patch)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([1], "not list"),
        ({"w": 1.5}, "'w' is a float"),
        ({1: torch.ones(1)}, "must be strings"),
        ({"w": torch.ones(1, device="meta")}, "meta device"),
        ({"w": torch.ones(2).to_sparse()}, "sparse"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        ({"\ud800": torch.ones(1)}, "not valid Unicode"),
    ],
)
def test_what_cannot_travel_is_named(state, message):
    with pytest.raises(p2psync.Error, match=message):
        p2psync.diff({}, state)


def test_segments_address_more_than_four_billion_elements():
    table = Table([Entry("huge", "BF16", (3, 1 << 31))])
    last = table.segments[-1]
    assert (last.start + last.size, len(table.segments)) == (3 << 32, (3 << 32) // SEGMENT_BYTES)
    data = np.ones(4096, np.uint8)
    assert checksum(data, last.start) != checksum(data, last.start % (1 << 32))


def test_segments_are_the_same_by_index_and_in_order():
    sizes = {"a": 0, "b": 2 * SEGMENT_BYTES + 1, "c": 0, "d": 5, "e": SEGMENT_BYTES}
    segments = Table(Entry(name, "U8", (size,)) for name, size in sizes.items()).segments
    whole = SEGMENT_BYTES
    expected = [("b", 0, whole, 0), ("b", whole, whole, whole), ("b", 2 * whole, 1, 2 * whole)]
    expected += [("d", 0, 5, 2 * whole + 64), ("e", 0, whole, 2 * whole + 128)]
    assert [(each.entry.name, *each[1:4]) for each in segments] == expected
    assert [segments[index] for index in np.arange(5)] == segments[:] == list(segments)
    with pytest.raises(IndexError):
        segments[5]


def test_side_files_cannot_collide_by_case():
    with pytest.raises(p2psync.FormatError, match="ignores case"):
        Table([Entry("config.json", "FILE", (1,)), Entry("Config.json", "FILE", (1,))])


def test_a_table_that_no_reader_would_take_is_not_written():
    with pytest.raises(p2psync.FormatError, match="more than 4,096 characters"):
        p2psync.diff({}, {"w" * 4097: torch.ones(1)})


@pytest.mark.parametrize(
    "name",
    [
        *("../x", "..", "/tmp/x", "a/b", "a\\b", "C:x", "a\0b", ".hidden", "-rf", "", "a\n", "a" * 201),
        *("model.safetensors", "Model.SafeTensors", "model.safetensors.index.json", "pytorch_model.bin"),
    ],
)
def test_a_side_file_cannot_name_a_path(name):
    with pytest.raises(p2psync.FormatError, match="plain file name"):
        Table([Entry(name, "FILE", (1,))])


def test_checksums_add_up_and_see_changes_that_cancel_in_a_plain_sum():
    data = np.random.default_rng(0).integers(1, 255, 3 * 4096 + 2, np.uint8)
    assert checksum(data, 0) == (checksum(data[:4096], 0) + checksum(data[4096:], 4096)) % MODULUS
    sums = {checksum(data, 0)}
    for distance in (2, 4, 8, 4096, 8192):
        moved = data.copy()
        moved[0], moved[distance] = moved[0] + 1, moved[distance] - 1
        sums.add(checksum(moved, 0))
    assert len(sums) == 6


def test_only_unrelated_weights_skip_the_sparse_codec():
    old, other = (torch.randn(100_000, generator=torch.Generator().manual_seed(seed)).bfloat16() for seed in (0, 1))
    layout = TensorSource({"w": old}).table.segments[0].layout
    before, stepped, replaced = (TensorSource({"w": it}).read(0) for it in (old, old + 0.1 * other, other))
    assert not sparse.are_unrelated(layout.read(before), layout.read(stepped))
    assert sparse.are_unrelated(layout.read(before), layout.read(replaced))
    assert len(sparse.encode(before, *find_change(before, replaced, layout), layout)) > len(
        dense.encode(replaced, layout)
    )
