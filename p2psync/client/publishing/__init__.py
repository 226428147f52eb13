"""The work behind `Publisher`.

- `local_publisher`: does it in the process that has the node.
- `rank_publisher`: wraps that for the ranks of a torch.distributed job.
- `version_builder`: reads and casts the weights of a version, and collects the warnings about them.
- `version_warnings`: what `publish` warns of.
- `submit_changes`: captures what differs from the node's weights, and submits it.
- `node_casting`: shares `dtype` and `keep_dtype` with other clients of the node.
- `wait_for_workers`: `Publisher.wait`.
- `flush_and_linger`: `Publisher.close`.

It may import the other subpackages of `client`, none of which imports it.
"""
