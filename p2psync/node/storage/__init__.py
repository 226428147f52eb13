"""The node's side of the store: running its blocking work in threads, in order.

- `executor`: the queue of the swarm's jobs, the write lock, and maintenance between jobs.
- `disk_queue`: the network loop's writes, in order and in batches.
- `chunk_buffer`: chunks in memory, on their way to disk or to a neighbour.
- `home_writer`: saving the invite and the evidence, before anything relies on them.
- `leases`: keeping commits out while clients read the weights.
- `version_writer`: encoding, signing and committing a trainer's next version.
- `share_writer`: the same for an owner's share of it.
- `steps`, `spills`: what those two share: the swarm's steps, and space for a client's changes.
- `threads`: running one blocking call beside the network loop.

It may import `store`, `swarm`, `ipc` and the packages below them, but no other part of `node`.
"""
