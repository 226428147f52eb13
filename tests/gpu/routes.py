"""The public ways from a trainer's tensors into a live model's, behind one interface."""

import p2psync
from p2psync.codec.pool import available_threads
from tests.support.processes import PATIENCE

ROUTES = ["host", "device", "patch"]  # a swarm with each baseline, and `diff` with `apply`


class SwarmRoute:
    """`Publisher.publish`, and then `Subscriber.apply` on another node. The `route` fixture owns the clients."""

    def __init__(self, publisher, subscriber):
        self._publisher = publisher
        self._subscriber = subscriber

    def send(self, weights, model):
        """Captures the trainer's weights. `model` is the one that they are for, and is not changed."""
        self._publisher.publish(weights)

    def wait(self):
        """Waits until `write` has what was sent."""
        self._subscriber.wait(self._publisher.version, PATIENCE)

    def write(self, model):
        self._subscriber.apply(model)


class PatchRoute:
    """`p2psync.diff`, and then `p2psync.apply`. It has the methods of `SwarmRoute`, and owns the last patch."""

    def send(self, weights, model):
        self._patch = p2psync.diff(model, weights, available_threads())

    def wait(self):
        pass

    def write(self, model):
        p2psync.apply(model, self._patch, available_threads())


def carry(route, weights, model):
    route.send(weights, model)
    route.wait()
    route.write(model)
