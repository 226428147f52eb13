"""Collects the `NodeStatus` that clients and the metrics server get, from all the parts of the node."""

import dataclasses
import os

import trio

from p2psync.ipc.reasons import name_of, words_for
from p2psync.ipc.requests import IPC_FORMAT
from p2psync.ipc.status import NodeStatus, PeerInfo
from p2psync.node.driver import Driver
from p2psync.node.monitoring.node_monitor import NodeMonitor
from p2psync.node.monitoring.readiness import is_ready
from p2psync.protocol.records import NOTHING
from p2psync.swarm.status import NeighbourStatus

_LONG_POLL_SECONDS = 0.25


async def next_status(driver: Driver, monitor: NodeMonitor, metrics: str | None, unless_serial: int) -> NodeStatus:
    """Answer `GetStatus`. If the client already has the status of this serial, first wait briefly for a change."""
    if driver.serial == unless_serial:
        with trio.move_on_after(_LONG_POLL_SECONDS):
            await driver.changed.wait()
    if unless_serial >= 0 and trio.current_time() < monitor.node_table.cached_until:
        await trio.sleep_until(monitor.node_table.cached_until)  # or a loop of waits would spin on the old rows
    return status_of(driver, monitor, metrics)


def status_of(driver: Driver, monitor: NodeMonitor, metrics: str | None) -> NodeStatus:
    """Return the status now. `metrics` is the URL of the metrics server, if there is one."""
    swarm = driver.swarm
    encoder = driver.version_writer or driver.share_writer
    faults = driver.faults
    view = swarm.status()
    current = driver.executor.store.current
    monitor.note_held(current)  # a commit ends in another thread, a moment before its event
    seal = None if current is None else current.seal
    diagnosis = monitor.diagnosis(view)
    vitals = monitor.vitals_with(diagnosis.condition)
    patches = monitor.patches.infos()
    rows = monitor.node_table.rows(trio.current_time(), driver.serial)
    version_of = monitor.node_table.version_of
    held = NOTHING if seal is None else seal.position
    is_revoked = seal is not None and swarm.is_revoked(seal)
    skip = view.last_skip
    kept = driver.executor.store.kept
    return NodeStatus(
        format=IPC_FORMAT,
        serial=rows.serial,
        role=driver.resources.role,
        swarm=driver.resources.invite.swarm.hex(),
        id=swarm.peer_id,
        name=vitals.name,
        pid=os.getpid(),
        ready=not view.holds_weights or is_ready(seal, is_revoked, monitor.has_engine, view.serving),
        version=held.version,
        position=None if seal is None else seal.position,
        root=None if seal is None else seal.root.hex(),
        is_superseded=seal is not None and swarm.is_superseded(seal.position),
        is_revoked=is_revoked,
        skipped=None if skip is None else (skip.before.version, skip.after.version),
        head=view.head.version,
        lag=max(view.head.version - version_of(held), 0) if view.holds_weights else 0,
        serving=view.serving.version,
        fork=None if view.fork is None else view.fork[0].position.version,
        secret_generation=driver.resources.invite.secret_generation,
        reserved=0 if view.term is None else view.term.reserved.version,
        patch=None if seal is None else patches[-1],
        patches=patches,
        codec=None if encoder is None else encoder.codec,
        addresses=[str(address._replace(peer=swarm.peer_id)) for address in driver.addresses],
        metrics=metrics,
        peers=[_peer_info(it, version_of(it.held)) for it in view.neighbours],
        dialling=view.untried_addresses,
        nodes=rows.heard,
        silent_nodes=rows.silent,
        segments=driver.executor.store.tip_segments,
        segments_missing=view.segments_missing,
        patch_bytes_wanted=view.patch_bytes_wanted,
        patch_bytes_here=view.patch_bytes_here,
        disk_bytes=driver.executor.store.quota.used,
        kept_versions=len(kept),
        oldest_kept=kept[0].version if kept else None,
        bytes_sent=driver.network.traffic.sent,
        bytes_received=driver.network.traffic.received,
        up_bytes_per_s=vitals.up,
        down_bytes_per_s=vitals.down,
        uplink_bytes_per_s=int(view.uplink_bytes_per_second),
        counters=dataclasses.asdict(view.counters)
        | {"gossip_heard": driver.gossip.heard, "loss_dropped": faults.dropped, "loss_corrupted": faults.corrupted},
        reason=name_of(vitals.condition),
        explanation=words_for(vitals),
        problem=diagnosis.problem,
        failure=diagnosis.failure,
        mirror=None if driver.mirror is None else driver.mirror.info(),
        reach=view.reach.name.lower(),
        holds_weights=view.holds_weights,
        only=None if monitor.only is None else list(monitor.only),
        unmatched_globs=[] if current is None else list(current.weights.selection.unmatched_globs),
        share_bytes=None if view.store.share is None else view.store.share.size,
        has_owners=monitor.has_owners,
    )


def _peer_info(neighbour: NeighbourStatus, version: int) -> PeerInfo:
    address = None if neighbour.address is None else str(neighbour.address)
    rtt_ms = round(1e3 * neighbour.rtt, 1)
    return PeerInfo(
        id=neighbour.peer,
        address=address,
        version=version,
        connections=neighbour.connections,
        rtt_ms=rtt_ms,
        connected_by=None if neighbour.origin is None else neighbour.origin.name.lower(),
        same_site=neighbour.is_mate,
        holds_weights=neighbour.holds_weights,
        share=1.0 if neighbour.share_of_segments is None else round(neighbour.share_of_segments, 4),
    )
