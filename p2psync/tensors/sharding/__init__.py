"""Sharded tensors: which bytes of a whole tensor one rank holds.

- `dtensors`: finds this rank's shard of a DTensor, as FSDP2 and tensor parallelism make them.
- `slices`: `Slice`, for a plain tensor that is part of a larger one.
- `zero3`: the parameters of DeepSpeed ZeRO-3 as slices. Only this module talks to other ranks.
- `regions`: maps a shard's bytes to the whole tensor's, and back. It needs no torch.

`writing/placements.py` writes shards, and `client/distributed` has the ranks' side of publishing them.
It may import only the modules directly in `tensors`.
"""
