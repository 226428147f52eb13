"""Invites and peer lists, as people type and save them."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync.errors import Error, InviteError, NetworkError
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import PREFIX, Invite

INVITE_VARIABLE = "P2PSYNC_INVITE"

_MAX_FILE_BYTES = 1 << 20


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
        try:
            return Invite.decode(content)
        except InviteError as error:
            raise InviteError(f"{path}: {error}") from error
    # What is left is shown in the error only if it cannot be a piece of an invite, which is a secret.
    if re.match(rf"[\s\"']*{PREFIX}[0-9]+_[a-z2-7]*[\s\"']*$", text) or re.search("[A-Za-z2-7]{40}", text):
        return Invite.decode(text)
    raise InviteError(f"{text!r} is neither an invite nor a file that exists")


def read_peer_list(path: Path) -> list[str]:
    peers = []
    for number, line in enumerate(_without_comments(read_text(path, NetworkError)).splitlines(), 1):
        try:
            peers += [str(parse_dialable(word)) for word in re.findall(r"[^\s,;\"']+", line)]
        except NetworkError as error:
            raise NetworkError(f"{path}, line {number}: {error}") from error
    return list(dict.fromkeys(peers))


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
        raise error_kind(f"{path} is over 1 MiB, too large to be an invite, a peer list or a scenario")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
