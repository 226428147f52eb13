"""Which of a trainer's addresses go into its invite."""

from p2psync.protocol.addresses import Address
from p2psync.system.listening import dialable


def addresses_for_invite(chosen: list[Address], announced: list[Address], listening: list[Address]) -> list[Address]:
    """The addresses that the user has named or, if there are none, a guess from this host's interfaces."""
    if not chosen and not announced:
        return dialable(listening)
    specific = [address for address in listening if not address.is_wildcard]
    return [*chosen, *(announced or specific)]
