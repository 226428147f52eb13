"""The four things that a mirror asks of a back end, through fsspec. Each call blocks, and any thread may make one."""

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

_HEAD_SECONDS = 20.0
_OBJECT_SECONDS = 300.0
_SILENCE_SECONDS = 20.0


class Bucket(ABC):
    """One swarm's folder in it. Errors are the back end's own, but a missing object is a `FileNotFoundError`."""

    poll_seconds = 2.0  # between looks at the head, for a node that depends on the mirror

    def __init__(self, location: Location, folder: str) -> None:
        self.location = location
        self._folder = folder

    @abstractmethod
    def read(self, name: str, most: int) -> bytes:
        """No more than the first `most` bytes, and never from a cache of fsspec's."""

    def write(self, name: str, data: bytes) -> None:
        """Whole or not at all."""
        self._files.pipe_file(self._path(name), data)

    def sizes(self) -> dict[str, int]:
        self._files.invalidate_cache()
        try:
            listed = self._files.ls(f"{self.location.url}/{self._folder}", detail=True)
        except FileNotFoundError:
            return {}
        return {it["name"].rpartition("/")[2]: it["size"] for it in listed if it["type"] == "file"}

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    @cached_property
    def _files(self) -> Any:
        """Made at the first call, in its thread: importing a back end can take seconds."""
        import fsspec

        protocol = "file" if self.location.kind == "folder" else self.location.kind
        return fsspec.filesystem(protocol, skip_instance_cache=True, **self._options())

    def _options(self) -> dict[str, object]:
        return {}

    def _path(self, name: str) -> str:
        return f"{self.location.url}/{self._folder}/{name}"


class _Folder(Bucket):
    """Its objects are encrypted, and open to a web server or to the user that another node runs as."""

    poll_seconds = 0.25

    def read(self, name: str, most: int) -> bytes:
        with self._files.open(self._path(name), "rb") as file:
            return _read_up_to(file, most)

    def write(self, name: str, data: bytes) -> None:
        path = Path(self._path(name))
        for folder in reversed(list(takewhile(lambda parent: not parent.exists(), path.parents))):
            folder.mkdir(exist_ok=True)
            with suppress(PermissionError):  # some mounts have no modes
                folder.chmod(0o755)
        with replacing(path) as file:
            with suppress(PermissionError):
                os.fchmod(file.fileno(), 0o644)
            file.write(data)


class _S3(Bucket):
    def read(self, name: str, most: int) -> bytes:
        path = self._path(name)
        try:
            data: bytes = self._files.cat_file(path, start=0, end=most, timeout=_seconds_for(name))
        except OSError as error:
            if error.errno == errno.EINVAL and not self._files.size(path):  # no range fits an empty object
                return b""
            raise
        return data

    def write(self, name: str, data: bytes) -> None:
        for_caches = {"CacheControl": "no-cache"} if name == HEAD else {}
        self._files.pipe_file(self._path(name), data, timeout=_seconds_for(name), **for_caches)

    def _options(self) -> dict[str, object]:
        return {"use_listings_cache": False}


class _Hub(Bucket):
    def read(self, name: str, most: int) -> bytes:
        """As a stream, since a buffered file takes its size from a cached listing."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            with self._files.open(self._path(name), "rb", block_size=0) as file:
                return _read_up_to(file, most)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                raise FileNotFoundError(name) from error
            raise
        except FileNotFoundError:
            self._files.invalidate_cache()  # it remembers that a bucket did not exist
            raise

    def write(self, name: str, data: bytes) -> None:
        """From memory. The Hub's own file goes by way of a temporary one, which stays if the upload fails."""
        target = self._files.resolve_path(self._path(name))
        self._files._api.batch_bucket_files(target.bucket_id, add=[(data, target.path)])

    @cached_property
    def _files(self) -> Any:
        _configure_hub_client()
        files = super()._files
        files.isdir = lambda path: False  # only objects are opened, and to find that out it would list the folder
        return files


class _Http(Bucket):
    def read(self, name: str, most: int) -> bytes:
        """As a stream, since a server may ignore a range. A given size saves fsspec a request to find it."""
        base = urlsplit(self.location.url)
        # Many caches ignore what a request's headers ask of them, and few ignore the query.
        query = "&".join(filter(None, [base.query, f"fresh={secrets.token_hex(8)}" if name == HEAD else ""]))
        url = base._replace(path=f"{base.path.rstrip('/')}/{self._folder}/{name}", query=query, fragment="").geturl()
        headers = {"Cache-Control": "no-cache"} if name == HEAD else {}
        with self._files.open(url, "rb", block_size=0, size=most, headers=headers) as file:
            return _read_up_to(file, most)

    def _options(self) -> dict[str, object]:
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=_OBJECT_SECONDS, connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        return {"client_kwargs": {"timeout": timeout, "trust_env": True}}


def bucket_at(location: Location, folder: str) -> Bucket:
    kinds: dict[str, type[Bucket]] = {"folder": _Folder, "s3": _S3, "hf": _Hub, "http": _Http}
    return kinds[location.kind](location, folder)


@cache
def _configure_hub_client() -> None:
    """For the whole process, which is a node or `doctor`. By default, its calls to the API wait for ever."""
    from huggingface_hub import get_session, set_client_factory
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def limit_waits(request: Any) -> None:
        """On each request, since a listing overrides the client's own timeout with None."""
        waits = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or _SILENCE_SECONDS for step, seconds in waits.items()}

    usual = get_session()
    hooks = usual.event_hooks | {"request": [*usual.event_hooks["request"], limit_waits]}
    set_client_factory(partial(type(usual), event_hooks=hooks, follow_redirects=True, timeout=None))
    disable_progress_bars()  # one for each object would go to the node's log


def _seconds_for(name: str) -> float:
    return _HEAD_SECONDS if name == HEAD else _OBJECT_SECONDS


def _read_up_to(file: BinaryIO, most: int) -> bytes:
    pieces = []
    while most and (piece := file.read(min(most, 1 << 20))):
        pieces.append(piece)
        most -= len(piece)
    return b"".join(pieces)
