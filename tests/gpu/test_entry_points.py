"""`make test-gpu` and `make bench-gpu`, as plain commands."""

import os
import subprocess
import sys

import pytest

from tests.support.manual import ROOT

pytestmark = pytest.mark.integrations


def run_module(*words, **variables):
    command = [sys.executable, "-m", *words]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize("module", ["tests.gpu", "simulations.bench.gpu"])
def test_without_a_gpu_a_command_says_so_and_runs_nothing(module):
    (line,) = run_module(module, CUDA_VISIBLE_DEVICES="").splitlines()
    assert "nothing was run" in line


def test_the_benchmark_rehearses():
    printed = run_module("simulations.bench.gpu", "--rehearse", "--model-gb", "0.01", "--tensors", "3", "--steps", "1")
    assert "10 MB of synthetic bf16 in 3 tensors" in printed
    assert printed.count("| met |") + printed.count("| missed |") == 3
    assert "exact at every step" in printed
