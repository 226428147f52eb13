"""The HTTP routes for Prometheus and for health checks.

They have a thread and a loop of their own, so they answer while the node restores its weights, and can tell that its
loop hangs. prometheus-client's own server would start a thread for every connection, with no limit and no deadline.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from p2psync.bounded import BoundedDict
from p2psync.errors import NetworkError
from p2psync.ipc.status import NodeStatus
from p2psync.node.monitoring.metrics import exposition
from p2psync.node.monitoring.readiness import why_not_ready
from p2psync.protocol.addresses import parse_address
from p2psync.system.listening import address_of, open_port

MAX_CLIENTS = 64
MAX_REQUEST_BYTES = 16 << 10

_CLIENT_SECONDS = 10.0
_LOOP_SECONDS = 5.0
# This thread shares the GIL with the node's, and these pauses bound its share.
_BETWEEN_CLIENTS_SECONDS = 0.005
_BETWEEN_READS_SECONDS = 0.1
_BETWEEN_SCRAPES_SECONDS = 0.05
_ROUTES = ("/metrics", "/healthz", "/readyz")


class _HttpResponse(NamedTuple):
    """What a route answers."""

    code: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def _text(code: HTTPStatus, line: str) -> _HttpResponse:
    return _HttpResponse(code, f"{line}\n".encode(errors="backslashreplace"))


class MetricsServer:
    """Serves `/metrics`, `/healthz` and `/readyz` from the node's status.

    It owns the port and a thread, and serves from the moment that `main` makes it. Until the service calls `attach`,
    it answers that the node is starting.
    """

    def __init__(self, address: str) -> None:
        try:
            self._listener = open_port(parse_address(address), None)
        except NetworkError as error:
            raise NetworkError(f"metrics cannot be served: {error}") from error
        bound = address_of(self._listener)
        self.url = f"http://[{bound.host}]:{bound.port}" if bound.kind == "ip6" else f"http://{bound.host}:{bound.port}"
        self._ask_node: Callable[[], NodeStatus] | None = None
        self._clients = BoundedDict[trio.CancelScope, None](MAX_CLIENTS, on_evict=lambda scope, _: scope.cancel())
        self._asking = trio.CapacityLimiter(1)
        self._scraping = trio.Lock()
        threading.Thread(target=trio.run, args=[self._accept], daemon=True).start()

    def attach(self, status: Callable[[], NodeStatus]) -> None:
        """Start answering from `status`. Call this on the network loop, where `status` will then run."""
        self._ask_node = partial(trio.from_thread.run_sync, status, trio_token=trio.lowlevel.current_trio_token())

    async def _accept(self) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener))
        async with trio.open_nursery() as nursery:
            while True:
                with suppress(OSError):  # descriptors may run out
                    nursery.start_soon(self._serve, await listener.accept())
                await trio.sleep(_BETWEEN_CLIENTS_SECONDS)

    async def _serve(self, stream: trio.SocketStream) -> None:
        """Answer one request. With too many clients the oldest goes, so idle ones cannot keep a probe out."""
        with stream.socket, trio.move_on_after(_CLIENT_SECONDS) as scope:
            self._clients[scope] = None
            try:
                with suppress(trio.BrokenResourceError):
                    await self._exchange(stream)
            finally:
                self._clients.pop(scope, None)

    async def _exchange(self, stream: trio.SocketStream) -> None:
        http = h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
        is_head = False
        try:
            http.receive_data(await stream.receive_some(MAX_REQUEST_BYTES))
            while (request := http.next_event()) is h11.NEED_DATA:
                await trio.sleep(_BETWEEN_READS_SECONDS)
                http.receive_data(await stream.receive_some(MAX_REQUEST_BYTES))
        except h11.RemoteProtocolError:
            answer = _text(HTTPStatus.BAD_REQUEST, "that is not an HTTP request, or is too long")
        else:
            if not isinstance(request, h11.Request):
                return
            is_head = request.method == b"HEAD"
            answer = await self._answer(request.method, request.target.partition(b"?")[0].decode("latin-1"))
        headers = [
            ("Content-Type", answer.content_type),
            ("Content-Length", str(len(answer.body))),
            ("Connection", "close"),
        ]
        head = http.send(h11.Response(status_code=answer.code, reason=answer.code.phrase, headers=headers))
        await stream.send_all(head + (b"" if is_head else answer.body))

    async def _answer(self, method: bytes, path: str) -> _HttpResponse:
        if path not in _ROUTES:
            return _text(HTTPStatus.NOT_FOUND, f"the routes are {', '.join(_ROUTES)}")
        if method not in (b"GET", b"HEAD"):
            return _text(HTTPStatus.NOT_IMPLEMENTED, "use GET")
        if self._ask_node is None:
            code = HTTPStatus.OK if path == "/healthz" else HTTPStatus.SERVICE_UNAVAILABLE
            return _text(code, "the node is starting, and restoring its weights from disk")
        if path != "/metrics":
            return await self._from_status(self._ask_node, path)
        async with self._scraping:
            answer = await self._from_status(self._ask_node, path)
            await trio.sleep(_BETWEEN_SCRAPES_SECONDS)
            return answer

    async def _from_status(self, ask_node: Callable[[], NodeStatus], path: str) -> _HttpResponse:
        with trio.move_on_after(_LOOP_SECONDS):
            status = await trio.to_thread.run_sync(ask_node, abandon_on_cancel=True, limiter=self._asking)  # type: ignore[call-arg]  # stale trio-stubs
            if path == "/metrics":
                return _HttpResponse(HTTPStatus.OK, exposition(status), "text/plain; version=0.0.4; charset=utf-8")
            if path == "/healthz":
                return _text(HTTPStatus.OK, "live")
            if status.ready:
                return _text(
                    HTTPStatus.OK,
                    f"ready at version {status.version}" if status.holds_weights else "ready, without weights",
                )
            return _text(HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {why_not_ready(status)}")
        return _text(HTTPStatus.SERVICE_UNAVAILABLE, f"the node's loop has not answered for {_LOOP_SECONDS:g} s")
