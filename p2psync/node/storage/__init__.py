"""The node's side of the store: running its blocking work in threads, in order.

- `executor`: the queue of the swarm's jobs, and maintenance between them.
- `leases`: keeping commits out while clients read the weights.
- `version_writer`: encoding, signing and committing a trainer's next version.

It may import `store`, `swarm`, `ipc` and the packages below them, but no other part of `node`.
"""
