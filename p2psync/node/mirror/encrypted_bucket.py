"""Reading and writing one swarm's objects in a bucket, with encryption. Every request blocks."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from p2psync.errors import FormatError, NetworkError
from p2psync.node.mirror.buckets import bucket_at
from p2psync.options.mirror_location import Location
from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.cipher import OVERHEAD, SALT_BYTES, MirrorCipher
from p2psync.protocol.mirror.object_bodies import MAX_HEAD_BYTES, MAX_INDEX_BYTES, Head, open_head, open_index
from p2psync.protocol.mirror.object_names import HEAD, folder_of, name_of


class EncryptedBucket:
    """Stores objects in a `Bucket`, encrypted with the invite's secret. Callers see only the plain bodies.

    It owns the back end and the cipher. Any failure of the back end becomes a `NetworkError` that quotes no secret.
    In a node, `AsyncBucket` calls it from threads. `doctor` calls it through `mirrored_version`.
    """

    def __init__(self, location: Location, invite: Invite) -> None:
        self.location = location
        self.invite = invite
        self._cipher = MirrorCipher(invite)
        self._bucket = bucket_at(location, folder_of(invite))
        self.poll_seconds = self._bucket.poll_seconds

    def read(self, name: str, max_bytes: int) -> bytes:
        """Return an object's body. Raises `FormatError` if it is missing, damaged or longer than `max_bytes`."""
        max_stored = max_bytes + OVERHEAD
        with self._as_network_error("read"):
            try:
                data = self._bucket.read(name, max_stored + 1)  # the extra byte shows that an object is too long
            except FileNotFoundError:
                data = None
        if data is None:
            if name == HEAD:
                raise FormatError("it holds no version of this swarm yet")
            raise FormatError(f"its object {name} is missing")
        if len(data) > max_stored:
            raise FormatError(f"its object {name} is longer than it can be")
        return self._cipher.decrypt(name, data)

    def write(self, name: str, body: bytes, format_: int = 1) -> None:
        """Encrypt a body and store it, whole or not at all."""
        data = self._cipher.encrypt(name, body, secrets.token_bytes(SALT_BYTES), format_)
        with self._as_network_error("written"):
            self._bucket.write(name, data)

    def list_sizes(self) -> dict[str, int]:
        """Return the size of each object's body, by the object's name."""
        with self._as_network_error("listed"):
            return {name: size - OVERHEAD for name, size in self._bucket.list_sizes().items()}

    def remove(self, name: str) -> None:
        """Delete an object, if it exists."""
        with self._as_network_error("pruned"):
            self._bucket.remove(name)

    @contextmanager
    def _as_network_error(self, verb: str) -> Iterator[None]:
        """Turn any error into a `NetworkError`, which says that the mirror cannot be `verb`."""
        try:
            yield
        except Exception as error:  # each back end has errors of its own, and none may end the node
            reason = self.location.without_secrets(_reason_of(error))
            raise NetworkError(f"it cannot be {verb} ({reason})") from None


def mirrored_version(mirror: str, invite: Invite) -> int:
    """Return the newest version in a mirror, after checking its head and its index. Raises if it cannot be read."""
    bucket = EncryptedBucket(Location.parse(mirror), invite)
    try:
        head = open_head(bucket.read(HEAD, MAX_HEAD_BYTES), invite.root_key)
        open_index(bucket.read(index_name(invite, head), MAX_INDEX_BYTES), head.seal, invite.root_key)
    except NetworkError as error:
        raise NetworkError(describe_problem(bucket.location, error)) from None
    except FormatError as error:
        raise FormatError(describe_problem(bucket.location, error)) from None
    return head.seal.position.version


def index_name(invite: Invite, head: Head) -> str:
    """Return the name of the index to which a head points."""
    return name_of(invite, head.seal, "index", head.number)


def describe_problem(location: Location, cause: object) -> str:
    """Put the mirror's location before a cause. That is why this package's errors call the mirror "it"."""
    return f"the mirror at {location}: {cause}"


def _reason_of(error: Exception) -> str:
    """Describe a back end's error, even one that has no message."""
    message = getattr(error, "strerror", None) or str(error)
    if message:
        return str(message)
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return type(error).__name__
