"""The demo on its real model, which it downloads. `make test-slow` runs this."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_the_demo_on_the_real_model(tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "p2psync", "demo"], cwd=tmp_path, text=True)
    assert "Every node was identical to the trainer" in printed
