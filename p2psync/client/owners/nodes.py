"""Which ranks share an owner, and starting, waiting for and stopping those nodes."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal, TypeAlias

from p2psync.client.local.session import Session
from p2psync.client.publishing.flush_and_linger import LastPublished
from p2psync.errors import NetworkError, NodeError, UsageError
from p2psync.ipc.connection import NodeSilentError
from p2psync.ipc.status import NodeStatus
from p2psync.options.node_settings import NodeOptions
from p2psync.protocol.addresses import parse_address
from p2psync.protocol.conditions import MAX_NAME_BYTES, shortened
from p2psync.protocol.limits import MAX_OWNERS
from p2psync.protocol.records import NOTHING

logger = logging.getLogger("p2psync")

NodePer: TypeAlias = Literal["job", "host", "rank"]

_MEETING_SECONDS = 30.0
_STALL_SECONDS = 15.0  # by then every worker that knew the trainer has dialled it again
_SIGNER_GONE_SECONDS = 1.0
_LAST_PORT = 65535
_FAULTS = ("error", "disk_full", "disk_limit", "no_memory")


def host_name() -> str:
    """Ranks that torchrun started as different nodes count as different hosts, even on one machine."""
    return f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"


def owners_of_ranks(hosts: list[str], node_per: NodePer) -> list[int]:
    """Returns each rank's owner. Owners are numbered in the order of their first ranks."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    owners = [numbers[host] for host in hosts] if node_per == "host" else list(range(len(hosts)))
    if max(owners) >= MAX_OWNERS:
        cure = ": pass node_per='host'" if node_per == "rank" else ""
        raise UsageError(f"a trainer may have {MAX_OWNERS} nodes, and this job would have {max(owners) + 1}{cure}")
    return owners


def leaders_of(owner_of_rank: list[int]) -> list[int]:
    """Returns the rank that runs each owner."""
    return [owner_of_rank.index(owner) for owner in range(max(owner_of_rank) + 1)]


def options_of_owner(number: int, signers: NodeOptions, listen: list[str] | None, signer_at: list[str]) -> NodeOptions:
    """Returns the signer's options as they hold for an owner. Its ports follow the signer's, in the owners' order."""

    def moved(text: str) -> str:
        address = parse_address(text)
        if address.port + 1 + number > _LAST_PORT:
            raise UsageError(f"the trainer's nodes take the ports after that of {text}, and there are too few")
        return str(address._replace(port=address.port and address.port + 1 + number))

    suffix = f"/{number}"
    return replace(
        signers,
        listen=None if listen is None else list(map(moved, listen)),
        peers=[*signer_at, *signers.peers],
        announce=[],
        mirror=None,
        metrics=None if signers.metrics is None else moved(signers.metrics),
        name=shortened(signers.name or socket.gethostname().partition(".")[0], MAX_NAME_BYTES - len(suffix)) + suffix,
    )


def wait_for_signer(session: Session, signer: str, addresses: list[str]) -> None:
    for status in session.watch(_MEETING_SECONDS):
        if _has_peer(status, signer):
            return
    places = ", ".join(str(parse_address(text).without_peer()) for text in addresses)
    raise NetworkError(
        f"the trainer's node in {session.home} cannot reach the first rank's, at {places}: "
        "listen must be an address that the job's other hosts can dial"
    )


def wait_for_baseline(session: Session) -> bool:
    """Waits while an owner fetches its share of the last version, and returns whether it has it all."""
    missing = None
    progress_at = time.monotonic()
    for status in session.watch(None):
        if status.segments_missing != missing:
            missing = status.segments_missing
            progress_at = time.monotonic()
        if not missing or time.monotonic() > progress_at + _STALL_SECONDS:
            break
    if missing:
        logger.warning(
            "neither this host's disk nor the swarm has %d segments of the last version, so they are sent whole",
            missing,
        )
    return not missing


def close_owner(
    session: Session, signer: str, published: LastPublished, linger: float, close_signer: Callable[[], None]
) -> None:
    """Stops an owner once it has the last version, and its signer has done lingering for the workers."""
    try:
        close_signer()
    finally:
        with suppress(NodeError, NodeSilentError):
            if session.is_open:
                session.resume_node()
                _wait_for_end(session, signer, published, linger)
        session.close()


def _wait_for_end(session: Session, signer: str, published: LastPublished, linger: float) -> None:
    seen_at = time.monotonic()
    give_up_at = None
    for status in session.watch(None):
        now = time.monotonic()
        is_settled = (status.position or NOTHING) >= published.position or status.reason in _FAULTS
        if _has_peer(status, signer):
            seen_at = now
        elif is_settled or now > seen_at + _SIGNER_GONE_SECONDS:
            return
        if is_settled:
            give_up_at = give_up_at or now + linger
            if now >= give_up_at:
                return


def _has_peer(status: NodeStatus, peer: str) -> bool:
    return any(it.id == peer for it in status.peers)
