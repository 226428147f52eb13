"""The manual's links lead somewhere, and its commands and code are valid. tests/network/test_manual.py runs them."""

import ast
import re

import pytest
from typer.main import get_command

import p2psync
from p2psync.cli.main import app
from tests.support.manual import PAGES, ROOT, blocks, p2psync_words, prose, shell_lines

CLI = get_command(app)


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(path.relative_to(ROOT)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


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
    found = [code for page in PAGES for code in blocks(page, "python") if not code.startswith("p2psync.Publisher(home")]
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
