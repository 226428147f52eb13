"""The public members that `Publisher` and `Subscriber` share."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Any, Self

import msgspec

from p2psync.client.local.session import Session
from p2psync.ipc.status import NodeStatus


class Client(ABC):
    """The base of `Publisher` and `Subscriber`: a context manager that has a session with the node of its home."""

    _session: Session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

    @property
    def addresses(self) -> list[str]:
        """Where the node listens: multiaddrs that end in its peer id."""
        return self._status().addresses

    def status(self) -> dict[str, Any]:
        """What `p2psync status --json` prints."""
        status: dict[str, Any] = msgspec.to_builtins(self._status())
        return status

    def _status(self) -> NodeStatus:
        return self._session.status()

    @abstractmethod
    def close(self) -> None:
        """Stop the node, if this client started it."""
