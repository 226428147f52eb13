"""What keeps the Dockerfile from changing the packages that its base image relies on."""

import os
import subprocess
import sys
from pathlib import Path

import packaging

SCRIPT = Path(__file__).parents[2] / "scripts" / "installed_constraints.py"


def test_torch_and_the_requirements_that_hold_are_kept(tmp_path):
    installed = {
        "engine 1.0": ["numba==0.65.0", "absent>=1", "protobuf<5; extra == 'old'", "protobuf>=5.29", "not a (name"],
        "torch 2.14.0+cu130": ["nccl==2.28"],  # the image chose a newer one
        "nccl 2.30": [],
        "numba 0.65.0": [],
        "protobuf 7.1": [],
    }
    for package, requirements in installed.items():
        name, version = package.split()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requirements)]
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info" / "METADATA").write_text("\n".join(lines))
    (tmp_path / "packaging").symlink_to(Path(packaging.__file__).parent)
    printed = subprocess.check_output(
        [sys.executable, "-S", SCRIPT], env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True
    )
    assert printed.split() == ["numba==0.65.0", "protobuf>=5.29", "torch==2.14.0+cu130"]
