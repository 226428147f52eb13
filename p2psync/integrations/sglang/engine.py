"""SGLang as a child of `p2psync serve`."""

import json
import socket
import time

from p2psync.client.local.session import Lease
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving import child
from p2psync.integrations.serving.engine import Engine, Site
from p2psync.integrations.sglang import handover, rollouts, routes
from p2psync.integrations.sglang.launch import Command, Model, check_release, check_settings
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home import position_name

_START_SECONDS = 3600.0
_POLL_SECONDS = 0.05
# With the first, logprobs would ignore the temperature. The second picks a server with other routes.
ENVIRONMENT = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_RUST_SERVER": "0"}


class SglangEngine(Engine):
    slots = 4

    def __init__(self, command: list[str]) -> None:
        self._command = Command(command)
        child.check_program(command)
        given = self._command.given
        _check_port(given.host, given.port)
        self._routes = routes.Routes(given.host, given.port, given.api_key, given.admin_api_key)
        self._site: Site | None = None
        self._child: child.Child | None = None
        self._model: Model | None = None
        self._workers, self._serving, self._is_update_open = 0, NOTHING, False

    def start(self, site: Site) -> Position:
        self._site, home = site, site.session.home
        check_settings(vars(self._command.given), site.takes_rollouts)
        child.remove_models(home)
        with site.session.lease() as lease:
            self._model = Model.of(lease)
            words = self._command.words(self._model.dtype, position_name(lease.position))
            path = child.write_model(home, lease)
        self._handover = child.engine_folder(home) / "handover"
        environment = ENVIRONMENT | {handover.FOLDER_VARIABLE: str(self._handover)}
        self._child = child.Child("SGLang", child.with_model(words, path), environment)
        settings = json.loads(self._wait_for(routes.INFO))
        check_release(str(settings.get("version")))
        if settings.get("model_path") != str(path):
            raise EngineError(f"SGLang serves {settings.get('model_path')!r}: give it --model-path {child.MODEL}")
        check_settings(settings, site.takes_rollouts)  # SGLang derives some from others, and from the model
        if site.takes_rollouts and not settings.get("enable_deterministic_inference"):
            site.say("SGLang ignores the seeds of rollouts unless it has --enable-deterministic-inference")
        self._workers = settings["tp_size"]
        # Even with no newer version: this shows now that the loader works, and that the model takes every tensor.
        position = self.update()
        self._wait_for(routes.READY)
        return position

    def update(self) -> Position:
        """Every update writes all weights. SGLang stays paused if it fails."""
        assert self._site is not None and self._model is not None and self._child is not None
        try:
            self._routes.control(routes.PAUSE)
            with self._site.session.lease() as lease:
                self._model.check_takes(lease)
                self._write(lease)
            self._routes.control(routes.RESUME)
        except EngineError:
            self._child.check(within=1.0)  # its exit explains more than a broken connection does
            raise
        self._serving = lease.position
        return lease.position

    def reload(self) -> Position:
        assert self._site is not None
        self._site.session.report_damage()  # the fault may have been in the node's copy, which it then checks
        return self.update()

    def check(self) -> None:
        if self._child is not None:
            self._child.check()

    def generate(self, request: Request) -> list[Rollout]:
        if self._model is None or self._serving == NOTHING:
            raise EngineError("SGLang has not started yet")
        return rollouts.generate(self._routes, request, self._model.config, self._serving)

    def close(self) -> None:
        if self._child is not None:
            self._child.stop()
        if self._site is not None:
            child.remove_models(self._site.session.home)

    def _write(self, lease: Lease) -> None:
        if not self._is_update_open:  # it stays open after a failure, and SGLang refuses a second
            self._routes.control(routes.BEGIN)
            self._is_update_open = True
        with handover.offering(self._handover, lease):
            self._routes.control(routes.load_call(self._workers, position_name(lease.position)))
            handover.check_receipts(self._handover, self._workers)
        self._routes.control(routes.END)
        self._is_update_open = False

    def _wait_for(self, path: str) -> bytes:
        assert self._child is not None
        give_up_at = time.monotonic() + _START_SECONDS
        while (reply := self._routes.poll(path)) is None:
            self._child.check(within=_POLL_SECONDS)
            if time.monotonic() > give_up_at:
                raise EngineError(f"SGLang has not answered {path} in {_START_SECONDS / 60:.0f} minutes")
        return reply


def _check_port(host: str, port: int) -> None:
    """Or the requests that are meant for this SGLang would go to whatever listens there."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"SGLang cannot listen on {host!r}, port {port}: {error.strerror}") from error
