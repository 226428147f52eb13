"""The back ends of a mirror, through fsspec: a folder, S3, the Hugging Face Hub and HTTP. Every request blocks."""

import errno
import os
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from p2psync.options.mirror_location import Location
from p2psync.protocol.mirror.object_names import HEAD
from p2psync.system.files import replacing

# Timeouts: for the whole request of the head, for that of any other object, and for a server that sends nothing.
_HEAD_SECONDS = 20.0
_OBJECT_SECONDS = 300.0
_SILENCE_SECONDS = 20.0

_READ_BYTES = 1 << 20


class Bucket(ABC):
    """Reads, writes, lists and removes the objects in one swarm's folder at a mirror's location.

    It owns an fsspec file system, and each back end is a subclass. Only `EncryptedBucket` calls it, from any thread.
    Errors are the back end's own, except that a missing object is always a `FileNotFoundError`.
    """

    poll_seconds = 2.0  # between reads of the head, for a node that depends on the mirror

    def __init__(self, location: Location, folder: str) -> None:
        self.location = location
        self._folder = folder

    @abstractmethod
    def read(self, name: str, max_bytes: int) -> bytes:
        """Return an object's first `max_bytes` bytes at most, and never from a cache of fsspec's."""

    def write(self, name: str, data: bytes) -> None:
        """Store an object, whole or not at all."""
        self._files.pipe_file(self._path(name), data)

    def list_sizes(self) -> dict[str, int]:
        """Return the size of each object, by its name."""
        self._files.invalidate_cache()
        try:
            listed = self._files.ls(f"{self.location.url}/{self._folder}", detail=True)
        except FileNotFoundError:
            return {}
        sizes = {}
        for entry in listed:
            if entry["type"] == "file":
                name = entry["name"].rpartition("/")[2]
                sizes[name] = entry["size"]
        return sizes

    def remove(self, name: str) -> None:
        """Delete an object, if it exists."""
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    @cached_property
    def _files(self) -> Any:
        """The fsspec file system. The first request makes it, in its thread, since the import can take seconds."""
        import fsspec

        protocol = "file" if self.location.kind == "folder" else self.location.kind
        return fsspec.filesystem(protocol, skip_instance_cache=True, **self._options())

    def _options(self) -> dict[str, object]:
        """Return the keyword arguments for this back end's file system."""
        return {}

    def _path(self, name: str) -> str:
        return f"{self.location.url}/{self._folder}/{name}"


class _FolderBucket(Bucket):
    """A folder on a local or mounted file system.

    Its objects are encrypted, so it lets every user read them: a web server or another node may run as another user.
    """

    poll_seconds = 0.25

    def read(self, name: str, max_bytes: int) -> bytes:
        with self._files.open(self._path(name), "rb") as file:
            return _read_up_to(file, max_bytes)

    def write(self, name: str, data: bytes) -> None:
        path = Path(self._path(name))
        missing_folders = list(takewhile(lambda parent: not parent.exists(), path.parents))
        for folder in reversed(missing_folders):
            folder.mkdir(exist_ok=True)
            with suppress(PermissionError):  # some mounts have no modes
                folder.chmod(0o755)
        with replacing(path) as file:
            with suppress(PermissionError):
                os.fchmod(file.fileno(), 0o644)
            file.write(data)


class _S3Bucket(Bucket):
    """A bucket on Amazon S3 or a compatible server, through s3fs."""

    def read(self, name: str, max_bytes: int) -> bytes:
        path = self._path(name)
        try:
            data: bytes = self._files.cat_file(path, start=0, end=max_bytes, timeout=_timeout_for(name))
        except OSError as error:
            if error.errno == errno.EINVAL and not self._files.size(path):  # no range fits an empty object
                return b""
            raise
        return data

    def write(self, name: str, data: bytes) -> None:
        cache_options = {"CacheControl": "no-cache"} if name == HEAD else {}
        self._files.pipe_file(self._path(name), data, timeout=_timeout_for(name), **cache_options)

    def _options(self) -> dict[str, object]:
        return {"use_listings_cache": False}


