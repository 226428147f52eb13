"""The encryption around each of a mirror's objects."""

import struct

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from p2psync.errors import FormatError
from p2psync.protocol.invite import Invite

FORMAT = 2  # the newest that this release reads
SALT_BYTES = 32

_MARK = b"P2PSYNCM"
_LABEL = struct.Struct("<8sIQ8s")  # the mark, the format, the secret's generation and its fingerprint
_CHECK_BYTES = 4
_LABEL_BYTES = _LABEL.size + _CHECK_BYTES
_TAG_BYTES = 16
_NONCE = bytes(12)  # each object has a key of its own

OVERHEAD = _LABEL_BYTES + SALT_BYTES + _TAG_BYTES


class SupersededError(FormatError):
    """An object is whole, but from a writer whose format or secret this node lacks. It must not be written over."""


class MirrorCipher:
    """Encrypts and decrypts a mirror's objects, with keys derived from the invite's secret.

    Each object is bound to its name, and starts with a plain label that says which format and secret wrote it.
    """

    def __init__(self, invite: Invite) -> None:
        self._key = invite.subkey("mirror")
        self._generation = invite.secret_generation
        self._fingerprint = invite.subkey("mirror fingerprint")[:8]

    def encrypt(self, name: str, body: bytes, salt: bytes, format_: int = 1) -> bytes:
        """Encrypt a body. The salt must be fresh random bytes: one name may be written again with other content."""
        fields = _LABEL.pack(_MARK, format_, self._generation, self._fingerprint)
        label = fields + blake3(fields).digest(_CHECK_BYTES)
        return label + salt + self._keyed(salt).encrypt(_NONCE, body, label + name.encode())

    def decrypt(self, name: str, data: bytes) -> bytes:
        """Return an object's body. Raises `FormatError`, which is a `SupersededError` if a newer writer made it."""
        self._check_label(name, data[:_LABEL_BYTES])
        salt = data[_LABEL_BYTES : _LABEL_BYTES + SALT_BYTES]
        rest = memoryview(data)[_LABEL_BYTES + SALT_BYTES :]
        try:
            return self._keyed(salt).decrypt(_NONCE, rest, data[:_LABEL_BYTES] + name.encode())
        except InvalidTag:
            raise FormatError(f"its object {name} is damaged") from None

    def _keyed(self, salt: bytes) -> AESGCM:
        return AESGCM(blake3(salt, key=self._key).digest())

    def _check_label(self, name: str, label: bytes) -> None:
        """Raise unless the label is of a known format and of this secret.

        Its checksum keeps a flipped bit from passing for a newer format or secret, which would stop the writer.
        """
        fields = label[: _LABEL.size]
        check = label[_LABEL.size :]
        if not fields.startswith(_MARK) or blake3(fields).digest(_CHECK_BYTES) != check:
            raise FormatError(f"its object {name} is damaged")
        _, format_, generation, fingerprint = _LABEL.unpack(fields)
        if format_ > FORMAT:
            raise SupersededError(f"it has format {format_}, and this p2psync reads up to {FORMAT}: upgrade p2psync")
        if generation < self._generation:
            raise FormatError("it was written before the swarm's secret was rotated, and not since")
        if (generation, fingerprint) != (self._generation, self._fingerprint):
            raise SupersededError("the swarm's secret has been rotated: restart this node with the new invite")
