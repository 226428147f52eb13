"""What a trainer or an engine calls: the clients of a node.

- `publisher`, `subscriber`: the two public classes. `common_api` has the members that they share.
- `diff`, `patches`: the public `diff` and `apply`, which need no node.
- `arguments`: checks of the counts and timeouts that callers give.
- `checkpoints`: finds a checkpoint by path or hub id, and opens it.
- `cast_checkpoint`: reads a checkpoint as cast to the publisher's `dtype`.
- `publishing/`: the work behind `Publisher`, from `publish` to `close`.
- `rollouts/`: `Publisher.generate`, and the worker's side of it.
- `distributed/`: models that are spread over the ranks of a torch.distributed job.
- `local/`: starts, asks and stops the node on this host.

It may import `tensors`, `ipc` and the packages below them, and never trio or libp2p. torch is imported only when a
tensor is at hand.
"""
