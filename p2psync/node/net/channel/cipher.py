"""Noise transport messages: a two-byte length, then ChaCha20-Poly1305 under a counter."""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from p2psync.node.net.channel.errors import ProtocolViolation

_LENGTH_BYTES = 2
_TAG_BYTES = 16
MAX_PLAINTEXT_BYTES = 0xFFFF - _TAG_BYTES
MAX_MESSAGE_BYTES = _LENGTH_BYTES + 0xFFFF

_nonce = struct.Struct("<4xQ").pack


def missing_bytes(start: bytes) -> int:
    """How many more bytes the message that begins with `start` needs, as far as is known."""
    if len(start) < _LENGTH_BYTES:
        return 1
    return _LENGTH_BYTES + (start[0] << 8 | start[1]) - len(start)


class NoiseCipher:
    """The key and the message counter of one direction of a connection."""

    def __init__(self, key: bytes, counter: int) -> None:
        self._aead = ChaCha20Poly1305(key)
        self._counter = counter

    def encrypt(self, plaintext: bytes) -> list[bytes]:
        """Encrypts the bytes as one or more messages, and returns the buffers to write, in order."""
        buffers = []
        view = memoryview(plaintext)
        for start in range(0, len(view), MAX_PLAINTEXT_BYTES):
            body = self._aead.encrypt(_nonce(self._counter), view[start : start + MAX_PLAINTEXT_BYTES], None)
            self._counter += 1
            buffers += [len(body).to_bytes(_LENGTH_BYTES, "big"), body]
        return buffers

    def decrypt(self, received: memoryview) -> tuple[list[bytes], bytes]:
        """Returns the plaintext of each whole message, and the bytes that begin the next message."""
        plaintexts = []
        at = 0
        size = len(received)
        while at + _LENGTH_BYTES <= size:
            body = at + _LENGTH_BYTES
            end = body + (received[at] << 8 | received[at + 1])
            if end > size:
                break
            try:
                plaintexts.append(self._aead.decrypt(_nonce(self._counter), received[body:end], None))
            except InvalidTag:
                raise ProtocolViolation("a message that does not decrypt") from None
            self._counter += 1
            at = end
        return plaintexts, bytes(received[at:])
