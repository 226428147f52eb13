"""SGLang as the engine of `p2psync serve`."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.engine import Engine, Overtaken, RestartNeeded, ServeContext
from p2psync.integrations.serving.engine_folder import engine_folder, remove_models, write_model
from p2psync.integrations.serving.engine_process import MODEL, EngineProcess, check_program, with_model
from p2psync.integrations.serving.proof import Proof, ProofError, probe_tokens
from p2psync.integrations.serving.shared_lease import SharedLease
from p2psync.integrations.sglang import rollouts, routes
from p2psync.integrations.sglang.command import SglangCommand, check_release, find_refused
from p2psync.integrations.sglang.gate_setup import GateCommand, GateSetup
from p2psync.integrations.sglang.updater import SglangUpdater
from p2psync.integrations.sglang.version_checks import SglangVersion
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import position_name
from p2psync.tensors.casting.roundable import describe_rounding

_START_SECONDS = 3600.0
_POLL_SECONDS = 0.05
_UNSTATED_VOCABULARY = 256
_ABILITIES = Ability.EXCHANGES | Ability.CONSTRAINTS | Ability.PREFIX_CACHE | Ability.BATCHES_SEEDED
_USUAL_CAPACITY = 256  # SGLang queues what it has no room for
# With the first, logprobs would ignore the temperature. The second picks a server with other routes.
ENVIRONMENT = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_RUST_SERVER": "0"}
COMMAND_CHECKS = ("prepare_server_args",)


class SglangEngine(Engine):
    """Owns one SGLang process and its folder. Its gate is open only while it holds a whole version.

    SGLang loads the first version by itself. Later ones come through `SglangUpdater` if that has passed the proof, and
    otherwise each needs a restart.
    """

    slots = 4
    offer = Offer(_ABILITIES, _USUAL_CAPACITY)

    def __init__(self, command: list[str], api_key: str | None = None, is_open_allowed: bool = False) -> None:
        self._command = SglangCommand(command, api_key, is_open_allowed)
        check_program(command)
        given = self._command.given
        _check_port(given.host, given.port)
        self._gate_setup = GateSetup(self._command.user_keys)
        self._client = routes.SglangClient(
            given.host, given.port, self._gate_setup.secret, self._gate_setup.admin_secret
        )
        self._context: ServeContext | None = None
        self._process: EngineProcess | None = None
        self._shared_lease: SharedLease | None = None
        self._started_with: SglangVersion | None = None
        self._updater: SglangUpdater | None = None
        self._why_unproved: str | None = None
        self._serving = NOTHING

    def start(self, context: ServeContext) -> Position:
        self._context = context
        self._command.check(context.takes_rollouts)
        folder = engine_folder(context.session.home)
        remove_models(context.session.home)
        with ExitStack() as proving:
            proof = None
            with context.session.lease() as lease:
                path = write_model(context.session.home, lease)  # first, since it checks the node's copy
                self._started_with = SglangVersion(lease)
                words = self._command.words(self._started_with.dtype, position_name(lease.position))
                self._why_unproved = context.failed_proof.count_start(self._started_with.architecture)
                if self._why_unproved is None:
                    proof = proving.enter_context(closing(Proof(lease, folder)))
            settings = self._launch(words, path, folder)
            if proof is not None:
                self._updater = self._prove(proof, settings)
        with context.session.lease() as latest:  # which is refused if the weights' key has been replaced meanwhile
            is_behind = latest.position != lease.position
        if not is_behind:
            return self._open(lease.position)
        try:
            return self.update()
        except RestartNeeded as cause:
            raise Overtaken(cause, lease.position, partial(self._open, lease.position)) from cause

    def update(self) -> Position:
        """Goes to the node's version by writing all of its weights."""
        assert self._context is not None and self._started_with is not None
        with self._closing_on_failure(), self._context.session.lease() as lease:
            self._started_with.check_takes(lease)
            if self._updater is None:
                raise RestartNeeded(f"updates have failed their proof: {self._why_unproved}")
            self._updater.write(lease)
            return self._open(lease.position)

    def reload(self) -> Position:
        assert self._context is not None
        self._context.session.report_damage()  # the fault may have been in the node's copy, which it then checks
        return self.update()

    def check(self) -> None:
        if self._process is not None:
            self._process.check()

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        if self._started_with is None or self._serving == NOTHING:
            raise EngineError("SGLang holds no version just now")
        limits = rollouts.ModelLimits(self._started_with.vocabulary or None, self.offer.context)
        return rollouts.generate(self._client, request, limits, self._serving, asker)

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
        if self._shared_lease is not None:
            self._shared_lease.close()
        if self._context is not None:
            remove_models(self._context.session.home)

    def _launch(self, words: list[str], model: Path, folder: Path) -> dict[str, Any]:
        """Starts SGLang, and returns its settings once it has loaded `model` and warmed up."""
        assert self._context is not None and self._started_with is not None
        flags, environment = self._gate_setup.prepare(folder / "access")
        self._shared_lease = SharedLease(self._context.session.home, "SGLang")
        environment |= ENVIRONMENT | self._shared_lease.environment
        self._process = EngineProcess("SGLang", [*with_model(words, model), *flags], environment, COMMAND_CHECKS)
        settings: dict[str, Any] = json.loads(self._wait_for(routes.INFO))
        check_release(str(settings.get("version")))
        if settings.get("model_path") != str(model):
            raise UsageError(f"SGLang serves {settings.get('model_path')!r}: give it --model-path {MODEL}")
        if not self._client.has_gate():
            raise UsageError("SGLang has not loaded p2psync's plugin: install p2psync into SGLang's environment")
        # The command has been checked, so SGLang has derived any such setting from the version.
        is_as_published = self._started_with.is_block_fp8 and settings.get("quantization") == "fp8"
        derived = settings | {"quantization": None} if is_as_published else settings
        if refusal := find_refused(derived, self._context.takes_rollouts):
            raise EngineError(refusal)
        if self._context.takes_rollouts and not settings.get("enable_deterministic_inference"):
            self._context.say("SGLang ignores the seeds of rollouts unless it has --enable-deterministic-inference")
        capacity = min(settings.get("max_running_requests") or _USUAL_CAPACITY, _USUAL_CAPACITY)
        self.offer = Offer(_ABILITIES, capacity, settings.get("max_req_input_len") or 0)
        self._wait_for(routes.READY)
        return settings

    def _prove(self, proof: Proof, settings: dict[str, Any]) -> SglangUpdater:
        assert self._context is not None and self._started_with is not None and self._shared_lease is not None
        updater = SglangUpdater(self._client, self._shared_lease, settings["tp_size"], self._started_with.roundable)
        probe = probe_tokens(self._started_with.vocabulary or _UNSTATED_VOCABULARY, settings.get("max_req_input_len"))
        try:
            with self._closing_on_failure():
                updater.prove(proof, probe, self._context.session)
        except ProofError as error:
            self._context.failed_proof.note(self._started_with.architecture, str(error))
            self._context.say(f"SGLang is restarted for each version, because updates have failed their proof: {error}")
            raise RestartNeeded(f"updates have failed their proof: {error}") from error
        if updater.rounded:
            self._context.say(
                describe_rounding("SGLang", updater.rounded, self._started_with.roundable[updater.rounded[0]])
            )
        return updater

    def _open(self, position: Position) -> Position:
        self._client.tell_gate(GateCommand.OPEN)
        self._serving = position
        return position

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        assert self._process is not None
        try:
            yield
        except Exception:
            self._serving = NOTHING
            try:
                self._client.tell_gate(GateCommand.CLOSE)
            except EngineError:
                self._process.check(within=1.0)  # its exit explains more than a broken connection does
            raise

    def _wait_for(self, path: str) -> bytes:
        assert self._process is not None
        give_up_at = time.monotonic() + _START_SECONDS
        while (reply := self._client.poll(path)) is None:
            self._process.check(within=_POLL_SECONDS)
            if time.monotonic() > give_up_at:
                raise EngineError(f"SGLang has not answered {path} in {_START_SECONDS / 60:.0f} minutes")
        return reply


def _check_port(host: str, port: int) -> None:
    """Refuses a port that is in use, since the requests for this SGLang would go to whatever listens there."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"SGLang cannot listen on {host!r}, port {port}: {error.strerror}") from error
