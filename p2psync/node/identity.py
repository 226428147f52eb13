"""Keeps a node's peer id unique, and its reports numbered above those of its earlier runs."""

import logging
import secrets
import time
from functools import partial

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.node.driver import Driver
from p2psync.node.storage.threads import in_thread
from p2psync.protocol.records import peer_id_of
from p2psync.swarm.events import Renamed
from p2psync.swarm.status import SwarmStatus

logger = logging.getLogger(__name__)

CURE = "their homes are copies of one, so stop one of them and delete identity.key in its home"

_CHECK_SECONDS = 0.25
_PAST_ANY_CLOCK = 1 << 62  # a home with no saved serial used the bare clock, in nanoseconds, however fast that ran
_LATEST_CLOCK = 3 << 60  # the year 2079, which leaves room to count on below 2^63
_SERIALS_PER_SAVE = 1 << 30  # about a second of the clock, and years of reports


def first_serial(saved: int) -> int:
    """Returns the serial of this run's first report, which is above every serial of the home's last run.

    The saved serial is enough for that, unless the home was restored from an older backup. The clock covers that case.
    """
    by_clock = _PAST_ANY_CLOCK + min(time.time_ns(), _LATEST_CLOCK)
    return max(by_clock, saved + _SERIALS_PER_SAVE) + secrets.randbits(24)  # so that copies of a home differ


class IdentityKeeper:
    """Saves the serial of the node's reports, and acts when the protocol or the network finds a twin.

    A worker then takes a new identity. A relay or a trainer keeps its own, since addresses may name it.
    The node's service makes one before the driver runs, and runs it for the node's life.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._home = driver.resources.home
        self._warned_of: set[str] = set()  # peer ids
        self._saved_serial = driver.swarm.status().report_serial
        self._save_serial()

    async def run(self) -> None:
        while True:
            await trio.sleep(_CHECK_SECONDS)
            status = self._driver.swarm.status()
            await self._deal_with_twins(status)
            if status.report_serial - self._saved_serial > _SERIALS_PER_SAVE // 2:
                self._saved_serial = status.report_serial
                await in_thread(self._save_serial)

    async def _deal_with_twins(self, status: SwarmStatus) -> None:
        """Takes a new identity if this node may, and warns once of each peer id that two nodes still share."""
        driver = self._driver
        shared = set(map(peer_id_of, status.twins))
        if status.has_twin or driver.network.has_met_twin:
            if driver.resources.role == "follower":
                await self._take_new_identity()
            else:
                shared.add(driver.swarm.peer_id)
        for peer in shared - self._warned_of:
            logger.warning("two nodes have the identity %s, and count as one: %s", peer, CURE)
        self._warned_of = shared

    async def _take_new_identity(self) -> None:
        driver = self._driver
        identity = Ed25519PrivateKey.generate()
        try:
            await in_thread(partial(self._home.save_identity, identity))
        except OSError as error:
            logger.warning("the new identity cannot be saved, and lasts for this run only: %s", error.strerror)
        before = driver.swarm.peer_id
        driver.network.change_identity(identity)
        driver.report(Renamed(identity))
        logger.warning(
            "another node runs on a copy of this home, with the identity %s, so this one is now %s",
            before,
            driver.swarm.peer_id,
        )

    def _save_serial(self) -> None:
        try:
            self._home.save_serial(self._saved_serial)
        except OSError as error:  # a node must start on a full disk
            logger.info("the serial of this node's reports cannot be saved: %s", error.strerror)
