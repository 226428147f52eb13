"""What a node says about itself."""

import dataclasses
import os

import trio

from p2psync.errors import NoRoomError
from p2psync.node import ipc
from p2psync.node.driver import Driver
from p2psync.protocol.context import Neighbour
from p2psync.protocol.records import Position, Seal, peer_id_of
from p2psync.protocol.tenure import describe_fork

_LONG_POLL_SECONDS = 0.25
_SLOW_READER_SECONDS = 10.0


async def next_status(driver: Driver, unless_serial: int) -> ipc.Status:
    if driver.serial == unless_serial:
        with trio.move_on_after(_LONG_POLL_SECONDS):
            await driver.changed.wait()
    swarm, author, faults = driver.swarm, driver.author, driver.faults
    context, seal = swarm.context, driver.worker.store.held
    history, (problem, failure) = swarm.history, _trouble(driver)

    def version_of(held: Position) -> int:
        return 0 if history.is_superseded(held) else held.version

    return ipc.Status(
        format=ipc.FORMAT,
        serial=driver.serial,
        role=driver.premises.role,
        swarm=driver.premises.invite.swarm.hex(),
        id=swarm.peer_id,
        pid=os.getpid(),
        version=0 if seal is None else seal.position.version,
        position=None if seal is None else seal.position,
        root=None if seal is None else seal.root.hex(),
        is_superseded=seal is not None and history.is_superseded(seal.position),
        skipped=None if (skip := swarm.planner.last_skip) is None else (skip.before.version, skip.after.version),
        head=history.head_position.version,
        serving=swarm.reporter.serving.version,
        fork=None if history.fork is None else history.fork[0].position.version,
        secret_generation=driver.premises.invite.secret_generation,
        reserved=0 if author is None else author.tenure.reserved.version,
        patch=None if seal is None else _patch_info(seal),
        codec=None if author is None else author.codec,
        addresses=[str(address._replace(peer=swarm.peer_id)) for address in driver.addresses],
        peers=[_peer_info(it, version_of(it.status.held)) for it in context.neighbours.values()],
        dialling=swarm.mesh.untried(),
        nodes=[
            ipc.NodeInfo(
                peer_id_of(it.key),
                version_of(it.held),
                round(age, 3),
                it.bytes_per_second,
                it.is_relay,
                version_of(it.serving),
                it.slots,
            )
            for age, it in swarm.reporter.recent()
        ],
        segments=driver.worker.store.tip_segments,
        segments_missing=swarm.segments.remaining,
        patch_bytes_wanted=sum(transfer.expected_bytes for transfer in swarm.exchange.wanted),
        patch_bytes_here=sum(transfer.bytes_here for transfer in swarm.exchange.wanted),
        disk_bytes=driver.worker.store.quota.used,
        kept_versions=len(kept := driver.worker.store.kept),
        oldest_kept=kept[0].version if kept else None,
        bytes_sent=driver.network.traffic.sent,
        bytes_received=driver.network.traffic.received,
        uplink_bytes_per_s=int(context.uplink.bytes_per_second),
        counters=dataclasses.asdict(context.counters)
        | {"gossip_heard": driver.gossip.heard, "loss_dropped": faults.dropped, "loss_corrupted": faults.corrupted},
        problem=problem,
        failure=failure,
        mirror=None if (mirror := driver.mirror) is None else mirror.info(),
    )


def _peer_info(neighbour: Neighbour, version: int) -> ipc.PeerInfo:
    address, rtt_ms = str(neighbour.addresses[0]) if neighbour.addresses else None, round(1e3 * neighbour.path.rtt, 1)
    return ipc.PeerInfo(neighbour.peer, address, version, neighbour.connections, rtt_ms)


def _patch_info(seal: Seal) -> ipc.PatchInfo:
    return ipc.PatchInfo(seal.position.version, seal.step, seal.changed, seal.patch_bytes, seal.header.model_bytes)


def _trouble(driver: Driver) -> tuple[str | None, ipc.Failure | None]:
    """What holds the node up, and the same as an error if waiting will not help."""
    trouble, failure = driver.worker.jobs.trouble, driver.author and driver.author.failure
    if failure:
        return failure.message, failure
    if (fork := driver.swarm.history.fork) is not None:
        return f"{describe_fork(fork)}; nodes keep their weights until a trainer takes over", None
    if trouble is not None:
        failure = ipc.Failure.of(trouble)
        return failure.message, failure if isinstance(trouble, NoRoomError) else None
    if trio.current_time() - driver.worker.leases.blocking_since > _SLOW_READER_SECONDS:
        return "the next version waits for a client on this host that is still reading the weights", None
    problem, is_final = driver.swarm.mesh.problem() or (None, False)
    if driver.mirror is not None:
        problem, is_final = driver.mirror.node_problem(problem), False
    if problem is None and (shortfall := driver.swarm.planner.shortfall) is not None:
        return f"{shortfall}, so it skips versions", None
    return problem, ipc.Failure("InviteError", problem) if problem and is_final and driver.author is None else None
