"""Where a mirror is. A URL may hold a password or a token, so no message quotes one."""

import importlib.metadata
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from p2psync.errors import MissingExtraError, UsageError
from p2psync.protocol.untrusted import as_line

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,19})://")
_MISTYPED = re.compile(r"(s3|hf|https?|file):", re.IGNORECASE)
_URL = re.compile(r"([a-z0-9]+://)(?:[^\s/]*@)?([^\s/?#'\"]*)[^\s'\"]*")
_FORMS = "a folder, s3://BUCKET/PATH, hf://buckets/OWNER/BUCKET/PATH, or for readers an http:// or https:// URL"
_PACKAGES = {"s3": "s3fs", "http": "aiohttp"}  # by back end, which is also the name of the extra
_SHORTEST_SECRET = 4
_FIRST_HUB_WITH_BUCKETS = [1, 6]  # not p2psync's own bound, which would shut out Transformers 4


@dataclass(frozen=True)
class Location:
    """A mirror's kind and address. `str` gives the form that is safe to show."""

    kind: Literal["folder", "s3", "hf", "http"]
    url: str = field(repr=False)  # or an absolute path

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> "Location":
        """Checks the form, and that its extra is installed.

        Touches neither the disk nor the network: a mirror that hangs must not hold up a start.
        """
        text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
        match = _SCHEME.match(text)
        if not text.strip() or not text.isprintable() or (not match and ("://" in text or _MISTYPED.match(text))):
            raise UsageError(f"a mirror must be {_FORMS}")
        if match is None:
            return cls("folder", str(Path(os.path.expanduser(text)).absolute()))
        location = cls._parse_url(match[1].lower(), text[match.end() :])
        package = _PACKAGES.get(location.kind)
        if package is not None and importlib.util.find_spec(package) is None:
            raise MissingExtraError(
                f"this mirror needs {package}: install p2psync's '{location.kind}' extra, "
                f"as with pip install '.[{location.kind}]' in its folder"
            )
        if location.kind == "hf" and _version_of("huggingface_hub") < _FIRST_HUB_WITH_BUCKETS:
            raise MissingExtraError("this mirror needs huggingface_hub 1.6 or later: pip install -U huggingface_hub")
        return location

    @classmethod
    def _parse_url(cls, scheme: str, rest: str) -> "Location":
        if scheme == "file":
            if not rest.startswith("/"):
                raise UsageError("a mirror's file:// URL needs an absolute path, as in file:///srv/mirror")
            return cls("folder", str(Path(unquote(rest))))
        url = f"{scheme}://{rest}"
        if scheme in ("http", "https"):
            if not _has_host(url):
                raise UsageError("the mirror's URL has no valid host and port")
            return cls("http", url)
        if scheme not in ("s3", "hf"):
            raise UsageError(f"a mirror cannot be at {scheme}://; it must be {_FORMS}")
        steps = rest.rstrip("/").split("/")
        if re.search("[@?#]", rest) or ":" in steps[0]:
            raise UsageError(
                f"a mirror's {scheme}:// URL takes no credentials, port or options: set those in the environment"
            )
        is_named = all(steps) and (scheme == "s3" or (steps[0] == "buckets" and len(steps) >= 3))
        if not is_named:
            raise UsageError(f"the mirror's URL names no bucket, or has an empty step; a mirror must be {_FORMS}")
        return cls("s3" if scheme == "s3" else "hf", url.rstrip("/"))

    def __str__(self) -> str:
        return _URL.sub(r"\1\2", self.url.replace(" ", "%20")) if self.kind == "http" else self.url

    def require_writable(self) -> None:
        if self.kind == "http":
            raise UsageError("a mirror over HTTP is read-only: give the trainer the folder or the bucket behind it")

    def without_secrets(self, text: str) -> str:
        """Makes a library's message safe to show. Of each URL only the host is left, as it may be a signed one."""
        text = _URL.sub(r"\1\2", text)
        for secret in _secrets_in(urlsplit(self.url)) if self.kind == "http" else []:
            text = text.replace(secret, "...")
        return as_line(text)


def _version_of(package: str) -> list[int]:
    return list(map(int, re.findall("[0-9]+", importlib.metadata.version(package))))


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        # An unescaped slash in a password would make the start of it pass for the host.
        return bool(parts.hostname) and parts.port != 0 and "@" not in parts.path + parts.fragment
    except ValueError:
        return False


def _secrets_in(parts: SplitResult) -> list[str]:
    given = [
        parts.query,
        parts.path,
        parts.username or "",
        parts.password or "",
        *dict(parse_qsl(parts.query)).values(),
    ]
    return [form for text in given for form in (text, unquote(text)) if len(form) >= _SHORTEST_SECRET]
