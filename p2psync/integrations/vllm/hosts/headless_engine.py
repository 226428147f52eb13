"""The engine of `p2psync serve` on each host of a vLLM but the first."""

import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing import AuthenticationError
from typing import Any, assert_never, cast

import p2psync
from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, Error, NotReadyError, UsageError
from p2psync.integrations.serving.engine import Engine, RestartNeeded, ServeContext, ShareNeeded
from p2psync.integrations.serving.engine_folder import engine_folder, remove_models, write_model
from p2psync.integrations.serving.engine_process import EngineProcess, check_program, with_model
from p2psync.integrations.serving.proof import Proof
from p2psync.integrations.serving.shared_lease import LeaseLoan, SharedLease
from p2psync.integrations.vllm import launch, plugin_env
from p2psync.integrations.vllm.command import VllmCommand
from p2psync.integrations.vllm.hosts import link
from p2psync.integrations.vllm.hosts.layout import HostLayout
from p2psync.integrations.vllm.hosts.link import LINK_FAULTS, HostLink, HostReply
from p2psync.integrations.vllm.hosts.other_hosts import wait_briefly, whole_of
from p2psync.integrations.vllm.messages import WorkerResult, WorkerTask
from p2psync.integrations.vllm.own_copy import checked_names
from p2psync.integrations.vllm.version_checks import VllmVersion
from p2psync.ipc.lease import Lease
from p2psync.ipc.status import Failure
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home

_POLL_SECONDS = 0.2
_DIAL_SECONDS = 5.0


