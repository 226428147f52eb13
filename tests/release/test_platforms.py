"""Windows, simulated: its name, and none of the modules that only Unix has."""

import subprocess
import sys

import pytest

from p2psync.platforms import WINDOWS_ADVICE

AS_WINDOWS = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, pwd=None, resource=None); "


def on_windows(program):
    return subprocess.run([sys.executable, "-c", AS_WINDOWS + program], capture_output=True, text=True)


def test_the_command_prints_one_line_that_points_to_wsl():
    result = on_windows("from p2psync.__main__ import main; main()")
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"error: {WINDOWS_ADVICE}\n")
    assert "WSL" in result.stderr


@pytest.mark.parametrize(
    "program",
    ["import p2psync; p2psync.Publisher", "from p2psync import diff", "import p2psync.integrations.trl"],
)
def test_the_library_points_to_wsl_on_first_use(program):
    assert on_windows(program).stderr.splitlines()[-1] == f"p2psync.errors.Error: {WINDOWS_ADVICE}"
