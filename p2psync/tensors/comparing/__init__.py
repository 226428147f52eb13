"""Comparing tensors on their own device, so that only changes reach the host.

The unit of work is a slab: the segments of many tensors, or some of one, laid end to end in one buffer. A slab costs a
fixed number of operations and one wait for the device. Its size bounds the scratch memory, which is at most seven
slabs: the new one, two old ones, and what it takes to find and gather the changes.

- `slabs`: which segments go in which slab, and where. It needs no torch.
- `packing`: copies tensors into a slab, and casts them on the way.
- `uploads`: brings old slabs from the host, while the one before is compared.
- `pinning`: lets the GPU read the node's shared memory directly.
- `slab_changes`: compares two slabs, and brings the changes to the host as a `ChangeBatch`.
- `differences`: codes the differences between two sets of tensors, for `p2psync.diff`.

`capturing/device_baseline.py` uses these for `publish`. It may import only the modules directly in `tensors`.
"""
