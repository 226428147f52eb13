"""One of the demo's workers: a process that keeps a live bf16 model current, and generates with it.

The demo sends it lines of JSON: first its `WorkerSetup`, then each version to apply. It answers each with a line.
Requests for rollouts reach it through the swarm.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

import p2psync
from p2psync.checkpoint.side_files import write_side_files
from p2psync.cli.demo.digest import model_digest
from p2psync.cli.demo.grpo import ANSWER_TOKENS
from p2psync.cli.demo.policies import Policy, ToyPolicy, TransformersPolicy
from p2psync.cli.signals import stop_on_signals
from p2psync.client.local.process import python_running
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.ipc.status import Failure
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling
from p2psync.store.home.home import Home

T = TypeVar("T")

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
QUESTION = (27, 45)
PATIENCE_SECONDS = 180.0


class WorkerSetup(msgspec.Struct):
    """How a worker joins the swarm, and which model it holds."""

    invite: str
    home: str
    peers: list[str]
    is_toy: bool
    loss: float


class Applied(msgspec.Struct):
    """What a worker's model holds and answers, once it has applied a version."""

    version: int
    digest: str
    answer: str
    counters: dict[str, int]


class _WorkerReply(msgspec.Struct):
    """One line from a worker: a value, or why there is none."""

    failure: Failure | None
    value: object


class DemoWorker:
    """Starts a worker's process and talks to it. The demo's trainer has one for each worker."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._process = subprocess.Popen(
            python_running(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def send(self, message: WorkerSetup | int) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
        except BrokenPipeError:
            raise p2psync.NodeError(f"the demo's node {self.name} has stopped") from None

    def receive(self, schema: type[T]) -> T:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise p2psync.NodeError(f"the demo's node {self.name} has stopped")
        reply = msgspec.json.decode(line, type=_WorkerReply)
        if reply.failure is not None:
            raise p2psync.NodeError(f"the demo's node {self.name} failed: {reply.failure.message}")
        return msgspec.convert(reply.value, schema)

    def close(self) -> None:
        self._process.send_signal(signal.SIGTERM)
        with self._process:
            self._process.wait()


class _WorkerEngine:
    """Owns the live model in a worker's process. `main` applies versions, and the session's thread generates."""

    def __init__(self, setup: WorkerSetup, subscriber: p2psync.Subscriber) -> None:
        self._setup = setup
        self._subscriber = subscriber
        self._policy: Policy | None = None
        self._lock = threading.Lock()  # a request that another node has answered first may still be running
        self._session = EngineSession(Home(setup.home), True, lambda request, _: self._generate(request))

    def apply(self, at_least: int) -> Applied:
        subscriber = self._subscriber
        subscriber.wait(at_least, PATIENCE_SECONDS)
        with self._lock:
            if self._policy is None:
                self._policy = _blank_policy(self._setup, subscriber.files())
            policy = self._policy
            version = subscriber.apply(policy.model)
        self._session.serves(subscriber.applied)
        question = Request([Prompt(0, policy.prompt(*QUESTION))], Sampling(max_tokens=ANSWER_TOKENS, temperature=0))
        answer = self._generate(question)[0].text
        return Applied(version, model_digest(policy.model), answer, subscriber.status()["counters"])

    def close(self) -> None:
        self._session.close()
        with self._lock:  # Python aborts if it exits while a thread is inside torch
            self._policy = None

    def _generate(self, request: Request) -> list[Rollout]:
        with self._lock:
            if self._policy is None:
                raise p2psync.NotReadyError("this node of the demo holds no model")
            return self._policy.rollouts(request, self._subscriber.applied or NOTHING)


def main() -> None:
    stop_on_signals()
    torch.set_num_threads(1)
    with open(os.dup(sys.stdout.fileno()), "wb", buffering=0) as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library's print is taken for a reply

        def reply(value: object, failure: Failure | None = None) -> None:
            replies.write(msgspec.json.encode(_WorkerReply(failure, value)) + b"\n")

        line = sys.stdin.buffer.readline()
        if not line:
            return
        setup = msgspec.json.decode(line, type=WorkerSetup)
        try:
            with (
                p2psync.Subscriber(
                    setup.invite, setup.home, LOOPBACK, setup.peers, chunk_loss=setup.loss
                ) as subscriber,
                closing(_WorkerEngine(setup, subscriber)) as engine,
            ):
                reply(subscriber.addresses)
                for line in sys.stdin.buffer:
                    reply(engine.apply(int(line)))
        except p2psync.Error as error:
            reply(None, Failure.of(error))


def _blank_policy(setup: WorkerSetup, files: dict[str, bytes]) -> Policy:
    """Makes a model with random weights: all that a worker knows of it, even its config, came through the swarm."""
    if setup.is_toy:
        return ToyPolicy(torch.bfloat16)
    folder = Path(f"{setup.home}-files")
    folder.mkdir()
    write_side_files(folder, files)
    return TransformersPolicy(folder, torch.bfloat16, with_weights=False)
