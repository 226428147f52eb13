"""A swarm's keys on disk: the root key, a trainer key with its grant, and making new ones."""

import base64
import re
import textwrap
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.errors import FormatError, HomeError
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.records import Grant, open_grant, public_key_of, sign, swarm_id
from p2psync.store.home.home import Home
from p2psync.store.home.pem import encode_key, parse_key
from p2psync.system.files import write_whole
from p2psync.system.text_files import decode_text

ROOT_KEY = "root.key"
TRAINER_KEY = "trainer.key"

_MAX_BYTES = 1 << 14
_GRANT = re.compile(r"-----BEGIN P2PSYNC GRANT-----(.*?)-----END P2PSYNC GRANT-----", re.DOTALL)


def key_in(home: Home) -> Path | None:
    """Return the file of the key that this home publishes with. A trainer key takes the root key's place."""
    return next((home / name for name in (TRAINER_KEY, ROOT_KEY) if (home / name).exists()), None)


def read_credentials(path: Path, root_key: bytes) -> Credentials:
    """Read the swarm's root key, or a trainer key that the root key has granted."""
    key, raw_grant = read_key_file(path)
    try:
        grant = None if raw_grant is None else open_grant(raw_grant, root_key)
    except FormatError as error:
        raise HomeError(f"{path} is a key of another swarm than the invite's, or cannot be read: {error}") from None
    if public_key_of(key) != (root_key if grant is None else grant.key):
        raise HomeError(f"{path} is not a key of the invite's swarm, or is damaged")
    return Credentials(key, grant)


def read_key_file(path: Path) -> tuple[Ed25519PrivateKey, bytes | None]:
    """Read a private key, and its unchecked grant if it has one. Errors never quote the file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise HomeError(f"the key {path} cannot be read: {error.strerror}") from error
    refusal = f"{path} is damaged, or is not a p2psync key like a home's {ROOT_KEY}"
    try:
        text = decode_text(data)
    except ValueError as error:
        raise HomeError(f"{refusal}: {error}") from None
    grant = _GRANT.search(text)
    with suppress(ValueError):
        return parse_key(text), None if grant is None else base64.b64decode(grant[1])
    raise HomeError(refusal)


def write_trainer_key(path: Path, root: Ed25519PrivateKey, generation: int) -> None:
    """Make a trainer key for this generation, and write it with its grant."""
    key = Ed25519PrivateKey.generate()
    grant = sign(Grant(b"", swarm_id(public_key_of(root)), generation, public_key_of(key)), root)
    lines = textwrap.fill(base64.b64encode(grant.raw).decode(), 64)
    write_whole(
        path, f"{encode_key(key)}-----BEGIN P2PSYNC GRANT-----\n{lines}\n-----END P2PSYNC GRANT-----\n".encode()
    )
