"""How two connected peers prove the swarm secret to each other, and agree on a format."""

import hmac
from typing import Annotated

import msgspec

from p2psync.codec.packing import Packed, pack, unpack
from p2psync.errors import InviteError
from p2psync.protocol.invite import Invite

FORMATS = (1, 2)
PUNCH = "punch"
SITES = "sites"
PASS_ON = "pass-on"
FEATURES = (PUNCH, SITES, PASS_ON)
MAX_HELLO_BYTES = 4096


class Hello(Packed, frozen=True):
    """The first message that each side sends on a connection."""

    formats: tuple[int, ...]
    features: tuple[str, ...]
    proof: bytes  # empty in a refusal
    boot: Annotated[bytes, msgspec.Meta(max_length=16)]  # new at each start, so that dead connections can be told
    observed: Annotated[str, msgspec.Meta(max_length=400)] = ""  # the address at which the sender sees the receiver


def make_refusal(formats: tuple[int, ...] = FORMATS) -> bytes:
    return pack(Hello(formats, (), b"", b""))


def make_hello(
    invite: Invite, sender: str, receiver: str, boot: bytes, observed: str = "", formats: tuple[int, ...] = FORMATS
) -> bytes:
    return pack(Hello(formats, FEATURES, _proof(invite, sender, receiver), boot, observed))


def check_hello(data: bytes, invite: Invite, sender: str, receiver: str, formats: tuple[int, ...] = FORMATS) -> Hello:
    """Decode a peer's hello. Raises `InviteError` if it shares no format with this node, or its proof is wrong."""
    hello = unpack(data, Hello, "the handshake")
    if not set(hello.formats) & set(formats):
        older = "this node" if max(hello.formats, default=0) > max(FORMATS) else "that node"
        raise InviteError(f"it speaks another format of the protocol: upgrade p2psync on {older}")
    if not hmac.compare_digest(hello.proof, _proof(invite, sender, receiver)):
        raise InviteError("it belongs to another swarm, or has another secret, than this invite")
    return hello


def _proof(invite: Invite, sender: str, receiver: str) -> bytes:
    """An HMAC of both peer ids under the swarm's secret.

    Noise has proved those ids, so the proof is useless to anyone who overhears or is sent it.
    """
    return hmac.digest(invite.subkey("handshake"), f"{sender} {receiver}".encode(), "sha256")
