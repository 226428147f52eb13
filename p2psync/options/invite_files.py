"""Reading invites and peer lists, as people type and save them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync.errors import InviteError, NetworkError
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import PREFIX, Invite
from p2psync.system.text_files import read_text

INVITE_VARIABLE = "P2PSYNC_INVITE"

_MAX_PEERS = 10_000
_INVISIBLE = re.compile("[\0\x1a\xad\u200b-\u200f\u2060\ufeff]")
_SEPARATORS = "\\s,;\"'`\u2018\u2019\u201c\u201d"
# An IPv6 host keeps its brackets. Those of a JSON list go.
_WORD = re.compile(rf"\[[0-9A-Fa-f:.]+\]:[^{_SEPARATORS}\[\]]*|[^{_SEPARATORS}\[\]]+")


def read_invite(given: str | os.PathLike[str] | None) -> Invite:
    """Reads an invite from the file that `given` names, from `given` itself, or if it is None, from the environment."""
    text = os.environ.get(INVITE_VARIABLE, "") if given is None else os.fspath(given)
    if not text.strip():
        raise InviteError(f"no invite was given: name a file that holds one, or set {INVITE_VARIABLE}")
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        raise InviteError(f"{path} is a folder, not an invite: in a trainer's home, the invite is the file 'invite'")
    if os.path.exists(path):
        content = _without_comments(read_text(Path(path), InviteError))
        if not content.strip():
            raise InviteError(f"{path} is empty, and should hold an invite")
        try:
            return Invite.decode(content)
        except InviteError as error:
            raise InviteError(f"{path}: {error}") from error
    # What is left is shown in the error only if it cannot be a piece of an invite, which is a secret.
    letters = re.sub(r"[\s\"']", "", text)
    starts_like_one = re.fullmatch(rf"{PREFIX}[0-9]+(_[^./]*)?", letters, re.IGNORECASE)
    if starts_like_one or may_be_invite_text(letters):
        return Invite.decode(text)
    raise InviteError(f"{text!r} is neither an invite nor a file that exists")


def may_be_invite_text(text: str) -> bool:
    """Whether the text has a run of base32 that is too long for a likely file name."""
    return re.search("[A-Za-z2-7]{40}", text) is not None


def read_peer_list(path: Path) -> list[str]:
    if not os.path.lexists(path) and _is_address(str(path).partition(",")[0]):
        raise NetworkError(f"{path} is an address, where a file of them is expected: for an address, use --peer")
    text = read_text(path, NetworkError)
    try:
        return parse_peer_list(text)
    except NetworkError as error:
        raise NetworkError(f"{path}, {error}") from error


def parse_peer_list(text: str) -> list[str]:
    """Returns the list's multiaddrs, each once. Comments, quotes and the marks of a JSON or YAML list are skipped."""
    lines = _without_comments(_INVISIBLE.sub("", text)).split("\n")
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
    return [word for text in as_list(one_or_many) for word in re.findall(r"[^\s,]+", str(text)) or [text]]


def _is_address(text: str) -> bool:
    try:
        parse_dialable(text)
    except NetworkError:
        return False
    return True


def as_list(one_or_many: str | Iterable[str]) -> list[str]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)


def _without_comments(text: str) -> str:
    return "\n".join(line.partition("#")[0] for line in text.splitlines())
