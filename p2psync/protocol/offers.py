"""What an engine can do, as its node reports that to the trainer."""

from enum import IntFlag

from p2psync.codec.packing import Count, Packed


class Ability(IntFlag):
    """The numbers travel. A node ignores those that it does not know."""

    EXCHANGES = 1  # it takes exchanges, and so streams and every field of a request. Release 0.1.0 has no ability
    TRUNCATION = 2  # its logprobs are from after top_k, top_p and min_p
    CONSTRAINTS = 4
    IMAGES = 8
    PREFIX_CACHE = 16
    BATCHES_SEEDED = 32  # it runs a request beside others even without `may_share_batch`


class Offer(Packed, frozen=True):
    """The part of a report by which the trainer chooses an engine."""

    abilities: Count = 0
    capacity: Count = 0  # how many samples it generates at once
    context: Count = 0  # the most tokens in a prompt and its completion; 0 if that is not known yet
