"""The key that a trainer signs with, and the grant that lets it."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol.records import Grant


@dataclass(frozen=True)
class Credentials:
    """A private key, and the root key's grant for it. The grant goes into every header and call that the key signs."""

    key: Ed25519PrivateKey
    grant: Grant | None = None  # None for the root key itself

    @property
    def generation(self) -> int:
        return 0 if self.grant is None else self.grant.generation

    @property
    def raw_grant(self) -> bytes:
        return b"" if self.grant is None else self.grant.raw
