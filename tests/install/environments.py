"""Virtual environments that hold p2psync as a user would have it, and see nothing of the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PYTHONS = [line.split()[-1] for line in PROJECT["classifiers"] if "Python :: 3." in line]
# Those that share an environment. vLLM, SGLang and verl each need their own.
EXTRAS = ["demo", "gateway", "http", "peft", "quantize", "s3", "serve", "trl"]
KEPT_IN = Path(os.environ.get("INSTALL_ENVS", CHECKOUT / "build" / "install-envs")).absolute()
UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
# uv writes no bytecode, so Python must be free to: otherwise each process compiles torch and libp2p anew.
_DROPPED = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
_VARIABLES = {name: value for name, value in os.environ.items() if name not in _DROPPED}


def start(*command, cwd):
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=_VARIABLES, stdout=subprocess.DEVNULL)


def attempt(*command, cwd=None, **variables):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=_VARIABLES | variables, capture_output=True, text=True)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def uv(*arguments, **options):
    return run(UV, *arguments, **options)


def lower_bounds(requirements):
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, requirements)
        for clause in requirement.specifier
        if clause.operator in (">=", "==")
    }


def find_python(version):
    """uv looks on the PATH, and downloads what it does not find. It cannot see the inactive versions of pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    return next(pyenv.glob(f"versions/{version}.*/bin/python"), version)


class Environment:
    def __init__(self, name, python):
        self.folder = KEPT_IN / name
        self.python = self.folder / "bin" / "python"
        self.p2psync = self.folder / "bin" / "p2psync"
        if not self.python.exists():
            uv("venv", "--seed", "--python", find_python(python), self.folder)

    def install(self, package, resolution, extras=(), tools=()):
        """Leaves exactly what a new environment would get. Naming pyproject.toml makes its dependencies direct."""
        uv(
            *("pip", "install", "--python", self.python, "--exact", "--upgrade", "--reinstall-package", "p2psync"),
            *("--resolution", resolution, "--requirements", CHECKOUT / "pyproject.toml"),
            *(f"--extra={extra}" for extra in extras),
            *(package, *tools),
        )

    def versions(self):
        pins = (line.split("==") for line in uv("pip", "list", "--python", self.python, "--format", "freeze").split())
        return {canonicalize_name(name): Version(Version(version).public) for name, version in pins}
