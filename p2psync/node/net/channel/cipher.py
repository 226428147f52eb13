"""Noise transport messages: a two-byte length, then ChaCha20-Poly1305 under a counter."""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from p2psync.node.net.channel.errors import Violation

_LENGTH_BYTES = 2
_TAG_BYTES = 16
MAX_PLAINTEXT_BYTES = 0xFFFF - _TAG_BYTES
MAX_MESSAGE_BYTES = _LENGTH_BYTES + 0xFFFF

_nonce = struct.Struct("<4xQ").pack


def missing_bytes(start: bytes) -> int:
    """How many more a message that starts so needs, as far as is known."""
    return 1 if len(start) < _LENGTH_BYTES else _LENGTH_BYTES + (start[0] << 8 | start[1]) - len(start)


class Cipher:
    """One direction of a connection."""

    def __init__(self, key: bytes, counter: int) -> None:
        self._aead = ChaCha20Poly1305(key)
        self._counter = counter

    def encrypt(self, plaintext: bytes) -> list[bytes]:
        """The buffers to write, in order."""
        buffers = []
        view = memoryview(plaintext)
        for start in range(0, len(view), MAX_PLAINTEXT_BYTES):
            body = self._aead.encrypt(_nonce(self._counter), view[start : start + MAX_PLAINTEXT_BYTES], None)
            self._counter += 1
            buffers += [len(body).to_bytes(_LENGTH_BYTES, "big"), body]
        return buffers

    def decrypt(self, received: memoryview) -> tuple[list[bytes], bytes]:
        """The plaintext of each whole message, and the start of the next message."""
        plaintexts = []
        at = 0
        size = len(received)
        while (body := at + _LENGTH_BYTES) <= size and (end := body + (received[at] << 8 | received[at + 1])) <= size:
            try:
                plaintexts.append(self._aead.decrypt(_nonce(self._counter), received[body:end], None))
            except InvalidTag:
                raise Violation("a message that does not decrypt") from None
            self._counter += 1
            at = end
        return plaintexts, bytes(received[at:])
