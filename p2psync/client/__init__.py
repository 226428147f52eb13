"""What a trainer or an engine calls: the clients of a node.

- `publisher`, `subscriber`: the two public classes. `common_api` has the members that they share.
- `diff`, `patches`: the public `diff` and `apply`, which need no node.
- `arguments`: checks of the counts and timeouts that callers give.
- `checkpoints`: finds a checkpoint by path or hub id, and opens it.
- `published_checkpoint`: reads a checkpoint as it is published, through the next three.
- `saved_checkpoint`: gives a live model's tensors the names and layouts of its checkpoints.
- `cast_checkpoint`: casts them to the publisher's `dtype`.
- `quantised_checkpoint`: quantises them to the publisher's `quantize`.
- `publishing/`: the work behind `Publisher`, from `publish` to `close`.
- `rollouts/`: `Publisher.generate`, and the worker's side of it.
- `distributed/`: models that are spread over the ranks of a torch.distributed job.
- `owners/`: publishing through a node for each host or rank.
- `local/`: starts, asks and stops the node on this host.

It may import `tensors`, `ipc` and the packages below them, and never trio or libp2p. torch is imported only when a
tensor is at hand.
"""
