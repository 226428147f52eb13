"""One running vLLM, and the control requests that `serve` sends it."""

import secrets
import select
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import NoneType
from typing import TypeVar

from p2psync.client.local.session import Session
from p2psync.client.rollouts.asker import Asker
from p2psync.codec.packing import conform
from p2psync.errors import EngineError
from p2psync.integrations.serving.engine_folder import write_model
from p2psync.integrations.serving.engine_process import EngineProcess
from p2psync.integrations.serving.messaging import receive, send
from p2psync.integrations.serving.shared_lease import SharedLease
from p2psync.integrations.vllm import messages, plugin_env
from p2psync.integrations.vllm.hosts.other_hosts import OtherHosts
from p2psync.integrations.vllm.launch import COMMAND_CHECKS
from p2psync.ipc import payloads
from p2psync.ipc.lease import Lease
from p2psync.ipc.requests import NodeReply
from p2psync.ipc.socket_path import socket_path
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Request, Rollout

T = TypeVar("T")

_PATIENCE_SECONDS = 3600.0  # for a vLLM that lives and says nothing; a large model takes many minutes to load
_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 5.0  # its sockets close a moment before it has an exit status


class VllmProcess:
    """Owns one vLLM's processes, the path of its control socket, and its `SharedLease`. `VllmEngine` calls it.

    vLLM does not listen on its port before the first `resume`.
    """

    def __init__(
        self,
        session: Session,
        command: list[str],
        environment: dict[str, str],
        hosts: OtherHosts,
        absent_layers: list[int],
    ) -> None:
        self._session = session
        self._hosts = hosts
        self._absent_layers = absent_layers
        self.position = NOTHING  # of the last `resume`
        self._secret = secrets.token_hex(32)
        self._paused_at = 0.0
        self.last_pause = 0.0  # in seconds, for which requests were last held up
        # No longer than the node's socket's name, which is known to fit.
        self._control_path = socket_path(session.home).with_suffix(".vllm").absolute()
        ours = {plugin_env.SECRET_VARIABLE: self._secret, plugin_env.CONTROL_SOCKET_VARIABLE: str(self._control_path)}
        with ExitStack() as cleanup:
            self._control_path.unlink(missing_ok=True)
            cleanup.callback(self._control_path.unlink, missing_ok=True)
            self._shared_lease = cleanup.enter_context(closing(SharedLease(session.home, "vLLM")))
            ours |= self._shared_lease.environment
            self._process = EngineProcess("vLLM", command, environment | ours, COMMAND_CHECKS)
            cleanup.callback(self._process.stop)
            self._cleanup = cleanup.pop_all()

    def wait_until_loaded(self) -> messages.VllmSettings:
        """Waits until vLLM has loaded its model and opened the control socket. Returns its settings."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while not self._control_path.exists():
            self._process.check(_CHECK_SECONDS)
            self._hosts.check()
            self._session.status()  # raises if the node has gone
            if time.monotonic() > give_up_at:
                raise EngineError(f"vLLM has not started p2psync's plug-in within {_PATIENCE_SECONDS:g} s")
        self._process.check(_CHECK_SECONDS)  # the socket has its name just before it listens
        self._settings = self.call(messages.Describe(), messages.VllmSettings)
        return self._settings

    def lend(self, lease: Lease, names: dict[str, str], action: messages.Action) -> list[messages.WorkerResult]:
        """Pauses vLLM, and has every worker do `action` with the lease's weights. Returns each one's result."""
        self.pause()
        return self._offer(lease, names, action)

    def _offer(self, lease: Lease, names: dict[str, str], action: messages.Action) -> list[messages.WorkerResult]:
        with (
            self._shared_lease.offering(lease, messages.WorkerTask(action, names, self._absent_layers)) as loan,
            self._hosts.lending(action, lease.changes is not None) as others,
        ):
            self.call(messages.WriteWeights(is_for_draft=action == "draft"), NoneType)
        return loan.results(self._settings.workers - len(others), messages.WorkerResult) + others

    def write(self, lease: Lease, names: dict[str, str], action: messages.Action) -> None:
        """Like `lend`, and a draft model that is part of the version follows."""
        self.lend(lease, names, action)
        if self._settings.draft == "follows":
            self._offer(lease, names, "draft")

    def load_adapter(self, lease: Lease) -> None:
        """Writes the lease's adapter to disk, then pauses vLLM and has it load that."""
        self._put_adapter(write_model(self._session.home, lease, "next"))

    def load_first_adapter(self, checkpoint: Path) -> None:
        """Has vLLM load the adapter from a copy of `checkpoint`, where it may still read its tokenizer."""
        self._put_adapter(Path(shutil.copytree(checkpoint, checkpoint.with_name("next"))))

    def _put_adapter(self, written: Path) -> None:
        """Loads the adapter under the same path for every version, since requests in progress name it by its path."""
        path = written.with_name("adapter")
        self.pause()
        _swap(written, path)
        self.call(messages.LoadAdapter(str(path)), NoneType)

    def pause(self) -> None:
        self._paused_at = time.monotonic()
        self.call(messages.Pause(), NoneType)

    def resume(self, position: Position) -> None:
        self.call(messages.Resume(position), NoneType)
        self.last_pause = time.monotonic() - self._paused_at
        self.position = position
        self._hosts.tell_resumed(position)

    def check(self) -> None:
        self._hosts.check()
        self._process.check()

    def close(self) -> None:
        self._cleanup.close()

    def call(self, request: messages.ControlRequest, schema: type[T]) -> T:
        """Sends a request, and returns vLLM's reply. Any thread may call it."""
        with self._asking(request, Asker()) as connection:
            return self._next_reply(connection, schema)

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        with self._asking(messages.Generate(payloads.encode(request), asker.stream is not None), asker) as connection:
            while (answer := self._next_reply(connection, messages.Generated)).reply is None:
                assert asker.stream is not None and answer.delta is not None
                asker.stream(answer.delta)
        return answer.reply.opened()

    @contextmanager
    def _asking(self, request: messages.ControlRequest, asker: Asker) -> Iterator[socket.socket]:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(self._control_path))
                send(connection, messages.ControlEnvelope(self._secret, request))
                with asker.hanging_up(connection):
                    yield connection
        except (OSError, EOFError) as error:
            self._process.check(0 if asker.is_cancelled else _EXIT_SECONDS)
            raise EngineError("vLLM no longer answers: its own output, above, may say why") from error

    def _next_reply(self, connection: socket.socket, schema: type[T]) -> T:
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        poll = select.poll()  # `select` takes no descriptor past 1,023
        poll.register(connection, select.POLLIN)
        while not poll.poll(1000 * _CHECK_SECONDS):
            self.check()
            if time.monotonic() > give_up_at:
                raise EngineError(f"vLLM has not answered for {_PATIENCE_SECONDS:g} s")
        reply = receive(connection, NodeReply)[0]
        if reply.failure is not None:
            raise reply.failure.as_error()
        return conform(reply.value, schema, "vLLM's reply")


def _swap(written: Path, path: Path) -> None:
    """Moves `written` to `path`. What was there goes to `written`, for `write_model` to remove outside the pause."""
    if path.exists():
        before = written.with_name("before")
        path.rename(before)
        written.rename(path)
        before.rename(written)
    else:
        written.rename(path)
