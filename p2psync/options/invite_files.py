"""Reading an invite from a file, from its text or from the environment."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync.errors import InviteError
from p2psync.protocol.invite import PREFIX, Invite
from p2psync.system.text_files import read_text, without_comments

INVITE_VARIABLE = "P2PSYNC_INVITE"


def read_invite(given: str | os.PathLike[str] | None) -> Invite:
    """Reads an invite from the file that `given` names, from `given` itself, or if it is None, from the environment."""
    text = os.environ.get(INVITE_VARIABLE, "") if given is None else os.fspath(given)
    if not text.strip():
        raise InviteError(f"no invite was given: name a file that holds one, or set {INVITE_VARIABLE}")
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        raise InviteError(f"{path} is a folder, not an invite: in a trainer's home, the invite is the file 'invite'")
    if os.path.exists(path):
        content = without_comments(read_text(Path(path), InviteError))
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


def as_list(one_or_many: str | Iterable[str]) -> list[str]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)