class _HubBucket(Bucket):
    """A bucket on the Hugging Face Hub, through huggingface_hub."""

    def read(self, name: str, max_bytes: int) -> bytes:
        """Read the object as a stream, since a buffered file takes its size from a cached listing."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            with self._files.open(self._path(name), "rb", block_size=0) as file:
                return _read_up_to(file, max_bytes)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                raise FileNotFoundError(name) from error
            raise
        except FileNotFoundError:
            self._files.invalidate_cache()  # it remembers that a bucket did not exist
            raise

    def write(self, name: str, data: bytes) -> None:
        """Upload from memory. The library's file object uses a temporary file, which stays if the upload fails."""
        target = self._files.resolve_path(self._path(name))
        self._files._api.batch_bucket_files(target.bucket_id, add=[(data, target.path)])

    @cached_property
    def _files(self) -> Any:
        _configure_hub_client()
        files = super()._files
        files.isdir = lambda path: False  # only objects are opened, and to find that out it would list the folder
        return files


class _HttpBucket(Bucket):
    """A web server or a CDN in front of a mirror. It can only be read."""

    def read(self, name: str, max_bytes: int) -> bytes:
        """Read the object as a stream, since a server may ignore a range."""
        headers = {"Cache-Control": "no-cache"} if name == HEAD else {}
        # A given size saves fsspec a request to find it.
        with self._files.open(self._url(name), "rb", block_size=0, size=max_bytes, headers=headers) as file:
            return _read_up_to(file, max_bytes)

    def _url(self, name: str) -> str:
        """Return an object's URL, with the location's query. The head gets a new URL each time."""
        base = urlsplit(self.location.url)
        path = f"{base.path.rstrip('/')}/{self._folder}/{name}"
        parameters = [base.query] if base.query else []
        if name == HEAD:  # many caches ignore what a request's headers ask of them, and few ignore the query
            parameters.append(f"fresh={secrets.token_hex(8)}")
        return base._replace(path=path, query="&".join(parameters), fragment="").geturl()

    def _options(self) -> dict[str, object]:
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=_OBJECT_SECONDS, connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        return {"client_kwargs": {"timeout": timeout, "trust_env": True}}


def bucket_at(location: Location, folder: str) -> Bucket:
    """Return the back end for a location. This touches neither the disk nor the network."""
    kinds: dict[str, type[Bucket]] = {"folder": _FolderBucket, "s3": _S3Bucket, "hf": _HubBucket, "http": _HttpBucket}
    return kinds[location.kind](location, folder)


@cache
def _configure_hub_client() -> None:
    """Give huggingface_hub's requests a timeout, since by default they wait for ever, and hide its progress bars.

    This holds for the whole process, which is a node or `doctor`.
    """
    from huggingface_hub import get_session, set_client_factory
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def set_timeouts(request: Any) -> None:
        """Set the timeouts that a request lacks. The client's own would not do, since a listing overrides them."""
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or _SILENCE_SECONDS for step, seconds in timeouts.items()}

    default_client = get_session()
    request_hooks = [*default_client.event_hooks["request"], set_timeouts]
    hooks = default_client.event_hooks | {"request": request_hooks}
    set_client_factory(partial(type(default_client), event_hooks=hooks, follow_redirects=True, timeout=None))
    disable_progress_bars()  # one for each object would go to the node's log


def _timeout_for(name: str) -> float:
    return _HEAD_SECONDS if name == HEAD else _OBJECT_SECONDS


def _read_up_to(file: BinaryIO, max_bytes: int) -> bytes:
    """Read until the file ends, or `max_bytes` have been read."""
    pieces = []
    remaining = max_bytes
    while remaining:
        piece = file.read(min(remaining, _READ_BYTES))
        if not piece:
            break
        pieces.append(piece)
        remaining -= len(piece)
    return b"".join(pieces)
