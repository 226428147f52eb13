"""The kernels as other machines get them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.faults
def test_a_read_only_install_on_a_plain_cpu_with_bounds_checks(tmp_path):
    """One run for all three, because each needs the kernels compiled afresh."""
    for folder in ("p2psync", "tests"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "p2psync" / "codec" / "__pycache__"
    blocked.touch()  # a file where the folder should be stops even root from writing
    settings = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
    settings |= {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1"}
    program = [sys.executable, "-m", "tests.fuzz.sample"]
    result = subprocess.run(program, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == str(tmp_path / "p2psync")
    assert not list(tmp_path.rglob("sparse.*.nbi"))


def test_kernels_come_from_the_cache():
    program = (
        "from p2psync.codec import sparse, warmup; warmup.warm_up(); stats = sparse.decode_lanes.stats\n"
        "print(sum(stats.cache_hits.values()), sum(stats.cache_misses.values()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2", "0"]
