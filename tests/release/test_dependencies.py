"""pyproject.toml names what the package imports, and nothing else."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
MODULES = {"pyyaml": "yaml"}  # where a package is imported under another name


def modules_of(requirements):
    names = {Requirement(line).name.replace("-", "_") for line in requirements}
    return {MODULES.get(name, name) for name in names}


def imported():
    names = set()
    for path in CHECKOUT.glob("p2psync/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"p2psync"}


def test_the_dependencies_are_what_is_imported():
    required = modules_of(PROJECT["dependencies"])
    used = imported()
    optional = modules_of(line for extra in PROJECT["optional-dependencies"].values() for line in extra)
    assert used - required - optional == set()
    assert required - used == {"protobuf"}  # only there to correct libp2p's bound
