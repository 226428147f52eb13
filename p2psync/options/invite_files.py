"""Invites and peer lists, as people type and save them."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync.errors import Error, InviteError, NetworkError
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.invite import PREFIX, Invite

INVITE_VARIABLE = "P2PSYNC_INVITE"

_MAX_FILE_BYTES = 1 << 20
_MAX_PEERS = 10_000
_MAX_WRAPPED_LINES = 8
_INVISIBLE = re.compile("[\0\x1a\xad\u200b-\u200f\u2060\ufeff]")
_SEPARATORS = "\\s,;\"'`\u2018\u2019\u201c\u201d"
# An IPv6 host keeps its brackets. Those of a JSON list go.
_WORD = re.compile(rf"\[[0-9A-Fa-f:.]+\]:[^{_SEPARATORS}\[\]]*|[^{_SEPARATORS}\[\]]+")


def read_invite(given: str | os.PathLike[str] | None) -> Invite:
    """From a file, from the text itself, or with neither, from the environment."""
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
    if re.fullmatch(rf"{PREFIX}[0-9]+(_[^./]*)?", letters, re.IGNORECASE) or re.search("[A-Za-z2-7]{40}", letters):
        return Invite.decode(text)
    raise InviteError(f"{text!r} is neither an invite nor a file that exists")


def read_peer_list(path: Path) -> list[str]:
    if not os.path.lexists(path) and _parsed(str(path).partition(",")[0]):
        raise NetworkError(f"{path} is an address, where a file of them is expected: for an address, use --peer")
    text = read_text(path, NetworkError)
    try:
        return parse_peer_list(text)
    except NetworkError as error:
        raise NetworkError(f"{path}, {error}") from error


def parse_peer_list(text: str) -> list[str]:
    lines = _without_comments(_INVISIBLE.sub("", text)).split("\n")
    words = [(number, word) for number, line in enumerate(lines, 1) for word in _WORD.findall(line) if word != "-"]
    peers = dict[str, None]()
    at = 0
    while at < len(words):
        number, word = words[at]
        try:
            address, used = _unwrapped(words[at : at + _MAX_WRAPPED_LINES]) or (parse_dialable(word), 1)
        except NetworkError as error:
            is_at_a_break = any(line != number for line, _ in words[max(at - 1, 0) : at + 2])
            hint = ". If the line was wrapped, join it up again" if is_at_a_break else ""
            raise NetworkError(f"line {number}: {error}{hint}") from error
        peers[str(address)] = None
        at = at + used
        if len(peers) > _MAX_PEERS:
            raise NetworkError(f"line {number}: a peer list may have {_MAX_PEERS:,} addresses, and a few are enough")
    return list(peers)


def split_addresses(one_or_many: str | Iterable[str]) -> list[str]:
    """One string may hold several, as from a variable of the environment."""
    return [word for text in as_list(one_or_many) for word in re.findall(r"[^\s,]+", str(text)) or [text]]


def _unwrapped(words: list[tuple[int, str]]) -> tuple[Address, int] | None:
    """A multiaddr that goes on over several lines, and how many. The halves of a HOST:PORT could be two hosts."""
    (first, text), found = words[0], None
    if not text.startswith("/"):
        return None
    for count, (number, word) in enumerate(words[1:], 2):
        if number != first + count - 1 or word.startswith(("/ip4/", "/ip6/", "/dns")) or _parsed(word):
            break
        is_port_in_doubt = word.isdigit() and text[-1].isdigit() and _parsed(text) is not None
        text += word
        if word != "/" and (address := _parsed(text)) and (address.peer or not is_port_in_doubt):
            found = address, count
    return found


def _parsed(text: str) -> Address | None:
    try:
        return parse_dialable(text)
    except NetworkError:
        return None


def as_list(one_or_many: str | Iterable[str]) -> list[str]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)


def _without_comments(text: str) -> str:
    return "\n".join(line.partition("#")[0] for line in text.splitlines())


def read_text(path: Path, error_kind: type[Error]) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise error_kind(f"{path} cannot be read: {error.strerror}") from error
    if len(data) > _MAX_FILE_BYTES:
        raise error_kind(f"{path} is over 1 MiB, too large for a file of this kind")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    # What comes along when text is copied from a web page or a chat: fixed spaces, and the fence of a code block.
    return re.sub(r"(?m)^```\w*[ \t]*$", "", re.sub("\r\n?", "\n", text).replace("\xa0", " "))
