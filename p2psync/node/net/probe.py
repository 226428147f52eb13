"""The process that `doctor` runs to try addresses. It dials each as a member would, under an identity of its own.

It reads its request as JSON on stdin, and writes what it found at each address as JSON on stdout.
"""

import logging
import sys
from random import Random

import msgspec
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from p2psync.ipc.probe_records import DialRequest, DialResult
from p2psync.node.net.connection_manager import ConnectionManager
from p2psync.node.net.fault_injection import FaultInjector
from p2psync.node.net.host import Host
from p2psync.node.net.uploads import UploadAnswer
from p2psync.options.node_settings import FaultSettings
from p2psync.protocol import messages
from p2psync.protocol.addresses import parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.swarm import events
from p2psync.swarm.actions import Upload

_STATUS_SECONDS = 5.0  # a node sends its status on connecting, and then each second


async def _serve_nothing(_: Upload) -> UploadAnswer:
    return UploadAnswer([])


async def _dial(invite: Invite, address: str) -> DialResult:
    """Dials one address and waits for its status. A new host each time keeps two addresses of one node apart."""
    found = DialResult(address, fault="it hung up")

    def note(event: events.Event) -> None:
        nonlocal found
        match event:
            case events.DialFailed(_, fault, reason):
                found = DialResult(address, fault=reason, is_refusal=fault is events.DialFault.REFUSED)
            case events.Connected(peer):
                found = DialResult(address, peer)
                visit.deadline = trio.current_time() + _STATUS_SECONDS
            case events.Received(_, messages.Profile(holds_weights=holds_weights)):
                found = replace(found, holds_weights=holds_weights)
            case events.Received(_, messages.Status(head, held, hops=hops)):
                found = replace(found, version=held.version, head=head.version, has_route=hops < messages.NO_ROUTE)
                visit.cancel()

    host = Host(Ed25519PrivateKey.generate(), [])
    network = ConnectionManager(host, invite, note, _serve_nothing, FaultInjector(FaultSettings(), Random()))
    async with host.running():
        with trio.CancelScope() as visit:
            await network.dial(parse_dialable(address))
    return found


async def _dial_all(order: DialRequest) -> list[DialResult]:
    invite = Invite.decode(order.invite)
    found = dict[str, DialResult]()

    async def dial(address: str) -> None:
        found[address] = await _dial(invite, address)

    async with trio.open_nursery() as nursery:
        for address in order.addresses:
            nursery.start_soon(dial, address)
    return [found[address] for address in order.addresses]


def main() -> None:
    logging.disable()  # libp2p logs every closed connection as an error
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=DialRequest)
    sys.stdout.buffer.write(msgspec.json.encode(trio.run(_dial_all, order)))
