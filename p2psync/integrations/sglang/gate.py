"""In SGLang's HTTP server: a plugin that decides who is answered, and when.

SGLang's own keys are two secrets that only `serve` knows, so nobody else gets in if the plugin does not load. The gate
checks a caller's key, and passes the request on under one of those secrets.
"""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from p2psync.integrations.serving.api_keys import bears_key
from p2psync.integrations.sglang.gate_setup import GATE_PATH, KEYS_VARIABLE, GateCommand, UserKeys

_PREFLIGHT_HEADERS = {b"origin", b"access-control-request-method"}


def install() -> None:
    """The plugin's entry point. SGLang adds its own check of keys last of all, so the gate goes on straight after."""
    from sglang.srt.utils import auth

    users = msgspec.json.decode(os.environ[KEYS_VARIABLE], type=UserKeys)
    add_own_check = auth.add_api_key_middleware
    level_of = auth._get_auth_level_from_app_and_scope

    def add_both(app: Any, **keys: Any) -> None:
        def is_admin_route(scope: Scope) -> bool:
            return bool(level_of(app, scope) != auth.AuthLevel.NORMAL)

        def make_gate(inner: ASGIApp) -> Gate:
            # From release 1.0 on, SGLang adds its check before it has read its keys, and says how to get them later.
            get_keys = keys.get("get_keys", lambda: (keys["api_key"], keys["admin_api_key"]))
            secret, admin_secret = get_keys()
            return Gate(inner, users, secret, admin_secret, is_admin_route)

        add_own_check(app, **keys)
        app.add_middleware(make_gate)

    auth.add_api_key_middleware = add_both


class Gate:
    """ASGI middleware around all of SGLang's routes, which checks keys and obeys each `GateCommand` from `serve`.

    It is closed until OPEN, and again after CLOSE: users then get 503. Apart from that, it is holding from HOLD until
    any other command: new requests then wait, except for the admin calls of `serve`.
    """

    def __init__(
        self, app: ASGIApp, users: UserKeys, secret: str, admin_secret: str, is_admin_route: Callable[[Scope], bool]
    ) -> None:
        self._app = app
        self._users = users
        self._secret = secret
        self._admin_secret = admin_secret
        self._is_admin_route = is_admin_route
        self._is_open = False
        self._is_not_holding = asyncio.Event()
        self._is_not_holding.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_preflight(scope):
            await self._app(scope, receive, send)
        elif bears_key(scope["headers"], self._admin_secret):  # `serve`, as it updates
            await self._handle_command(scope)(scope, receive, send)
        elif bears_key(scope["headers"], self._secret):  # its probe and rollouts, and SGLang's own warm-up
            await self._is_not_holding.wait()
            await self._app(scope, receive, send)
        else:
            await self._answer_user(scope, receive, send)

    def _handle_command(self, scope: Scope) -> ASGIApp:
        _, found, word = scope["path"].partition(GATE_PATH)
        if not found:
            return self._app
        command = GateCommand(word)
        if command in (GateCommand.OPEN, GateCommand.CLOSE):
            self._is_open = command is GateCommand.OPEN
        if command is GateCommand.HOLD:
            self._is_not_holding.clear()
        else:
            self._is_not_holding.set()
        return JSONResponse({})

    async def _answer_user(self, scope: Scope, receive: Receive, send: Send) -> None:
        secret = self._secret_for(scope)
        if secret is None:
            await _refuse(scope, 401, "the API key is missing or wrong")(scope, receive, send)
            return
        await self._is_not_holding.wait()
        if not self._is_open:
            await _refuse(scope, 503, "the server holds no version just now")(scope, receive, send)
            return

        async def send_without_secrets(message: Message) -> None:
            """/server_info shows them. They keep their length, which a header has stated."""
            if body := message.get("body"):
                for each in (self._secret, self._admin_secret):
                    body = body.replace(each.encode(), b"*" * len(each))
                message = {**message, "body": body}
            await send(message)

        headers = [(name, value) for name, value in scope["headers"] if name != b"authorization"]
        headers.append((b"authorization", f"Bearer {secret}".encode()))
        await self._app({**scope, "headers": headers}, receive, send_without_secrets)

    def _secret_for(self, scope: Scope) -> str | None:
        """Returns the secret to pass the request on with, or None if the caller's key is wrong.

        SGLang itself turns the plain secret away from its admin routes.
        """
        admin_key = self._users.admin_key
        if admin_key is not None and bears_key(scope["headers"], admin_key) and self._is_admin_route(scope):
            return self._admin_secret
        is_health = scope["path"] in ("/health", scope.get("root_path", "") + "/health")
        if is_health or not self._users.keys or any(bears_key(scope["headers"], key) for key in self._users.keys):
            return self._secret
        return None


def _is_preflight(scope: Scope) -> bool:
    """Whether it is a browser's CORS preflight, which has no key. SGLang's middleware answers it before any route."""
    return scope.get("method") == "OPTIONS" and dict(scope["headers"]).keys() >= _PREFLIGHT_HEADERS


def _refuse(scope: Scope, status: int, reason: str) -> ASGIApp:
    async def close_socket(_: Scope, __: Receive, send: Send) -> None:
        await send({"type": "websocket.close"})

    return close_socket if scope["type"] == "websocket" else JSONResponse({"error": reason}, status)
