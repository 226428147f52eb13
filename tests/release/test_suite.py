"""The test suite itself: CI cannot skip a test unseen, and a make target runs each one."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.manual import ROOT

SKIPS = {
    "marked": "@pytest.mark.skipif(True, reason='no weed')\ndef test_it(): pass",
    "in a fixture": "@pytest.fixture\ndef tool(): pytest.skip('no weed')\ndef test_it(tool): pass",
    "in the test": "def test_it(): pytest.skip('no weed')",
    "on import": "pytest.skip('no weed', allow_module_level=True)",
}


def run_pytest(folder, source, *flags):
    (folder / "test_sample.py").write_text(f"import pytest\n{source}\ndef test_other(): pass\n")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "tests.support.no_skips"]
    plain = os.environ | {"PYTEST_ADDOPTS": ""}  # CI sets --no-skips there
    return subprocess.run(
        [*command, "--rootdir", folder, folder, *flags], cwd=ROOT, env=plain, capture_output=True, text=True
    )


@pytest.mark.parametrize("source", SKIPS.values(), ids=SKIPS)
def test_a_skip_fails_in_ci_and_says_why(tmp_path, source):
    finished = run_pytest(tmp_path, source, "--no-skips")
    assert finished.returncode != 0
    assert "--no-skips forbids this: Skipped: no weed" in finished.stdout


def test_a_test_may_skip_outside_ci_or_for_a_gpu(tmp_path):
    assert run_pytest(tmp_path, SKIPS["marked"]).returncode == 0
    assert run_pytest(tmp_path, "@pytest.mark.gpu\n" + SKIPS["marked"], "--no-skips").returncode == 0


def test_a_make_target_selects_each_marker_that_the_quick_tests_leave_out():
    options = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]
    left_out = set(re.findall(r"not (\w+)", options["addopts"]))
    # `python -m tests.gpu` selects the marker of its own name.
    assert left_out == set(re.findall(r"(?:pytest -m |python -m tests\.(?=gpu))(\w+)", (ROOT / "Makefile").read_text()))


def test_each_test_that_needs_a_gpu_is_where_its_make_target_looks():
    marked = {path for path in ROOT.glob("tests/**/*.py") if re.search(r"mark\.gpu\b", path.read_text())}
    assert {path.parent for path in marked - {Path(__file__)}} == {ROOT / "tests" / "gpu"}


def test_a_make_target_names_each_file_that_needs_an_engine():
    patterns = re.findall(r"pytest -m engines (\S+)", (ROOT / "Makefile").read_text())
    named = {path for pattern in patterns for path in ROOT.glob(pattern)}
    marked = {path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.engines\b", path.read_text())}
    assert marked and marked <= named
