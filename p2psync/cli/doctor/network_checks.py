"""Checks of the way to the swarm: each address is dialled with the invite, and the mirror is read."""

import ipaddress
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import msgspec

from p2psync.cli.doctor.check import Check
from p2psync.client.local.process import python_running
from p2psync.errors import Error, NodeError
from p2psync.ipc.probe_records import DialRequest, DialResult
from p2psync.ipc.status import NodeStatus
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.invite import Invite

MAX_DIALS = 64


def dial(invite: Invite, addresses: Sequence[Address]) -> list[DialResult]:
    """Dials each address from a process of its own, since only a node's process may import libp2p."""
    if not addresses:
        return []
    order = msgspec.json.encode(DialRequest(invite.encode(), list(map(str, addresses))))
    probe = subprocess.run(python_running("p2psync.node.net.probe"), input=order, capture_output=True)
    if probe.returncode:
        cause = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NodeError(f"the process that dials ended with status {probe.returncode}: {cause}")
    return msgspec.json.decode(probe.stdout, type=list[DialResult])


def check_dials(
    dials: list[DialResult], named: Collection[Address], status: NodeStatus | None, has_other_source: bool
) -> Iterator[Check]:
    """Judges the result of each dial.

    One peer is enough, so an address that fails is only a problem if nothing else leads to the swarm.
    A refusal at one that the invite or the user has `named` always is: the peers that still answer may be as outdated.
    """
    own_id = None if status is None else status.id
    peers = [it for it in dials if it.peer not in (None, own_id)]
    is_alone = not (peers or has_other_source or (status and status.peers))
    for it in dials:
        dialled = parse_dialable(it.address)
        address = dialled.without_peer()
        if it.fault is not None:
            is_grave = is_alone or (it.is_refusal and dialled in named)
            message = f"{address} cannot be dialled: {it.fault}"
            yield Check("problem" if is_grave else "note", "peer", message, _advice(address, it))
        elif it.peer == own_id:
            yield Check("ok", "peer", f"{address} is this node, and can be dialled from this host")
        else:
            held = "has not said what it holds" if it.version is None else f"holds version {it.version}"
            held = held if it.holds_weights else "is a relay without weights"
            yield Check("ok", "peer", f"{address} accepts the invite, and {held}")
    if is_alone and not dials:
        advice = "Give a --peer or a --mirror, or have another node dial this one"
        yield Check("problem", "peer", "the invite names no address, and the home knows none", advice)
    elif peers and status is None and not has_other_source and all(it.has_route is False for it in peers):
        advice = "They may not know of newer versions. See whether the trainer runs, and can be reached"
        yield Check("problem", "peer", "none of these has a route to the trainer", advice)


def check_mirror(mirror: str, invite: Invite) -> Check:
    from p2psync.node.mirror.encrypted_bucket import mirrored_version

    try:
        return Check("ok", "mirror", f"it can be read, and holds version {mirrored_version(mirror, invite)}")
    except Error as error:
        return Check("problem", "mirror", str(error))


def _advice(address: Address, dialled: DialResult) -> str | None:
    fault = dialled.fault or ""
    if dialled.is_refusal:
        return None if "upgrade" in fault else "Copy the invite from the trainer's home again"
    if "resolve" in fault:
        return "Check the name, and this host's DNS"
    if "p2psync node" in fault:
        return "Another program has that port"
    if address.is_loopback:
        where = "This address only works on the trainer's own host"
    elif "refused" in fault:
        return "Nothing listens there: start that node, or check its --listen"
    else:
        where = "A firewall or NAT may be in the way"
        with suppress(ValueError):
            if ipaddress.ip_address(address.host).is_private:
                where += ", and a private address only works inside its network"
    return f"{where}. If that node runs, give an address that leads to it as --peer"
