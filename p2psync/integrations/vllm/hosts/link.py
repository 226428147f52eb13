"""The connection on which the first host's `serve` asks another's, and the requests on it."""

import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TypeAlias, TypeVar

from p2psync.codec.packing import Packed, pack, unpack
from p2psync.integrations.vllm.messages import Action
from p2psync.ipc.status import Failure
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import Position

T = TypeVar("T")

LINK_FAULTS = (OSError, EOFError, AuthenticationError)

_MOST_BYTES = 16 << 20
_GREETING_SECONDS = 10.0
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # so a host that vanishes is missed in 30 s


class HostHello(Packed, frozen=True):
    """What a host says first."""

    release: str  # of p2psync
    rank: int
    count: int


class Hold(Packed, frozen=True, tag=True):
    """Keeps the node at its version, if that soon is this one or a later one. Answered by a `Held`, or by None."""

    at_least: Position
    engines_root: bytes  # of what the workers hold, or empty


class Held(Packed, frozen=True):
    """The version at which a host keeps its node."""

    position: Position
    root: bytes


class Release(Packed, frozen=True, tag=True):
    """Lets the node move on."""


class Launch(Packed, frozen=True, tag=True):
    """Starts vLLM on the held version. Answered by the parts of the model that a proof can alter there."""

    takes_rollouts: bool
    will_prove: bool


class CheckHeld(Packed, frozen=True, tag=True):
    """Asks whether the workers can be given the held version for this action. It comes before the pause."""

    action: Action


class Lend(Packed, frozen=True, tag=True):
    """Offers the host's workers the held version, or the proof's, until a `Collect`."""

    action: Action
    has_changes: bool  # for a proof. Of the held version, each host lends the changes that it has checked


class Collect(Packed, frozen=True, tag=True):
    """Ends a `Lend`. Answered by each worker's result."""


class Alter(Packed, frozen=True, tag=True):
    """Alters a part of the proof's version, or with None puts it back."""

    part: str | None


class Resumed(Packed, frozen=True, tag=True):
    """Says which version vLLM now serves."""

    position: Position


HostRequest: TypeAlias = Hold | Release | Launch | CheckHeld | Lend | Collect | Alter | Resumed


class HostReply(Packed, frozen=True):
    """The answer to a request. A host whose vLLM has ended sends a failure unasked."""

    value: object = None
    failure: Failure | None = None
    needs_restart: bool = False


class HostLink:
    """One end of a connection, on which both hosts have shown that they have the swarm's invite.

    Its methods raise `LINK_FAULTS`.
    """

    def __init__(self, tcp: socket.socket, invite: str, is_first_host: bool) -> None:
        tcp.settimeout(None)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._connection: Any = Connection(tcp.detach())
        if not is_first_host and not self.has_message(_GREETING_SECONDS):
            raise TimeoutError
        key = Invite.decode(invite).subkey("engine hosts")
        for challenge in (deliver_challenge, answer_challenge)[:: 1 if is_first_host else -1]:
            challenge(self._connection, key)

    def send(self, message: HostHello | HostRequest | HostReply) -> None:
        self._connection.send_bytes(pack(message))

    def has_message(self, within: float = 0.0) -> bool:
        return bool(self._connection.poll(within))

    def receive(self, schema: type[T]) -> T:
        return unpack(self._connection.recv_bytes(_MOST_BYTES), schema, "a message from another of vLLM's hosts")

    def close(self) -> None:
        self._connection.close()
