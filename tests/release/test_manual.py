"""The manual's links and paths exist, and its commands and code are valid. tests/network/test_manual.py runs them."""

import ast
import re

import pytest
from typer.main import get_command

import p2psync
from p2psync.cli.main import app
from tests.support.manual import PAGES, ROOT, blocks, p2psync_words, prose, shell_lines

CLI = get_command(app)

PACKAGE = ROOT / "p2psync"
PACKAGES = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
FOLDERS = ["p2psync", "tests", "simulations", "scripts", "examples", "docs", *PACKAGES]
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*[\w/*]")
MODULE = re.compile(r"(?<![\w./-])(?:p2psync(?:\.\w+){2,}|(?:tests|simulations)(?:\.\w+)+)")
METRIC_OR_TOPIC = re.compile(r"p2psync/\w+/?")


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(path.relative_to(ROOT)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_path(name):
    """Whether it exists, in the repository or in the package. It may be a glob."""
    return any(any(folder.glob(name.removesuffix("__pycache__"))) for folder in (ROOT, PACKAGE))


def is_module(name):
    """Whether it is a module, or a name in the source of one. Nothing is imported, since an extra may be missing."""
    path = ROOT.joinpath(*name.split("."))
    if path.is_dir() or path.with_suffix(".py").is_file():
        return True
    sources = [path.parent / "__init__.py", path.parent.with_suffix(".py")]
    return any(source.is_file() and re.search(rf"\b{path.name}\b", source.read_text()) for source in sources)


def missing_names(text):
    """The paths and modules that the text names, and that do not exist. Links' targets have their own test."""
    text = re.sub(r"\]\([^)\s]+\)", "]", text)
    paths = [name for name in PATH.findall(text) if not METRIC_OR_TOPIC.fullmatch(name)]
    missing_paths = [name for name in paths if not is_path(name)]
    missing_modules = [name for name in MODULE.findall(text) if not is_module(name)]
    return missing_paths + missing_modules


def commands(group=CLI, names=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*names, name))
        else:
            yield " ".join((*names, name)), command


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])  # which may name what has gone
def test_named_paths_and_modules_exist(page):
    assert missing_names((ROOT / page).read_text()) == []


@pytest.mark.parametrize(
    "name", ["tests/test_gone.py", "p2psync/cli/gone.py", "node/gone", "p2psync.integrations.gone", "tests.gone"]
)
def test_a_name_that_does_not_exist_is_noticed(name):
    assert missing_names(f"Read `{name}`, tests/conftest.py and p2psync.integrations.peft.publish.") == [name]


def test_every_page_can_be_reached_from_the_readme():
    reached = set()
    ahead = [ROOT / "README.md"]
    while ahead:
        if (path := ahead.pop().resolve()) not in reached and path.is_file():
            reached.add(path)
            ahead += [path.parent / name for name in re.findall(r"\]\(([^)#:]+\.md)", path.read_text())]
    assert {ROOT.resolve() / page for page in PAGES} - reached == set()


def test_commands_are_accepted_by_the_parser(monkeypatch):
    monkeypatch.setattr("p2psync.cli.settings.config_file.read_config", lambda path: {})  # parsing reads --config
    lines = [words for page in PAGES for line in shell_lines(page) if (words := p2psync_words(line))]
    assert len(lines) > 30
    for words in lines:
        command = CLI
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)  # raises for an unknown flag, or a value of the wrong kind


def test_python_blocks_compile():
    signatures = "p2psync.Publisher(home", "p2psync.Subscriber(invite, home"
    found = [code for page in PAGES for code in blocks(page, "python") if not code.startswith(signatures)]
    assert len(found) > 10
    for code in found:
        ast.parse(code)


def test_the_reference_has_every_command_flag_and_name():
    reference = prose("docs/commands.md")
    settings = prose("docs/settings.md")
    missing = [name for name, _ in commands() if f"`{name}" not in reference]
    for name, command in commands():
        text = reference + settings + (prose("docs/simulation.md") if name == "simulate" else "")
        flags = [flag for flag in command.params if flag.opts[0].startswith("-")]
        missing += [
            f"{name} {flag.opts[0]}"
            for flag in flags
            if not any(re.search(rf"{word}\b", text) for word in flag.opts) and f"`{flag.name}`" not in settings
        ]
    python = prose("docs/python.md") + prose("docs/integrations/rollouts.md")
    assert missing + [name for name in p2psync.__all__ if f"`{name}`" not in python] == []
