"""Ed25519 private keys as text."""

import re

from cryptography.exceptions import InternalError, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol.records import public_key_of

_CHECK = re.compile(r"^Public key: (\S*)\s*$", re.MULTILINE)


def encode_key(key: Ed25519PrivateKey) -> str:
    plain = serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain).decode()


def encode_checked_key(key: Ed25519PrivateKey) -> str:
    """Encode a key with its public half. Any 32 bytes are a key, so a flipped bit would otherwise go unnoticed."""
    return f"{encode_key(key)}Public key: {public_key_of(key).hex()}"


def parse_key(text: str) -> Ed25519PrivateKey:
    """Parse a key in PEM form. Raises a `ValueError`, which never quotes the text."""
    try:
        key = serialization.load_pem_private_key(text.encode(), None)
    except (ValueError, TypeError, InternalError, UnsupportedAlgorithm):
        raise ValueError("it is not a private key in PEM form, with no password") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError("it is not an Ed25519 key")
    if (check := _CHECK.search(text)) and check[1] != public_key_of(key).hex():
        raise ValueError("it does not match the public key on its last line")
    return key
