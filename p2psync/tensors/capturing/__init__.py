"""Capturing a version: comparing a trainer's weights with the node's, to get the changes that make the next one.

Weights become items, which pass through `version_checks` into a `Capture`.

- `items`: the tensors, side files and ties that a capture takes, and the items of a checkpoint.
- `live_weights`: `LiveWeightsReader` cuts a Module, a mapping or a generator into batches.
- `live_plan`: what is done to those tensors on the way.
- `quantised_layers`: picks out the tensors that are quantised, and cuts them into batches of their own.
- `live_casts`: the dtype in which each tensor of a batch travels.
- `live_items`: the items of a batch, and its ties.
- `capture`: `Capture` has the items compared, and collects the table and the changes.
- `entry_run`: the segments of many entries as arrays, which are kept from one version to the next.
- `host_comparing`: compares what is on the host, a batch of segments at a time.
- `device_baseline`: compares tensors on their own accelerator, so that only changes reach the host.
- `model_checks`: refuses a Module whose state dict is not the model.
- `version_checks`: refuses a version whose names, shapes or side files show the same.

Only the `live_` modules, `quantised_layers`, `device_baseline` and `model_checks` import torch.
It may import everything else in `tensors`, except `writing`.
"""
