"""The memory of a real relay without weights, while a crowd of members passes through it on loopback.

The members are not whole nodes, of which one host could not run so many. Each has a real libp2p identity and
connection, proves the secret, sends its status and a signed report, and asks to be introduced to those it hears of.
"""

import logging
import resource
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psutil
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync import Publisher
from p2psync.client.local.start_worker import join
from p2psync.node.net.connection_manager import ConnectionManager
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.host import Host
from p2psync.node.net.uploads import UploadAnswer
from p2psync.options.node_settings import FaultSettings, NodeOptions
from p2psync.protocol import messages
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import NOTHING, Report, public_key_of, sign
from p2psync.simulator.random_weights import publish_noise, write_noise
from p2psync.swarm import events
from p2psync.swarm.actions import Upload

_LOOPBACK = ["127.0.0.1:0"]
_ARRIVALS_PER_SECOND = 20
_MODEL_BYTES = 500_000_000  # more than the relay may hold


@dataclass
class Visit:
    """What came of the crowd's visit."""

    introduced: int = 0  # members
    peak_bytes: int = 0  # of the relay's resident memory


def visit_introducer(members: int) -> Visit:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with TemporaryDirectory() as name, Publisher(Path(name, "trainer"), _LOOPBACK, linger=0) as publisher:
        options = NodeOptions(_LOOPBACK)
        with closing(join(publisher.invite, Path(name, "relay"), options, is_relay=True, holds_weights=False)) as relay:
            publish_noise(publisher, write_noise(Path(name, "model.safetensors"), _MODEL_BYTES, 0))
            status = relay.status()
            invite = Invite.decode(publisher.invite)
            logging.disable()  # libp2p logs every closed connection as an error
            return trio.run(_visit, invite, parse_dialable(status.addresses[0]), psutil.Process(status.pid), members)


async def _visit(invite: Invite, address: Address, relay: psutil.Process, members: int) -> Visit:
    visit = Visit()
    async with trio.open_nursery() as nursery:
        for number in range(members + 30 * _ARRIVALS_PER_SECOND):
            if number < members:
                nursery.start_soon(_be_a_member, invite, address, visit)
            await trio.sleep(1 / _ARRIVALS_PER_SECOND)
            visit.peak_bytes = max(visit.peak_bytes, relay.memory_info().rss)
        nursery.cancel_scope.cancel()
    return visit


async def _be_a_member(invite: Invite, address: Address, visit: Visit) -> None:
    """Dials until it has been introduced, and then stays for as long as the relay lets it."""
    identity = Ed25519PrivateKey.generate()
    host = Host(identity, [])
    reports = _reports(invite, identity)
    was_introduced = False

    def note(event: events.Event) -> None:
        nonlocal was_introduced
        match event:
            case events.Connected(peer):
                network.send(peer, messages.Profile(punches=True))
                network.send(peer, messages.Peers(["/ip4/0.0.0.0/tcp/4001"], []))
            case events.Received(peer, messages.Status(head)):
                network.send(peer, messages.Status(head, hops=messages.NO_WEIGHTS_HOPS + 1))
                network.send(peer, messages.Reports([next(reports)]))
            case events.Received(peer, messages.Peers(_, leads)):
                for lead in leads:
                    if lead.can_introduce and not was_introduced:
                        network.send(peer, messages.Introduce(lead.peer))
            case events.Received(_, messages.Introduction()) if not was_introduced:
                was_introduced = True
                visit.introduced += 1

    async def serve_nothing(_: Upload) -> UploadAnswer:
        return UploadAnswer([])

    network = ConnectionManager(host, invite, note, serve_nothing, FaultInjector(FaultSettings(), Random()))
    async with host.running():
        while not was_introduced:
            await network.dial(address)
            await trio.sleep(2)


def _reports(invite: Invite, identity: Ed25519PrivateKey) -> Iterator[bytes]:
    for serial in range(1 << 62):
        yield sign(Report(b"", invite.swarm, public_key_of(identity), serial, NOTHING, 0), identity).raw
