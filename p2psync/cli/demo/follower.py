"""One of the demo's inference nodes: a process that keeps a live bf16 model current, and generates with it.

The demo sends it lines of JSON: first its `Orders`, then each version to apply. It answers each with a line.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

import p2psync
from p2psync.cli.demo.digest import model_digest
from p2psync.cli.demo.grpo import ANSWER_TOKENS
from p2psync.cli.demo.policies import Policy, ToyPolicy, TransformersPolicy
from p2psync.cli.stopping import stop_on_signals
from p2psync.client.process import python_running
from p2psync.node.ipc import Failure

T = TypeVar("T")

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
QUESTION = (27, 45)
PATIENCE_SECONDS = 180.0


class Orders(msgspec.Struct):
    invite: str
    home: str
    peers: list[str]
    is_toy: bool
    loss: float


class Applied(msgspec.Struct):
    version: int
    digest: str
    answer: str
    counters: dict[str, int]


class _Reply(msgspec.Struct):
    failure: Failure | None
    value: object


class Follower:
    """The demo's end."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._process = subprocess.Popen(
            python_running(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def send(self, message: Orders | int) -> None:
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
        reply = msgspec.json.decode(line, type=_Reply)
        if reply.failure is not None:
            raise p2psync.NodeError(f"the demo's node {self.name} failed: {reply.failure.message}")
        return msgspec.convert(reply.value, schema)

    def close(self) -> None:
        self._process.send_signal(signal.SIGTERM)
        with self._process:
            self._process.wait()


def main() -> None:
    stop_on_signals()
    torch.set_num_threads(1)
    with open(os.dup(sys.stdout.fileno()), "wb", buffering=0) as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library's print is taken for a reply

        def reply(value: object, failure: Failure | None = None) -> None:
            replies.write(msgspec.json.encode(_Reply(failure, value)) + b"\n")

        line = sys.stdin.buffer.readline()
        if not line:
            return
        orders, policy = msgspec.json.decode(line, type=Orders), None
        try:
            with p2psync.Subscriber(orders.invite, orders.home, LOOPBACK, orders.peers, loss=orders.loss) as subscriber:
                reply(subscriber.addresses)
                for line in sys.stdin.buffer:
                    subscriber.wait(int(line), PATIENCE_SECONDS)
                    policy = policy or _blank_policy(orders, subscriber.files())
                    version = subscriber.apply(policy.model)
                    answer = policy.answer(policy.sample(policy.prompt(*QUESTION), 1, ANSWER_TOKENS, greedy=True)[0])
                    reply(Applied(version, model_digest(policy.model), answer, subscriber.status()["counters"]))
        except p2psync.Error as error:
            reply(None, Failure.of(error))


def _blank_policy(orders: Orders, files: dict[str, bytes]) -> Policy:
    """Its weights are random: all that a follower knows of the model, even its config, came through the swarm."""
    if orders.is_toy:
        return ToyPolicy(torch.bfloat16)
    folder = Path(f"{orders.home}-files")
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return TransformersPolicy(folder, torch.bfloat16, with_weights=False)
