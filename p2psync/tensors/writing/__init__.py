"""Writing a version, or a patch, into live tensors in place.

- `model_writer`: `ModelWriter` checks that a model fits a version, and writes all of it. `Subscriber.apply` uses it.
- `host_batch`: writes all whole, contiguous CPU tensors together, in one kernel call.
- `tensor_writer`: `TensorWriter` writes any other tensor, given a placement and a backend.
- `placements`: which of the version's bytes a live tensor holds: all, one rank's shard, or a rounded copy.
- `backends`: how bytes reach a tensor's memory: through numpy on the host, or through torch on any device.
- `rounding`: which tensors a model holds in a narrower dtype than the version's, and the warning about them.
- `fused`: writes into a part of an engine's fused or sharded parameter. vLLM uses it.
- `patch_plan`: `PatchPlan` checks every write of `p2psync.apply` before it makes the first.

It may import `casting`, `sharding`, `huggingface` and the modules directly in `tensors`, but not `capturing`.
"""
