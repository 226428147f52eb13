"""vLLM as the engine of `p2psync serve`."""

import secrets
import select
import shutil
import socket
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import NoneType
from typing import TypeVar

from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.client.local.session import Lease
from p2psync.client.rollouts import payloads
from p2psync.codec.packing import conform
from p2psync.errors import EngineError, Error, NotReadyError
from p2psync.integrations.serving.child import Child, remove_models, with_model, write_model
from p2psync.integrations.serving.engine import Engine, Site, check_api_key
from p2psync.integrations.vllm import launch, messages, plugins
from p2psync.integrations.vllm.fit import Model
from p2psync.integrations.vllm.lender import Lender
from p2psync.node import ipc
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout

T = TypeVar("T")

_PATIENCE_SECONDS = 3600.0  # for a vLLM that lives and says nothing; a large model takes many minutes to load
_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 5.0  # its sockets close a moment before it has an exit status


class VllmEngine(Engine):
    slots = 16  # vLLM batches all that it is given

    def __init__(self, command: list[str], api_key: str | None = None, is_open_allowed: bool = False) -> None:
        self._is_open_allowed = is_open_allowed
        launch.check_command(command)
        check_api_key(api_key)
        self._key_setting = {} if api_key is None else {"VLLM_API_KEY": api_key}
        self._is_sparse = False
        self._command, self._installation = command, launch.survey(command)
        self._secret = secrets.token_hex(32)
        self._cleanup = ExitStack()
        self._child: Child | None = None
        self._root = b""  # of what all workers hold
        self._said: set[str] = set()
        self.last_pause = 0.0  # in seconds, for which the last update or reload held requests up

    def start(self, site: Site) -> Position:
        self._site = site
        self._launch()
        self._setup = self._wait_for_setup()
        self._first.check_setup(self._setup, site.takes_rollouts)
        # vLLM opens its port at the first `Resume`. The first write is the slow one, so the node may move meanwhile.
        self._write_when_ready(is_full=True)
        return self._resume(self._write_when_ready(is_full=False))

    def update(self) -> Position:
        return self._resume(self._pause_and_write(is_full=False))

    def reload(self) -> Position:
        return self._resume(self._pause_and_write(is_full=True))

    def check(self) -> None:
        if self._child is not None:
            self._child.check()

    def generate(self, request: Request) -> list[Rollout]:
        return self._call(messages.Generate(payloads.encode(request)), list[Rollout])

    def close(self) -> None:
        self._cleanup.close()

    def _launch(self) -> None:
        home = self._site.session.home
        remove_models(home)
        self._cleanup.callback(remove_models, home)
        with self._site.session.lease("apply") as lease:
            self._first = first = Model(lease)
            path = write_model(home, lease)
        model, rank, tokenizer = path, None, None
        if first.is_adapter:
            model, rank = self._find_base(), first.adapter_rank
            if "tokenizer_config.json" in first.table.files:
                tokenizer = path
                with suppress(OSError):  # vLLM looks for one beside a tokenizer, and logs errors without it
                    shutil.copyfile(model / "config.json", path / "config.json")
        command = launch.with_flags(with_model(self._command, model), self._site.takes_rollouts, rank, tokenizer)
        # No longer than the node's socket's name, which is known to fit.
        self._control, lender = (ipc.socket_path(home).with_suffix(suffix).absolute() for suffix in (".vllm", ".lend"))
        for each in (self._control, lender):
            each.unlink(missing_ok=True)
            self._cleanup.callback(each.unlink, missing_ok=True)
        self._lender = self._cleanup.enter_context(closing(Lender(lender, self._secret)))
        environment = launch.plugin_environment(self._installation) | {
            plugins.SECRET: self._secret,
            plugins.CONTROL_SOCKET: str(self._control),
            plugins.LENDER_SOCKET: str(lender),
        }
        self._site.say(f"Starting vLLM {self._installation.vllm} on version {first.version}")
        self._child = Child("vLLM", command, environment | self._key_setting)
        self._cleanup.callback(self._child.stop)

    def _find_base(self) -> Path:
        name = self._site.base or self._first.config.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise EngineError(f"version {self._first.version} is an adapter that names no base: give one with --base")
        try:
            path = locate(name).absolute()
            self._first.check_base(open_checkpoint(path).table, name)
        except Error as error:
            raise EngineError(f"the adapter cannot be loaded onto its base: {error}. Give one with --base") from error
        return path

    def _wait_for_setup(self) -> messages.Description:
        assert self._child is not None
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while not self._control.exists():
            self._child.check(_CHECK_SECONDS)
            self._site.session.status()  # raises if the node has gone
            if time.monotonic() > give_up_at:
                raise EngineError(f"vLLM has not started p2psync's plug-in within {_PATIENCE_SECONDS:g} s")
        self._child.check(_CHECK_SECONDS)  # the socket has its name just before it listens
        return self._call(messages.Describe(), messages.Description)

    def _write_when_ready(self, is_full: bool) -> Position:
        while True:
            with suppress(NotReadyError):  # the node is mending its own copy
                return self._pause_and_write(is_full)
            self._site.subscriber.wait()

    def _pause_and_write(self, is_full: bool) -> Position:
        """vLLM stays paused, whether this ends well or not."""
        held, self._root = b"" if is_full else self._root, b""
        try:
            with self._site.session.lease("apply", held) as lease:
                self._first.check_successor(model := Model(lease))
                if model.other_files != self._first.other_files:
                    self._say_once("The tokenizer or another side file has changed: vLLM keeps those it started with")
                if lease.changes is None or not self._is_sparse:  # changes were verified as they were decoded
                    self._site.session.check_copy(lease)
                if model.is_adapter:
                    self._load_adapter(lease)
                else:
                    self._write_weights(lease, model, is_full)
        except Error:
            with suppress(Error):
                self._pause()
            raise
        self._root = lease.root
        return lease.position

    def _write_weights(self, lease: Lease, model: Model, is_full: bool) -> None:
        assert lease.weights is not None
        slots = None if lease.changes is None else [list(changes.slots.items()) for changes in lease.changes]
        offer = messages.Offer(model.table.compressed, self._first.names_in(model), slots, is_full)
        files = [lease.weights.file, *(changes.file for changes in lease.changes or [])]
        self._pause()
        with self._lender.lending(offer, files) as outcomes:
            self._call(messages.WriteWeights(), NoneType)
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            raise EngineError(f"vLLM cannot take version {model.version}: {errors[0]}")
        if len(outcomes) != self._setup.workers:
            raise EngineError(f"{len(outcomes)} of vLLM's {self._setup.workers} workers took version {model.version}")
        reason = next((outcome.why_dense for outcome in outcomes if outcome.why_dense), None)
        self._is_sparse = reason is None
        self._say_once(f"Updates are dense, because {reason}" if reason else "Updates are sparse, in place")

    def _load_adapter(self, lease: Lease) -> None:
        """Requests that are under way name the adapter by its path, so that is the same for every version."""
        written = write_model(self._site.session.home, lease, "next")
        path = written.with_name("adapter")
        self._pause()
        if path.exists():
            path.rename(before := written.with_name("before"))
            written.rename(path)
            before.rename(written)  # for the next `write_model` to remove, outside the pause
        else:
            written.rename(path)
        self._call(messages.LoadAdapter(str(path)), NoneType)

    def _pause(self) -> None:
        self._paused_at = time.monotonic()
        self._call(messages.Pause(), NoneType)

    def _resume(self, position: Position) -> Position:
        self._call(messages.Resume(position), NoneType)
        self.last_pause = time.monotonic() - self._paused_at
        return position

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._site.say(line)

    def _call(self, order: messages.Order, schema: type[T]) -> T:
        assert self._child is not None
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(str(self._control))
                messages.send(line, messages.Envelope(self._secret, order))
                while not select.select([line], [], [], _CHECK_SECONDS)[0]:
                    self._child.check()
                    if time.monotonic() > give_up_at:
                        raise EngineError(f"vLLM has not answered for {_PATIENCE_SECONDS:g} s")
                reply = messages.receive(line, ipc.Reply)[0]
        except (OSError, EOFError) as error:
            self._child.check(_EXIT_SECONDS)
            raise EngineError("vLLM no longer answers: its own output, above, may say why") from error
        if reply.failure is not None:
            raise reply.failure.as_error()
        return conform(reply.value, schema, "vLLM's reply")
