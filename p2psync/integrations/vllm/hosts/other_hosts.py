"""The first host's side of a vLLM that has several."""

import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, cast

import p2psync
from p2psync.codec.packing import conform
from p2psync.errors import EngineError, Error, UsageError
from p2psync.integrations.serving.engine import RestartNeeded, ServeContext
from p2psync.integrations.serving.proof import Proof
from p2psync.integrations.vllm.hosts import link
from p2psync.integrations.vllm.hosts.layout import HostLayout
from p2psync.integrations.vllm.hosts.link import LINK_FAULTS, Held, HostHello, HostLink, HostReply, HostRequest
from p2psync.integrations.vllm.messages import Action, WorkerResult
from p2psync.ipc.lease import Lease
from p2psync.protocol.records import Position
from p2psync.store.memory.changeset import ChangeSet

logger = logging.getLogger("p2psync")

T = TypeVar("T")

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.01
_ANSWER_SECONDS = 120.0
_PATIENCE_SECONDS = 3600.0  # for the requests below
_READING_THE_WEIGHTS = link.Launch | link.CheckHeld | link.Alter
_MOST_HELD_SECONDS = 60.0  # for which this node is kept from later versions, for a host that is behind
_SILENT_SECONDS = 10.0  # of waiting for another host, before the user is told


class OtherHosts:
    """The links to the other hosts, for one start of vLLM. With one host there are none, and it does nothing.

    `VllmEngine` owns it. Any thread may call `check`, and one calls the rest.
    """

    def __init__(self, layout: HostLayout, context: ServeContext) -> None:
        self._layout = layout
        self._context = context
        self._links: dict[int, HostLink] = {}
        self._asking = threading.Lock()
        self._lost: Error | None = None

    def meet(self) -> None:
        """Waits until the `serve` of every other host has dialled this one."""
        if self._layout.count == 1:
            return
        host, port = self._layout.link_address
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UsageError(
                f"the other hosts cannot be met at {host}, port {port}: {error.strerror}. "
                "--master-addr must be this host's, and the second port after --master-port must be free"
            ) from error
        self._context.say(f"Waiting for 'p2psync serve' on vLLM's other hosts, at {host}, port {port}")
        arrivals = queue.SimpleQueue[tuple[HostHello, HostLink]]()
        with listener:
            listener.settimeout(_POLL_SECONDS)
            while len(self._links) < self._layout.count - 1:
                self._context.session.status()  # raises if the node has gone
                with suppress(TimeoutError):
                    threading.Thread(target=self._greet, args=[listener.accept()[0], arrivals], daemon=True).start()
                while not arrivals.empty():
                    self._admit(*arrivals.get())

    @contextmanager
    def holding(self, engines_root: bytes, on_wait: Callable[[Position], None]) -> Iterator[Lease]:
        """Gives a lease while every host keeps its node at that version.

        A host that is ahead waits for the others. `on_wait` is called meanwhile, with the version that they need.
        """
        session = self._context.session
        tell_at = time.monotonic() + _SILENT_SECONDS
        with ExitStack() as own:
            own.callback(self._release)
            leasing = own.enter_context(ExitStack())
            lease = None
            while True:
                if lease is None:
                    lease = leasing.enter_context(session.lease("apply", engines_root))
                    let_go_at = time.monotonic() + _MOST_HELD_SECONDS
                held = self._ask_all(link.Hold(lease.position, engines_root), cast(Any, Held | None))
                differing = [rank for rank, it in held.items() if it != Held(lease.position, lease.root)]
                if not differing:
                    yield lease
                    return
                needed = max([lease.position, *(it.position for it in held.values() if it is not None)])
                is_behind = needed > lease.position
                on_wait(needed)
                if time.monotonic() > tell_at:
                    tell_at = math.inf
                    slow = 0 if is_behind else differing[0]
                    logger.warning("vLLM waits for host %d, whose node lacks version %d", slow, needed.version)
                if is_behind or time.monotonic() > let_go_at:
                    lease = None
                    leasing.close()
                    wait_briefly(self._context, needed)
                time.sleep(_RETRY_SECONDS)

    def launch(self, will_prove: bool) -> list[str]:
        """Starts vLLM on the other hosts, and returns the parts of the model that a proof can alter there."""
        parts = self._ask_all(link.Launch(self._context.takes_rollouts, will_prove), list[str])
        return [part for own in parts.values() for part in own]

    def check_held(self, action: Action) -> None:
        self._ask_all(link.CheckHeld(action), NoneType)

    @contextmanager
    def lending(self, action: Action, has_changes: bool) -> Iterator[list[WorkerResult]]:
        """Has the other hosts offer their workers the same task. Their results are in the list after the block."""
        results: list[WorkerResult] = []
        self._ask_all(link.Lend(action, has_changes), NoneType)
        yield results
        for own in self._ask_all(link.Collect(), list[WorkerResult]).values():
            results += own

    def alter(self, part: str | None) -> None:
        self._ask_all(link.Alter(part), NoneType)

    def tell_resumed(self, position: Position) -> None:
        self._ask_all(link.Resumed(position), NoneType)

    def check(self) -> None:
        """Raises if another host's vLLM or `serve` has ended."""
        if self._asking.acquire(blocking=False):
            try:
                for rank, line in self._links.items():
                    if self._lost is None and line.has_message():
                        self._lost = _error_in(self._next_reply(rank), rank)
            finally:
                self._asking.release()
        if self._lost is not None:
            raise type(self._lost)(*self._lost.args)

    def close(self) -> None:
        """Each other host then stops its part of vLLM, and dials again."""
        with self._asking:
            self._lost = self._lost or EngineError("vLLM was stopped")
            for line in self._links.values():
                line.close()

    def _greet(self, tcp: socket.socket, arrivals: "queue.SimpleQueue[tuple[HostHello, HostLink]]") -> None:
        try:
            line = HostLink(tcp, self._context.invite, is_first_host=True)
            arrivals.put((line.receive(HostHello), line))
        except (*LINK_FAULTS, Error):
            logger.warning("a host that does not have this swarm's invite was turned away from vLLM")

    def _admit(self, hello: HostHello, line: HostLink) -> None:
        expected = HostHello(p2psync.__version__, hello.rank, self._layout.count)
        if hello != expected or not 0 < hello.rank < hello.count:
            raise UsageError(f"host {hello.rank} must have the same --nnodes and the same p2psync as this one")
        self._links[hello.rank] = line  # in place of any from before that host started again

    def _release(self) -> None:
        with suppress(Error):
            self._ask_all(link.Release(), NoneType)

    def _ask_all(self, request: HostRequest, schema: type[T]) -> dict[int, T]:
        """The hosts work on it at the same time."""
        self.check()
        with self._asking:
            for line in self._links.values():
                with suppress(*LINK_FAULTS):  # the missing reply tells of it
                    line.send(request)
            seconds = _PATIENCE_SECONDS if isinstance(request, _READING_THE_WEIGHTS) else _ANSWER_SECONDS
            replies = {rank: self._next_reply(rank, seconds) for rank in self._links}
        for rank, reply in replies.items():
            if error := _error_in(reply, rank):
                raise error
        return {rank: conform(reply.value, schema, "another host's reply") for rank, reply in replies.items()}

    def _next_reply(self, rank: int, seconds: float = 0.0) -> HostReply:
        try:
            if not self._links[rank].has_message(seconds):
                raise TimeoutError
            return self._links[rank].receive(HostReply)
        except LINK_FAULTS:
            self._lost = EngineError(f"'p2psync serve' on host {rank} has stopped, or does not answer")
            raise self._lost from None


