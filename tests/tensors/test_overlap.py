"""`apply` and tensors that share memory through strided views."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import p2psync
from p2psync.tensors import overlap
from tests.support.processes import PATIENCE

OVERLAPPING = {
    "transposed": lambda buffer: (buffer[:, :4], buffer[:, :4].T),
    "one column in common": lambda buffer: (buffer[:, :4], buffer[:, 3:7]),
    "solid and strided": lambda buffer: (buffer[:2].view(4, 4), buffer[:, 4:]),
    "windows of one tensor": lambda buffer: (buffer.view(-1)[:7].unfold(0, 4, 1), torch.zeros(4, 4)),
    "expanded": lambda buffer: (buffer[0, :4].expand(4, 4), torch.zeros(4, 4)),
}
DISJOINT = {
    "columns of a fused weight": lambda buffer: (buffer[:, :4], buffer[:, 4:]),
    "interleaved": lambda buffer: (buffer[:, ::2], buffer[:, 1::2].T),
    "woven strides": lambda buffer: (buffer.as_strided((4, 4), (4, 5)), torch.zeros(4, 4)),
}
VERSION = {"a": torch.arange(1.0, 17).view(4, 4), "b": -torch.arange(1.0, 17).view(4, 4)}


def test_both_applies_refuse_overlap_and_fill_disjoint_views(nodes):
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(VERSION), PATIENCE)
    patch = p2psync.diff({name: torch.zeros(4, 4) for name in VERSION}, VERSION)
    for apply in (subscriber.apply, lambda state: p2psync.apply(state, patch)):
        for views in OVERLAPPING.values():
            buffer = torch.zeros(4, 8)
            state = dict(zip(VERSION, views(buffer), strict=True))
            with pytest.raises(p2psync.UsageError, match=r"overlap in memory.*clone"):
                apply(state)
            assert not buffer.any() and not state["b"].any()
        for kind, views in DISJOINT.items():
            state = dict(zip(VERSION, views(torch.zeros(4, 8)), strict=True))
            apply(state)
            assert all(torch.equal(state[name], VERSION[name]) for name in VERSION), kind


LAYOUTS = st.tuples(
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]),
    st.integers(0, 12),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3),
)


def view_and_bytes(buffer, dtype, offset, axes):
    """The view, and the place in the buffer of each byte of each element."""
    sizes = [size for size, _ in axes]
    strides = [stride for _, stride in axes]
    elements = [offset + sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, sizes))]
    places = [element * dtype.itemsize + byte for element in elements for byte in range(dtype.itemsize)]
    return buffer.view(dtype).as_strided(sizes, strides, offset), places


@settings(max_examples=400)
@given(st.lists(LAYOUTS, min_size=2, max_size=3))
def test_overlap_is_what_a_count_of_bytes_finds(layouts):
    buffer = torch.zeros(512, dtype=torch.uint8)
    views, places = zip(*(view_and_bytes(buffer, *layout) for layout in layouts), strict=True)
    for view, own in zip(views, places, strict=True):
        assert overlap.overlaps_itself(view) == (len(set(own)) < len(own))
    do_overlap = any(set(one) & set(other) for one, other in itertools.combinations(places, 2))
    assert (overlap.overlapping_pair(dict(zip("abc", views, strict=False))) is not None) == do_overlap
