"""What the tests with real nodes share."""

from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.object_names import folder_of
from tests.support.processes import PATIENCE, eventually
from tests.support.weights import assert_same

TWO_BLOCKS = {"frozen": (4096, 1024), "trained": (4096, 1024)}


def mirror_of(client):
    return client.status()["mirror"]


def mirrored(publisher, state):
    """Publishes, and waits until the mirror has it."""
    version = publisher.publish(state)
    eventually(lambda: mirror_of(publisher)["version"] == version)
    return state


def reaches(subscriber, version, state):
    assert subscriber.wait(version, timeout=PATIENCE) == version
    assert_same(subscriber.state_dict(), state)


def swarm_folder(publisher):
    return folder_of(Invite.decode(publisher.invite))
