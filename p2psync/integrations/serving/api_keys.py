"""API keys, for all engines: when one is required, and how a request is checked against it."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable

from p2psync.errors import UsageError


def check_exposure(host: str, has_key: bool, is_open_allowed: bool) -> None:
    """Refuses an engine that other machines could use without a key. Call it before anything listens on `host`.

    `is_open_allowed` is the user's `--no-api-key`.
    """
    if has_key or is_open_allowed or is_loopback(host):
        return
    raise UsageError(
        f"anyone who can reach {host!r} could use the engine: set P2PSYNC_API_KEY, "
        "or give 'p2psync serve' the flag --no-api-key to leave it open"
    )


def is_loopback(host: str) -> bool:
    """Whether only this host can reach the address. Of names, only `localhost` counts: others can resolve anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bears_key(headers: Iterable[tuple[bytes, bytes]], key: str) -> bool:
    """Whether a request with these ASGI headers gives `key` as its bearer token."""
    scheme, _, given = dict(headers).get(b"authorization", b"").partition(b" ")
    # Digests are of one length, so the time that comparing takes does not tell the key's.
    digests = [hashlib.sha256(each).digest() for each in (given, key.encode(errors="surrogateescape"))]
    return hmac.compare_digest(*digests) and scheme.lower() == b"bearer"


def check_api_key(key: str | None) -> None:
    """Refuses an empty key. It comes from a shell variable that is not set, and must not leave the engine open."""
    if key is not None and not key.strip():
        raise UsageError("the API key is empty")
