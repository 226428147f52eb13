"""The invite: everything that a new member needs, as one line of text."""

import base64
import binascii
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


class _Encoded(Packed, frozen=True):
    root_key: Digest
    secret: Digest
    secret_generation: Count
    addresses: list[str]


@dataclass(frozen=True)
class Invite:
    root_key: bytes
    secret: bytes = field(repr=False)
    secret_generation: int = 0
    addresses: tuple[Address, ...] = ()

    @property
    def swarm(self) -> bytes:
        return swarm_id(self.root_key)

    def subkey(self, purpose: str) -> bytes:
        return HKDF(hashes.SHA256(), 32, salt=self.swarm, info=f"p2psync {purpose}".encode()).derive(self.secret)

    def with_addresses(self, addresses: Iterable[Address]) -> "Invite":
        return replace(self, addresses=tuple(dict.fromkeys(addresses)))

    def encode(self) -> str:
        body = pack(_Encoded(self.root_key, self.secret, self.secret_generation, list(map(str, self.addresses))))
        # Base32 is all letters and digits, so a double click selects the whole invite and no shell alters it.
        text = base64.b32encode(body + blake3(body).digest(_CHECK_BYTES)).decode().rstrip("=").lower()
        return f"{PREFIX}{FORMAT}_{text}"

    @classmethod
    def decode(cls, text: str) -> "Invite":
        """Errors never quote the text: even a damaged invite holds most of the secret."""
        label, separator, coded = "".join(text.split()).strip("\"'").partition("_")
        number = label.removeprefix(PREFIX)
        if not separator or number == label or not (number.isascii() and number.isdigit() and len(number) < 6):
            raise InviteError(f"this is not an invite: one starts with '{PREFIX}{FORMAT}_'")
        if int(number) != FORMAT:
            raise InviteError(f"the invite has format {number}, and this p2psync reads {FORMAT}: upgrade p2psync")
        try:
            data = base64.b32decode(coded + "=" * (-len(coded) % 8), casefold=True)
        except (binascii.Error, ValueError):
            data = b""
        body = data[:-_CHECK_BYTES]
        if blake3(body).digest(_CHECK_BYTES) != data[-_CHECK_BYTES:]:
            raise InviteError("the invite is cut off or mistyped: copy the whole line again")
        try:
            fields = unpack(body, _Encoded, "it")
            addresses = tuple(map(parse_dialable, fields.addresses))
        except Error as error:
            raise InviteError(f"the invite cannot be used: {error}") from error
        return cls(fields.root_key, fields.secret, fields.secret_generation, addresses)
