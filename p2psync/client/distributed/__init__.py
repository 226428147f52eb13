"""Models that are spread over the ranks of a torch.distributed job.

- `ranks`: calls that all ranks make together.
- `gloo`: the links that carry those calls. It imports torch, so it is loaded only when there are ranks.
- `shard_copies`: each rank compares its shards with private copies, for `publish`.
- `shard_changes`: it sends what changed to the first rank.
- `shard_merging`: the first rank merges that into changes to whole tensors, which `merged_segments` hands on.
- `apply_together`: all ranks end `apply` on one version.
- `scheduler_relay`: lets each rank reach the scheduler in the first rank's node, with no collective.

Of `client`, it may import only `local` and `rollouts`.
"""
