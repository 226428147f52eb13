"""One swarm's objects in a bucket, encrypted. Each call blocks, and fails only with an error of p2psync's."""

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


class Vault:
    def __init__(self, location: Location, invite: Invite) -> None:
        self.location = location
        self.invite = invite
        self._cipher = MirrorCipher(invite)
        self._bucket = bucket_at(location, folder_of(invite))
        self.poll_seconds = self._bucket.poll_seconds

    def read(self, name: str, most: int) -> bytes:
        with self._failing_as("read"):
            try:
                data = self._bucket.read(name, most + OVERHEAD + 1)
            except FileNotFoundError:
                data = None
        if data is None:
            raise FormatError(
                "it holds no version of this swarm yet" if name == HEAD else f"its object {name} is missing"
            )
        if len(data) > most + OVERHEAD:
            raise FormatError(f"its object {name} is longer than it can be")
        return self._cipher.decrypt(name, data)

    def write(self, name: str, body: bytes) -> None:
        data = self._cipher.encrypt(name, body, secrets.token_bytes(SALT_BYTES))
        with self._failing_as("written"):
            self._bucket.write(name, data)

    def sizes(self) -> dict[str, int]:
        """Of the objects' bodies."""
        with self._failing_as("listed"):
            return {name: size - OVERHEAD for name, size in self._bucket.sizes().items()}

    def remove(self, name: str) -> None:
        with self._failing_as("pruned"):
            self._bucket.remove(name)

    def index_name(self, head: Head) -> str:
        return name_of(self.invite, head.seal, "index", head.number)

    @contextmanager
    def _failing_as(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each back end has errors of its own, and none may end the node
            reason = getattr(error, "strerror", None) or str(error)
            reason = reason or ("it does not answer" if isinstance(error, TimeoutError) else type(error).__name__)
            raise NetworkError(f"it cannot be {verb} ({self.location.without_secrets(str(reason))})") from None


def mirrored_version(mirror: str, invite: Invite) -> int:
    """The newest version in a mirror, by its signed head and its index. An `Error` says why it cannot be read."""
    vault = Vault(Location.parse(mirror), invite)
    try:
        head = open_head(vault.read(HEAD, MAX_HEAD_BYTES), invite.root_key)
        open_index(vault.read(vault.index_name(head), MAX_INDEX_BYTES), head.seal, invite.root_key)
    except (FormatError, NetworkError) as error:
        kind = NetworkError if isinstance(error, NetworkError) else FormatError
        raise kind(describe_trouble(vault.location, error)) from None
    return head.seal.position.version


def describe_trouble(location: Location, trouble: object) -> str:
    return f"the mirror at {location}: {trouble}"
