"""The data that the parts of the swarm's core share, and the estimators that keep it up to date.

- `swarm_state`: `SwarmState` and `Neighbour`, which hold the rest.
- `pieces` and `patch_transfer`: which chunks or segments this node and each neighbour have.
- `requests`: what this node has asked of one neighbour, with the window and the timeout.
- `outbox`: what one neighbour has asked of this node, and what is on its way there.
- `uplink`: the congestion window that all uploads share.
- `round_trip` and `throughput`: the measured delay to a neighbour, and the rate at which patches arrive.
- `site`: which neighbours are in this node's site.
- `peer_limits`: the rate limits against a neighbour that floods this node.
- `ban_score`: when a neighbour has sent enough bad data to be banned.
- `delivery_failures`: how often each peer has failed this node.

It may import the swarm's events, actions and status, `protocol` and the layers below, but no other subpackage of
`swarm`.
"""
