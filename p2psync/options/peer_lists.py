"""Reading a file of peers' addresses, and splitting a string of them, as people type them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync.errors import NetworkError
from p2psync.options.invite_files import may_be_invite_text
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import PREFIX
from p2psync.system.text_files import read_text, without_comments

_MAX_PEERS = 10_000
_INVISIBLE = re.compile("[\0\x1a\xad\u200b-\u200f\u2060\ufeff]")
_SEPARATORS = "\\s,;\"'`\u2018\u2019\u201c\u201d"
# An IPv6 host keeps its brackets. Those of a JSON list go.
_WORD = re.compile(rf"\[[0-9A-Fa-f:.]+\]:[^{_SEPARATORS}\[\]]*|[^{_SEPARATORS}\[\]]+")


def read_peer_list(path: Path) -> list[str]:
    if not os.path.lexists(path):
        if str(path).startswith(PREFIX) and may_be_invite_text(str(path)):  # a secret, so it is not quoted
            raise NetworkError("an invite is not a file of addresses: give the invite as the command's INVITE")
        if _is_address(str(path).partition(",")[0]):
            raise NetworkError(f"{path} is an address, where a file of them is expected: for an address, use --peer")
    text = read_text(path, NetworkError)
    try:
        return parse_peer_list(text)
    except NetworkError as error:
        raise NetworkError(f"{path}, {error}") from error


def parse_peer_list(text: str) -> list[str]:
    """Returns the list's multiaddrs, each once. Comments, quotes and the marks of a JSON or YAML list are skipped."""
    lines = without_comments(_INVISIBLE.sub("", text)).split("\n")
    peers = dict[str, None]()
    for number, line in enumerate(lines, 1):
        for word in _WORD.findall(line):
            if word == "-":
                continue
            try:
                peers[str(parse_dialable(word))] = None
            except NetworkError as error:
                raise NetworkError(f"line {number}: {error}") from error
        if len(peers) > _MAX_PEERS:
            raise NetworkError(f"line {number}: a peer list may have {_MAX_PEERS:,} addresses, and a few are enough")
    return list(peers)


def split_addresses(one_or_many: str | Iterable[str]) -> list[str]:
    """Splits each string at commas and spaces. One with no word in it is kept, for the parser to refuse."""
    texts = [one_or_many] if isinstance(one_or_many, str) else one_or_many
    return [word for text in texts for word in re.findall(r"[^\s,]+", str(text)) or [text]]


def _is_address(text: str) -> bool:
    try:
        parse_dialable(text)
    except NetworkError:
        return False
    return True
