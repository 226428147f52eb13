"""Which versions count, how a node reaches the newest, and how a trainer makes the next.

- `seal_history`: the known seals, the head, forks, and the versions that a new trainer has superseded or revoked.
- `seal_exchange`: sending seals to neighbours, and taking theirs.
- `head_exchange`: the status that neighbours send each other every second, with their heads.
- `version_marks`: whether a version that another node reports is this node's own, or another branch's.
- `download_planner`: whether to reach the head by patches or to skip ahead by segments.
- `lag_detector`: noticing that the trainer publishes faster than this node receives.
- `pinning`: how a slow node has a neighbour pin a version, and when it gives the pin up.
- `mirror_fallback`: when to turn from peers to the mirror, and taking in what was read there.
- `publisher_term`: whether a trainer may publish, and at which position. Takeovers and handovers are decided here.
- `publishing`: the order of the steps in which a trainer makes a version.
- `signing`, `owning`: the signer's and an owner's side of a version that owners encode.

It may import the swarm's `state`, `peers` and `transfer`, its events, actions, config and status, and the layers below.
"""
