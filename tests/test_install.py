"""The package as users get it, and the demo on its real model. `make test-slow` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
SUCCESS = "Every node was identical to the trainer"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_tiny_demo(tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{CHECKOUT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs, pins = tmp_path / "venv" / "bin", CHECKOUT / "requirements-dev.txt"
    subprocess.run([programs / "pip", "install", "--quiet", "--constraint", pins, package], check=True)
    assert SUCCESS in subprocess.check_output([programs / "p2psync", "demo", "--tiny"], cwd=tmp_path, text=True)
    assert "home-links" in subprocess.check_output(
        [programs / "p2psync", "simulate", "--list"], cwd=tmp_path, text=True
    )


def test_the_demo_on_the_real_model(tmp_path):
    assert SUCCESS in subprocess.check_output([sys.executable, "-m", "p2psync", "demo"], cwd=tmp_path, text=True)
