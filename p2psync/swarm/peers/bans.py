"""Which peers, and which hosts, are refused for having broken the rules."""

from p2psync.bounded import BoundedDict
from p2psync.protocol.addresses import is_loopback
from p2psync.throttling import TokenBucket

BAN_SECONDS = 60.0

_MAX_BANS = 4096
_BANS_TO_BAR_A_HOST = 8  # more than one, because honest nodes may share its address


class Bans:
    """The recent bans, by peer and by host. `Mesh` consults them before it admits or dials a peer.

    A banned peer can come back at once under a new id, so a host with many bans is barred too.
    """

    def __init__(self) -> None:
        self.banned_until = BoundedDict[str, float](_MAX_BANS)  # by peer; a ban that has ended may still be here
        self._by_host = BoundedDict[str, TokenBucket](_MAX_BANS)

    def add(self, peer: str, host: str | None, now: float) -> None:
        """Ban a peer. `host` is where it is connected from, or None if it is not connected."""
        self.banned_until[peer] = now + BAN_SECONDS
        if host is not None and not is_loopback(host):
            fresh = TokenBucket(1 / BAN_SECONDS, _BANS_TO_BAR_A_HOST)
            self._by_host.setdefault(host, fresh).charge(now)

    def is_banned(self, peer: str, now: float) -> bool:
        return self.banned_until.get(peer, 0.0) > now

    def is_host_barred(self, host: str, now: float) -> bool:
        bans = self._by_host.get(host)
        return bans is not None and not bans.has_some(now)
