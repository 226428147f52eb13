"""What a node says about itself."""

import dataclasses
import os

import trio

from p2psync.ipc.reasons import name_of, words_for
from p2psync.ipc.requests import IPC_FORMAT
from p2psync.ipc.status import NodeStatus, PeerInfo
from p2psync.node.driver import Driver
from p2psync.node.monitoring.diagnosis import trouble_of
from p2psync.protocol.records import NOTHING
from p2psync.swarm.state.swarm_state import Neighbour

_LONG_POLL_SECONDS = 0.25


async def next_status(driver: Driver, metrics: str | None, unless_serial: int) -> NodeStatus:
    if driver.serial == unless_serial:
        with trio.move_on_after(_LONG_POLL_SECONDS):
            await driver.changed.wait()
    if unless_serial >= 0 and trio.current_time() < (rested_at := driver.observer.roster.rests_until):
        await trio.sleep_until(rested_at)  # or a loop of waits would spin on the old rows
    return status_of(driver, metrics)


def status_of(driver: Driver, metrics: str | None) -> NodeStatus:
    swarm = driver.swarm
    author = driver.author
    faults = driver.faults
    observer = driver.observer
    context = swarm.context
    current = driver.worker.store.current
    history = swarm.history
    observer.note_held(current)  # a commit ends in another thread, a moment before its event
    seal = None if current is None else current.seal
    (problem, failure), vitals, patches = trouble_of(driver), observer.vitals(), observer.patches.infos()
    rows = observer.roster.rows(trio.current_time(), driver.serial)
    version_of = observer.roster.version_of
    held = NOTHING if seal is None else seal.position
    is_revoked = seal is not None and history.is_revoked(seal)
    return NodeStatus(
        format=IPC_FORMAT,
        serial=rows.serial,
        role=driver.resources.role,
        swarm=driver.resources.invite.swarm.hex(),
        id=swarm.peer_id,
        name=vitals.name,
        pid=os.getpid(),
        ready=seal is not None and not is_revoked and (swarm.reporter.serving != NOTHING or not observer.has_engine),
        version=held.version,
        position=None if seal is None else seal.position,
        root=None if seal is None else seal.root.hex(),
        is_superseded=seal is not None and history.is_superseded(seal.position),
        is_revoked=is_revoked,
        skipped=None if (skip := swarm.planner.last_skip) is None else (skip.before.version, skip.after.version),
        head=history.head_position.version,
        lag=max(history.head_position.version - version_of(held), 0),
        serving=swarm.reporter.serving.version,
        fork=None if history.fork is None else history.fork[0].position.version,
        secret_generation=driver.resources.invite.secret_generation,
        reserved=0 if author is None else author.tenure.reserved.version,
        patch=None if seal is None else patches[-1],
        patches=patches,
        codec=None if author is None else author.codec,
        addresses=[str(address._replace(peer=swarm.peer_id)) for address in driver.addresses],
        metrics=metrics,
        peers=[_peer_info(it, version_of(it.status.held)) for it in context.neighbours.values()],
        dialling=swarm.mesh.untried(),
        nodes=rows.heard,
        silent_nodes=rows.silent,
        segments=driver.worker.store.tip_segments,
        segments_missing=swarm.segments.remaining,
        patch_bytes_wanted=sum(transfer.expected_bytes for transfer in swarm.exchange.wanted),
        patch_bytes_here=sum(transfer.bytes_here for transfer in swarm.exchange.wanted),
        disk_bytes=driver.worker.store.quota.used,
        kept_versions=len(kept := driver.worker.store.kept),
        oldest_kept=kept[0].version if kept else None,
        bytes_sent=driver.network.traffic.sent,
        bytes_received=driver.network.traffic.received,
        up_bytes_per_s=vitals.up,
        down_bytes_per_s=vitals.down,
        uplink_bytes_per_s=int(context.uplink.bytes_per_second),
        counters=dataclasses.asdict(context.counters)
        | {"gossip_heard": driver.gossip.heard, "loss_dropped": faults.dropped, "loss_corrupted": faults.corrupted},
        reason=name_of(vitals.condition),
        explanation=words_for(vitals),
        problem=problem,
        failure=failure,
        mirror=None if (mirror := driver.mirror) is None else mirror.info(),
    )


def _peer_info(neighbour: Neighbour, version: int) -> PeerInfo:
    address = str(neighbour.addresses[0]) if neighbour.addresses else None
    rtt_ms = round(1e3 * neighbour.path.rtt, 1)
    return PeerInfo(neighbour.peer, address, version, neighbour.connections, rtt_ms)
