"""The invite: everything that a new member needs, as one line of text."""

import base64
import binascii
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from blake3 import blake3
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from p2psync.codec.packing import Count, Digest, Packed, pack, unpack
from p2psync.errors import Error, InviteError
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.records import swarm_id

PREFIX = "p2psync"
FORMAT = 1

_CHECK_BYTES = 4
_LABEL = re.compile(rf"{PREFIX}([0-9]{{1,5}})_")
_WHOLE = re.compile(rf"{PREFIX}[0-9]{{1,5}}_[a-z2-7]{{60,}}")
_CUT_OFF = "the invite is cut off or mistyped: copy the whole line again"


class _InviteFields(Packed, frozen=True):
    """The msgpack array inside an invite's text."""

    root_key: Digest
    secret: Digest
    secret_generation: Count
    addresses: list[str]


@dataclass(frozen=True)
class Invite:
    """A swarm's public root key, its secret and some addresses to dial. Whoever has it can read the weights."""

    root_key: bytes
    secret: bytes = field(repr=False)
    secret_generation: int = 0  # how often the secret has been rotated
    addresses: tuple[Address, ...] = ()

    @property
    def swarm(self) -> bytes:
        return swarm_id(self.root_key)

    def subkey(self, purpose: str) -> bytes:
        """Derive a 32-byte key for one purpose from the secret."""
        return HKDF(hashes.SHA256(), 32, salt=self.swarm, info=f"p2psync {purpose}".encode()).derive(self.secret)

    def with_addresses(self, addresses: Iterable[Address]) -> "Invite":
        return replace(self, addresses=tuple(dict.fromkeys(addresses)))

    def encode(self) -> str:
        body = pack(_InviteFields(self.root_key, self.secret, self.secret_generation, list(map(str, self.addresses))))
        # Base32 is all letters and digits, so a double click selects the whole invite and no shell alters it.
        text = base64.b32encode(body + blake3(body).digest(_CHECK_BYTES)).decode().rstrip("=").lower()
        return f"{PREFIX}{FORMAT}_{text}"

    @classmethod
    def decode(cls, text: str) -> "Invite":
        """Find the invite in `text` and decode it, or raise `InviteError`.

        Errors never quote the text: even a damaged invite holds most of the secret.
        """
        # Quotes, line breaks and a mail's marks can all go: the checksum vouches for what is left.
        before, *parts = _LABEL.split(re.sub("[^a-z0-9_]", "", text.lower()))
        if not parts:
            is_start = before and f"{PREFIX}{FORMAT}".startswith(before)
            raise InviteError(_CUT_OFF if is_start else f"this is not an invite: one starts with '{PREFIX}{FORMAT}_'")
        if len(set(zip(parts[::2], parts[1::2], strict=True))) > 1:
            raise InviteError("there are several different invites here: keep only the current one")
        number, coded = parts[:2]
        if int(number) != FORMAT:
            raise InviteError(f"the invite has format {number}, and this p2psync reads {FORMAT}: upgrade p2psync")
        try:
            data = base64.b32decode(coded + "=" * (-len(coded) % 8), casefold=True)
        except (binascii.Error, ValueError):
            data = b""
        body = data[:-_CHECK_BYTES]
        if blake3(body).digest(_CHECK_BYTES) != data[-_CHECK_BYTES:]:
            raise InviteError(_CUT_OFF)
        try:
            fields = unpack(body, _InviteFields, "it")
            addresses = tuple(map(parse_dialable, fields.addresses))
        except Error as error:
            raise InviteError(f"the invite cannot be used: {error}") from error
        return cls(fields.root_key, fields.secret, fields.secret_generation, addresses)


def without_invites(message: str) -> str:
    """Hide any invite in a message. One that was given in a path's place would be quoted, with the swarm's secret."""
    return _WHOLE.sub("[an invite's text]", message)
