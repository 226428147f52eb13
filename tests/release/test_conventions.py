"""The rules of CONTRIBUTING.md that neither ruff nor import-linter can check."""

import ast
from collections import defaultdict

from tests.support.manual import ROOT

PACKAGE = ROOT / "p2psync"
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in (PACKAGE, ROOT / "simulations")
    for path in sorted(folder.rglob("*.py"))
}


def find(kind, under="."):
    """Yield each syntax node of a kind, with its place as `file:line`."""
    for path, tree in SOURCES.items():
        if path.is_relative_to(under):
            yield from ((f"{path}:{node.lineno}", node) for node in ast.walk(tree) if isinstance(node, kind))


def is_parallel(assignment):
    """Unpacking one value is fine, and so is a swap, which needs both sides at once."""
    if len(assignment.targets) > 1:
        return True
    target = assignment.targets[0]
    if not isinstance(target, ast.Tuple) or not isinstance(assignment.value, ast.Tuple):
        return False
    return sorted(map(ast.unparse, target.elts)) != sorted(map(ast.unparse, assignment.value.elts))


def test_a_line_makes_one_assignment():
    assert [place for place, node in find(ast.Assign) if is_parallel(node)] == []


def test_each_class_says_what_it_is():
    assert [f"{place} {node.name}" for place, node in find(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_each_module_says_what_it_holds():
    assert [str(path) for path, tree in SOURCES.items() if not ast.get_docstring(tree)] == []


def test_each_package_says_what_it_may_import():
    packages = [path for path in SOURCES if path.name == "__init__.py" and path.parent.parent.is_relative_to("p2psync")]
    assert packages
    assert [str(path) for path in packages if "import" not in (ast.get_docstring(SOURCES[path]) or "")] == []


def test_no_two_classes_have_one_name():
    places = defaultdict(list)
    for place, node in find(ast.ClassDef, under="p2psync"):
        places[node.name.lstrip("_")].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_each_package_has_a_folder_of_tests():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages - {path.name for path in (ROOT / "tests").iterdir()} == set()