class HostsProof(Proof):
    """A proof that all hosts take part in. Each is also proved alone, or one that no update reaches would go unseen."""

    def __init__(self, lease: Lease, folder: Path, layout: HostLayout, hosts: OtherHosts) -> None:
        super().__init__(lease, folder, whole_of(layout.rank))
        self._hosts = hosts
        self.others_parts: list[str] = []
        self.hosts_to_prove = 0  # none with replicas, since a probe reaches only one of those

    def parts(self) -> list[str]:
        return list(dict.fromkeys([*super().parts(), *self.others_parts, *map(whole_of, range(self.hosts_to_prove))]))

    @contextmanager
    def altering(self, part: str) -> Iterator[tuple[Lease, ChangeSet]]:
        try:
            self._hosts.alter(part)
            with super().altering(part) as altered:
                yield altered
        finally:
            self._hosts.alter(None)


def whole_of(rank: int) -> str:
    """The name of all that one host holds, as a part of the model in a proof."""
    return f"tensors on host {rank}"


def wait_briefly(context: ServeContext, needed: Position) -> bool:
    """Returns whether the node has this version or a later one within a second."""
    return any(it.position is not None and it.position >= needed for it in context.session.watch(1.0))


def _error_in(reply: HostReply, rank: int) -> Error | None:
    if reply.failure is None:
        return None
    return (RestartNeeded if reply.needs_restart else EngineError)(f"on host {rank}, {reply.failure.message}")
