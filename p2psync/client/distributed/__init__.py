"""Models that are spread over the ranks of a torch.distributed job.

- `ranks`: calls that all ranks make together.
- `gloo`: the links that carry those calls. It imports torch, so it is loaded only when there are ranks.
- `shard_changes`: each rank finds and sends the changes to its shards, for `publish`.
- `shard_merging`: the first rank merges them into changes to whole tensors.
- `apply_together`: all ranks end `apply` on one version.

Of `client`, it may import only `local`.
"""
