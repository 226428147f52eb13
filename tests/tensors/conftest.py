import pytest

from p2psync.tensors import device
from tests.support.device_weights import SLAB_BYTES


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(device, "SLAB_BYTES", SLAB_BYTES)


@pytest.fixture
def on_device(monkeypatch, small_slabs):
    """Makes every tensor take the device path."""
    monkeypatch.setattr(device, "is_on_device", lambda tensor: True)
