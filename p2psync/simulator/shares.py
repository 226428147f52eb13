"""The part of the model that a simulated node holds."""

from typing import NamedTuple

import numpy as np

from p2psync.codec.segment_set import SegmentSet
from p2psync.protocol.messages import OWNER, SIGNER


class SimulatedShare(NamedTuple):
    """A partial node's segments, and the name by which its neighbours know them."""

    name: str
    segments: SegmentSet
    owner: int | None = None  # which of the source's hosts it is


SIGNERS_SHARE = SimulatedShare(SIGNER, SegmentSet())


def workers_share(part: int, parts: int, segments: int) -> SimulatedShare:
    """One run of the segments, as a stage of a pipeline holds."""
    return SimulatedShare(f"{part}/{parts}", SegmentSet.of(np.arange(segments) * parts // segments == part))


def owners_share(owner: int, owners: int, segments: int) -> SimulatedShare:
    """Some of every tensor, as under FSDP2, so each owner has something for every worker."""
    return SimulatedShare(OWNER, SegmentSet.of(np.arange(segments) % owners == owner), owner)
