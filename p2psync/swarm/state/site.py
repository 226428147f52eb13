"""Which neighbours share this node's site: its data centre, its region, or the network behind its router."""

from dataclasses import dataclass


@dataclass
class Site:
    """This node's view of its site. `find_site` keeps it up to date, and the rest of the core only reads it."""

    name: str = ""  # the same at all members that are each other's neighbours; empty if it has no mates
    mates: frozenset[str] = frozenset()  # the neighbours in it, by peer id
    has_outside: bool = False  # some neighbour that holds weights is not in it
    names: frozenset[str] = frozenset()  # that it or any mate goes by

    @property
    def has_border(self) -> bool:
        """Whether it matters where a piece comes from. It does not if the whole swarm is one site, or has none."""
        return self.has_outside and bool(self.mates)

    @property
    def within_border(self) -> frozenset[str]:
        """The mates, if there is a border. Without one, they are neighbours like any other."""
        return self.mates if self.has_outside else frozenset()
