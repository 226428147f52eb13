"""How other nodes can open a connection to a node."""

from enum import IntEnum


class Reach(IntEnum):
    """What a node has found out about its NAT or firewall. The numbers travel; the names, in lower case, are public."""

    UNKNOWN = 0
    REACHABLE = 1  # it has been dialled
    PUNCHED = 2  # it has not, but a hole has been punched to it
    STRICT = 3  # it can only dial out

    @classmethod
    def of(cls, number: int) -> "Reach":
        """Read a peer's number, which a later release may have added."""
        return cls(number) if number <= cls.STRICT else cls.UNKNOWN
