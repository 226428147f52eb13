"""Runs the tests of the device path on a GPU. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from simulations.bench.rehearsal import why_no_gpu

ROOT = Path(__file__).resolve().parents[2]


def run_file(path, marker, flags):
    """Each file gets a process, since one CUDA error spoils all later calls, and a folder, since some fill many GB."""
    search_path = [str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, search_path)),  # the tests start commands in other folders
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else the host has installed
        "HF_HUB_OFFLINE": "1",
    }
    with TemporaryDirectory(prefix="p2psync-gpu-") as folder:
        options = ["-p", "pytest_timeout", "-m", marker, "-q", "--tb=short", f"--basetemp={folder}/tests"]
        command = [sys.executable, "-m", "pytest", path, *options, *flags]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rehearse", action="store_true", help="run the same tests on the CPU, at a small size")
    arguments, flags = parser.parse_known_args()
    if not arguments.rehearse and (reason := why_no_gpu()):
        print(reason)
        return 0
    marker = "integrations" if arguments.rehearse else "gpu"
    verdicts = []
    summary = []
    for path in sorted(ROOT.glob("tests/gpu/test_*.py")):
        print(f"\n{path.name}", flush=True)
        start = time.monotonic()
        status = run_file(path, marker, flags)
        if status != pytest.ExitCode.NO_TESTS_COLLECTED:
            verdicts.append("passed" if status == pytest.ExitCode.OK else "FAILED")
            summary.append(f"{verdicts[-1]} in {time.monotonic() - start:3.0f} s: {path.name}")
    print("", *summary or ["No test was selected."], sep="\n")
    return 0 if set(verdicts) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
