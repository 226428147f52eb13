"""Saving what a node learns about its swarm: that the invite works, and the evidence of a fork or a later term."""

from collections import deque
from collections.abc import Callable
from functools import partial

import trio

from p2psync.node.storage.disk_queue import DiskQueue
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import Seal
from p2psync.store.home.evidence import save_evidence
from p2psync.store.home.home import Home

_MAX_HELD_BACK = 4096  # only a stalled disk gets here, and the protocol makes up for lost messages
_CLIENT_WAIT_SECONDS = 1.0


class HomeWriter:
    """Saves the invite and the evidence through the disk queue, and holds back what must not be said before that.

    A store job waits for the queue, so no weights reach the home before either. The driver owns it.
    """

    def __init__(self, home: Home, invite: Invite, disk: DiskQueue, note_error: Callable[[OSError], None]) -> None:
        self._home = home
        self._invite = invite
        self._disk = disk
        self._note_error = note_error
        self._needs_invite = home.invite() != invite
        self._is_saving_invite = False
        self._unsaved_evidence = 0  # writes in the queue
        self._held_back: deque[Callable[[], None]] = deque(maxlen=_MAX_HELD_BACK)

    def save_invite(self) -> None:
        """Tie the home to this swarm, unless that is done. After a failure, the next call tries again."""
        if self._needs_invite and not self._is_saving_invite:
            self._is_saving_invite = True
            self._disk.submit(self._write_invite, self._note_invite_written)
            self._disk.hurry()

    def save_evidence(self, seals: tuple[Seal, ...]) -> None:
        self._unsaved_evidence += 1
        self._disk.submit(partial(save_evidence, self._home, seals), self._note_evidence_written)
        self._disk.hurry()

    def after_evidence(self, send: Callable[[], None]) -> None:
        """Call `send` once the evidence is on disk, which is nearly always at once. The calls keep their order."""
        if self._unsaved_evidence:
            self._held_back.append(send)
        else:
            send()

    async def wait_until_saved(self) -> None:
        """Wait before a client is told what a restart would forget. A stalled disk delays its answer only briefly."""
        if self._unsaved_evidence or self._is_saving_invite:
            with trio.move_on_after(_CLIENT_WAIT_SECONDS):
                await self._disk.flush()

    def _write_invite(self) -> OSError | None:
        try:
            self._home.save_invite(self._invite)
        except OSError as error:
            return error
        return None

    def _note_invite_written(self, error: OSError | None) -> None:
        self._is_saving_invite = False
        if error is None:
            self._needs_invite = False
        else:
            self._note_error(error)

    def _note_evidence_written(self, _: None) -> None:
        self._unsaved_evidence -= 1
        while self._held_back and not self._unsaved_evidence:
            send = self._held_back.popleft()
            send()