class HeadlessEngine(Engine):
    """Runs this host's workers, and does to them what the first host asks. It decides nothing by itself.

    A thread answers the first host, and owns the workers' processes and the leases. The supervisor's calls only wait
    for that to hear which version vLLM serves.
    """

    answers_requests = False

    def __init__(self, command: VllmCommand) -> None:
        check_program(command.words)
        self._command = command
        self._layout = HostLayout(command)
        self._installation = launch.survey(command.words)
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._has_news = threading.Event()
        self._serving: Position | None = None
        self._error: Exception | None = None
        self._process: EngineProcess | None = None
        self._proof: Proof | None = None
        self._held: Lease | None = None  # of the node
        self._proving: Lease | None = None  # of the proof's copy, as it is now
        self._loan: LeaseLoan | None = None
        self._running, self._holding, self._altering, self._lending = (ExitStack() for _ in range(4))

    def first_share(self, home: Home) -> tuple[str, ...] | None:
        return self._layout.first_share(home)

    def start(self, context: ServeContext) -> Position:
        self._context = context
        with context.session.lease() as lease:
            self._layout.check_share(context.session, lease)
        self._thread = threading.Thread(target=self._run, args=[self._dial()], daemon=True)
        self._thread.start()
        return self.update()

    def update(self) -> Position:
        self._has_news.wait()
        self._has_news.clear()
        self.check()
        assert self._serving is not None
        return self._serving

    def reload(self) -> Position:
        return self.update()

    def check(self) -> None:
        if self._error is not None:
            self._has_news.set()
            raise self._error

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        raise EngineError("only vLLM's first host takes requests")

    def close(self) -> None:
        self._is_closed = True
        if self._thread is not None:
            self._thread.join()

    def _dial(self) -> HostLink:
        host, port = self._layout.link_address
        self._context.say(f"Waiting for 'p2psync serve' on vLLM's first host, at {host}, port {port}")
        while True:
            self._context.session.status()  # raises if the node has gone
            try:
                line = HostLink(socket.create_connection((host, port), _DIAL_SECONDS), self._context.invite, False)
                line.send(link.HostHello(p2psync.__version__, self._layout.rank, self._layout.count))
                return line
            except AuthenticationError:
                raise UsageError(f"'p2psync serve' at {host}, port {port}, has another invite than this one") from None
            except LINK_FAULTS:
                time.sleep(_POLL_SECONDS)

    def _run(self, line: HostLink) -> None:
        with self._running, self._holding, self._altering, self._lending, closing(line):
            try:
                self._answer_all(line)
            except LINK_FAULTS:
                self._error = RestartNeeded("the first host has stopped vLLM, or cannot be reached")
            except Exception as error:  # the supervisor's thread raises it
                self._error = error
                with suppress(*LINK_FAULTS):
                    line.send(_reply_of(error))
            self._has_news.set()

    def _answer_all(self, line: HostLink) -> None:
        while not self._is_closed:
            if line.has_message(_POLL_SECONDS):
                request = line.receive(cast(Any, link.HostRequest))
                try:
                    reply = HostReply(self._answer(request))
                except (Error, OSError) as error:
                    if isinstance(request, link.Launch):
                        raise error if isinstance(error, Error) else EngineError(str(error)) from None
                    reply = _reply_of(error)
                line.send(reply)
            elif self._process is not None:
                self._process.check()

    def _answer(self, request: link.HostRequest) -> object:
        match request:
            case link.Hold():
                return self._hold(request)
            case link.Release():
                self._release()
            case link.Launch():
                return self._launch(request)
            case link.CheckHeld(action):
                assert self._held is not None
                self._names = checked_names(self._context.session, self._started_with, self._held, action)
            case link.Lend():
                self._lend(request)
            case link.Collect():
                self._lending.close()
                assert self._loan is not None
                return self._loan.each_result(WorkerResult)
            case link.Alter(part):
                self._alter(part)
            case link.Resumed(position):
                self._proving = None
                if self._proof is not None:
                    self._proof.close()
                self._serving = position
                self._has_news.set()
            case _:
                assert_never(request)
        return None

    def _hold(self, request: link.Hold) -> link.Held | None:
        if self._held is None or self._held.position < request.at_least:
            self._release()
            if not wait_briefly(self._context, request.at_least):
                return None
            try:
                self._held = self._holding.enter_context(self._context.session.lease("apply", request.engines_root))
            except NotReadyError:  # the node is mending its own copy
                return None
        return link.Held(self._held.position, self._held.root)

    def _release(self) -> None:
        self._lending.close()
        self._held = None
        self._holding.close()

    def _launch(self, request: link.Launch) -> list[str]:
        lease = self._held
        assert lease is not None
        home = self._context.session.home
        self._layout.check_share(self._context.session, lease)
        self._absent_layers = self._layout.absent_layers(lease)
        remove_models(home)
        self._running.callback(remove_models, home)
        checkpoint = write_model(home, lease)
        self._started_with = VllmVersion(lease)
        if request.will_prove:
            self._proof = self._running.enter_context(
                closing(Proof(lease, engine_folder(home), whole_of(self._layout.rank)))
            )
        self._shared_lease = self._running.enter_context(closing(SharedLease(home, "vLLM")))
        words = with_model(launch.with_flags(self._command, launch.headless_flags(request.takes_rollouts)), checkpoint)
        environment = launch.environment(self._installation) | self._shared_lease.environment
        environment[plugin_env.SECRET_VARIABLE] = "none"  # which turns the plug-in on; there is no control socket here
        self._context.say(f"Starting vLLM {self._installation.vllm} on version {lease.position.version}")
        self._process = EngineProcess("vLLM", words, environment, launch.COMMAND_CHECKS)
        self._running.callback(self._process.stop)
        return [] if self._proof is None else self._proof.parts()

    def _lend(self, request: link.Lend) -> None:
        lease = self._held
        names = self._names
        if lease is None:
            assert self._proof is not None
            lease = self._proving or self._proof.version
            lease = lease if request.has_changes else replace(lease, changes=None)
            names = self._started_with.names_in(self._started_with)
        self._lending.close()
        task = WorkerTask(request.action, names, self._absent_layers)
        self._loan = self._lending.enter_context(self._shared_lease.offering(lease, task))

    def _alter(self, part: str | None) -> None:
        assert self._proof is not None
        self._altering.close()
        if part is not None:
            self._proving, self._undoing = self._altering.enter_context(self._proof.altering(part))
        elif self._proving is not None:
            self._proving = replace(self._proof.version, changes=[self._undoing])


def _reply_of(error: Exception) -> HostReply:
    failure = Failure.of(error if isinstance(error, Error | OSError) else EngineError(repr(error)))
    return HostReply(None, failure, needs_restart=isinstance(error, RestartNeeded | ShareNeeded))
