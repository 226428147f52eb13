"""Writing a version, or a patch, into live tensors in place, by batches and not by tensors.

What to write:

- `model_writer`: `ModelWriter` writes all of a version into a model. `Subscriber.apply` uses it.
- `readings`: the ways in which the version's names may correspond to the model's.
- `fitting`: tries those, and says what each live tensor holds, or why the model does not fit.
- `batch_writer`: `BatchWriter` writes the changes to many tensors, checks them, and copies those that fail.
- `placements`, `shard_placement`: which of the version's bytes live tensors hold: all, a converted copy, or a shard.
- `rounding`: the warning for a model that holds tensors in a narrower dtype than the version's, or dequantised.
- `patch_plan`: `PatchPlan` checks every write of `p2psync.apply` before it makes the first.
- `slab_source`: brings the old bytes of tensors on a device to the host, where that patch is verified.
- `fused`: writes into parts of an engine's fused or sharded parameters. vLLM uses it.
- `live_checks`: whether many tensors can be written in place, and telling torch that they were.

How it gets there:

- `extents`: the runs of bytes, of at most a segment, in which tensors are written and checksummed.
- `backends`: chooses between one kernel on the host and `device_backend`, which uses torch on any device.
- `windows`: many extents as one flat buffer on their device.
- `gathering`: joins many changes into one array of indices and one of values.
- `staging`: carries those to the device, a slab at a time.
- `device_checksums`: the checksum in torch operations.

It may import everything else in `tensors`, except `capturing` and `comparing`.
"""
