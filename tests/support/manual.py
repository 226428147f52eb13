"""The manual's pages, and the code blocks in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "node/*.md", "protocol/*.md")
    for path in ROOT.glob(pattern)
)

_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall((ROOT / page).read_text()) if kind == language]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def shell_lines(page):
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    return [line.strip() for line in text.splitlines() if line.strip()]


def p2psync_words(line):
    """The arguments, if the line runs p2psync."""
    words = shlex.split(line, comments=True)
    while words and re.match(r"\w+=", words[0]):
        del words[0]
    if words[:1] != ["p2psync"]:
        return None
    return words[1 : next((at for at, word in enumerate(words) if word in ("|", ">", "&", "&&")), None)]
