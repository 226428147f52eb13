"""Engines on real nodes that only echo, so that a test can stage what each does."""

import p2psync
from p2psync.client.rollouts.engine_session import ONE_AT_A_TIME, EngineSession
from p2psync.store.home.home import Home
from tests.support.processes import PATIENCE, free_port
from tests.support.weights import Run


class Echo:
    """Completes each prompt with its seed, after calling `before` with the request and its asker."""

    def __init__(self, nodes, invite, name):
        self.subscriber = nodes.keep(p2psync.Subscriber(invite, nodes.folder / name, listen=[], name=name))
        self.home = Home(nodes.folder / name)
        self.id = self.subscriber.status()["id"]
        self.position = None
        self.session = None
        self.reset()

    def reset(self):
        self.before = lambda request, asker: None
        self.offer = ONE_AT_A_TIME
        self.requests = []

    def serve(self, version):
        self.subscriber.wait(version, PATIENCE)
        self.position = self.subscriber.position
        self.session = self.session or EngineSession(self.home, True, self.generate)
        self.session.offer = self.offer
        self.session.serves(self.position)

    def generate(self, request, asker):
        first = self.position
        self.requests.append(request)
        self.before(request, asker)
        return [
            p2psync.Rollout(
                *(prompt.tokens or [0], [seed % 2**31], [-1.0], prompt.text or "", "stop", first),
                last_position=self.position,
            )
            for prompt, seed in request.samples()
        ]


class EchoSwarm:
    """The trainer and both workers only dial out, so every request passes through the relay."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.run = Run(shapes={"w": (500,)})
        address = f"127.0.0.1:{free_port()}"
        nodes.run("init", "--home", "trainer", "--address", address)
        self.invite = nodes.folder / "trainer" / "invite"
        nodes.start("relay", self.invite, "--home", "relay", "--listen", address)
        self.publisher = nodes.publisher(listen=[])
        self.workers = [Echo(nodes, self.invite, name) for name in ("a", "b")]

    def step(self, workers=None):
        version = self.publisher.publish(self.run.step())
        for worker in self.workers if workers is None else workers:
            worker.serve(version)
        self.publisher.wait(version, len(self.workers if workers is None else workers), PATIENCE, serving=True)
        return version

    def reset(self):
        for worker in self.workers:
            worker.reset()
        self.step()
        return self

    def stage(self, before):
        for worker in self.workers:
            worker.before = before

    def offer(self, *offers):
        for worker, offer in zip(self.workers, offers, strict=True):
            worker.offer = offer
        self.step()
